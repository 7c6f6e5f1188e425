"""Looks a module path up in one component, under the model's own names and their aliases."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

from loragraft.adapters.architectures import recognise
from loragraft.adapters.architectures.table import Architecture, Translation, flatten
from loragraft.adapters.dialects import unwrapped
from loragraft.adapters.families import Misfit
from loragraft.adapters.target_rows import RowSpan, TargetRows, stacked
from loragraft.deltas import Component, Site

# Fused projections under diffusers' names, in any model.
_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "add_qkv_proj": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
_FUSED_WORD = re.compile(r"(.*_|)(q?kv)(_.*|)")
# Some writers name a norm's parameter, not its module. In a flat key, that can't be told from the module's name.
_WEIGHT_NAME = re.compile(r"_(weight|scale|gamma)$")


class LayerIndex:
    """One component's layers, under their own names and their aliases. Adapters and restores look paths up in it."""

    def __init__(self, component: Component) -> None:
        self.name, self._sites = component.name, component.sites
        self._class_name = component.class_name

    @cached_property
    def recognised(self) -> tuple[Architecture, str] | None:
        return recognise(((flat, sites[0].shape) for flat, sites in self._unwrapped.items()), self._class_name)

    @property
    def flat_names(self) -> Collection[str]:
        return self._unwrapped.keys()

    def is_alias(self, flat: str) -> bool:
        """Whether this names a layer here, in another naming than the model's own."""
        translated = (name for translation in self._translations(flat) for name in translation.names)
        return flat not in self._unwrapped and (flat in self._aliases or any(n in self._unwrapped for n in translated))

    def has_layer_like(self, part: str) -> bool:
        return any(part in flat for flat in self._flat)

    def find(self, path: str, interleaved: bool = False) -> TargetRows | None:
        """`interleaved`: the file is DiffSynth's, which orders some fused rows by head."""
        flat = flatten(path)
        if interleaved and (target := self._by_heads(unwrapped(flat))):
            return target
        if site := self._sites.get(path) or _only(self._flat.get(flat)):
            return TargetRows((RowSpan.whole(site),))
        flat = unwrapped(flat)
        return self._find_flat(flat, interleaved) or self._find_flat(_WEIGHT_NAME.sub("", flat), interleaved)

    def _by_heads(self, flat: str) -> TargetRows | None:
        """ComfyUI's class has the fused layer under the file's own name, but with all of q's rows first."""
        if self.recognised is None or not re.search(self.recognised[0].classes, self._class_name):
            return None
        ordered = (each for each in self.recognised[0].translations(flat) if each.head_size)
        return next((self._rows_of(each, interleaved=True) for each in ordered), None)

    def _find_flat(self, flat: str, interleaved: bool) -> TargetRows | None:
        if site := _only(self._unwrapped.get(flat)):
            return TargetRows((RowSpan.whole(site),))
        translations = [*self._translations(flat), Translation((flat,))]
        if flat.endswith("to_out"):  # some writers drop the index of diffusers' list
            translations.append(Translation((f"{flat}_0",)))
        targets = (self._rows_of(translation, interleaved) for translation in translations)
        return next(filter(None, targets), None)

    def _translations(self, flat: str) -> Iterator[Translation]:
        if self.recognised:
            yield from self.recognised[0].translations(flat)
        for fused, parts in _FUSED.items():
            if flat.endswith(fused):
                yield Translation(tuple(flat.removesuffix(fused) + part for part in parts))
        if match := _FUSED_WORD.fullmatch(flat):  # `qkv` for `q`, `k` and `v`, wherever it stands in a name
            before, letters, after = match.groups()
            yield Translation(tuple(before + letter + after for letter in letters))

    def _rows_of(self, translation: Translation, interleaved: bool) -> TargetRows | None:
        spans, swapped = [], False
        for name in translation.names:
            if site := _only(self._unwrapped.get(name)):
                span, stored_swapped = RowSpan.whole(site), False
            elif name in self._aliases:
                span, stored_swapped = self._aliases[name]
            else:
                return None
            spans.append(span)
            swapped = _is_swapped(translation, span.site) != stored_swapped
        return stacked(spans, swapped, translation.head_size if interleaved else 0)

    @cached_property
    def _flat(self) -> dict[str, list[Site]]:
        return _index((flatten(name), site) for name, site in self._sites.items())

    @cached_property
    def _unwrapped(self) -> dict[str, list[Site]]:
        return _index((unwrapped(flat, in_model=True), site) for flat, sites in self._flat.items() for site in sites)

    @cached_property
    def _aliases(self) -> dict[str, tuple[RowSpan, bool]]:
        """For a model that keeps the original names: where each diffusers layer is, and if it is swapped."""
        aliases: dict[str, tuple[RowSpan, bool]] = {}
        for flat, (site, *_) in self._unwrapped.items():
            for translation in self._translations(flat):
                heights = _heights(site, len(translation.names))
                if min(heights) > 0 and sum(heights) == site.shape[0]:
                    for name, span in zip(translation.names, _spans(site, heights), strict=True):
                        aliases.setdefault(name, (span, _is_swapped(translation, site)))
        return aliases


def _index(pairs: Iterable[tuple[str, Site]]) -> dict[str, list[Site]]:
    index: dict[str, list[Site]] = {}
    for name, site in pairs:
        index.setdefault(name, []).append(site)
    return index


def _only(sites: list[Site] | None) -> Site | None:
    if sites and len(sites) > 1:
        raise Misfit(f"ambiguous: it could name {sites[0].name} or {sites[1].name}")
    return sites[0] if sites else None


def _is_swapped(translation: Translation, site: Site) -> bool:
    return translation.swapped and (not translation.only_pairs or site.size[0] == 2 * site.size[1])


def _heights(site: Site, count: int) -> list[int]:
    """The parts of a fused layer: q, k, v and an MLP; q with fewer heads of k and v; or equal parts."""
    rows, width = site.size
    if count == 4:
        return [width, width, width, rows - 3 * width]
    if count == 3 and rows < 3 * width:
        return [width, (rows - width) // 2, (rows - width) // 2]
    return [rows // count] * count


def _spans(site: Site, heights: Iterable[int]) -> list[RowSpan]:
    spans, top = [], 0
    for height in heights:
        spans.append(RowSpan(site, top, top + height))
        top += height
    return spans
