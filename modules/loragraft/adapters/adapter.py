"""An adapter file, resolved against a model."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor

from loragraft.adapters import dialects
from loragraft.adapters.binding import Binding, bind
from loragraft.adapters.components import Components
from loragraft.adapters.delta_builder import DeltaBuilder
from loragraft.adapters.families import Misfit, diff
from loragraft.adapters.file_contents import FileContents
from loragraft.adapters.renaming import Renaming
from loragraft.adapters.scales import Scales
from loragraft.adapters.summary import family_names, notes
from loragraft.adapters.target_rows import RowSpan, TargetRows
from loragraft.deltas import Component, Delta, Site
from loragraft.deltas.extreme import extreme
from loragraft.errors import NothingFits
from loragraft.files.header import Header
from loragraft.files.tensors import MetaTensorReader, TensorReader


class Adapter:
    """An adapter file matched to a model's layers: what `resolve` gives to hosting and export.

    It is made from the header alone. Values are read, and checked, as `deltas` is iterated.
    skipped: (key, reason) for every tensor that is not used. Complete once iterated, as `warnings` is.
    """

    def __init__(
        self, source: str | os.PathLike[str] | Header, components: Mapping[str, Component], component: str | None
    ) -> None:
        self._contents = contents = FileContents(source)
        self.path, self.metadata, self.skipped = contents.path, contents.header.metadata, contents.skipped
        prefixes = {parsed.component for parsed in contents.parsed_names.values()}
        self._components = Components(self.path, components, component, prefixes)
        denoiser = self._components.denoiser
        renaming = Renaming(contents, denoiser)
        self._bindings = bind(contents, self._components, renaming)
        if not self._bindings:
            cause = f"nothing in it fits this model; {self._made_for()}: {self._remedy()}"
            raise NothingFits(f"{self.path}: {cause}{contents.example()}")
        self.families = family_names(member.group for each in self._bindings for member in (each, *each.members))
        self._scales = Scales(contents, denoiser.recognised[0] if denoiser and denoiser.recognised else None)
        self.warnings = [*notes(contents), *self._scales.not_applied(), *renaming.warnings]
        # A few unused keys are no sign of the wrong model, and names alone can't tell close relatives apart.
        if 3 * len(self.skipped) > len(contents.header.entries) and self._for_another_model():
            self._warn(f"{self._made_for()}: {self._remedy()}")
        if self._components.undecided and "transformer" in prefixes and "transformer_2" not in prefixes:
            self._warn("it is on 'transformer' (high noise); choose the component 'transformer_2' for low noise")

    def targets(self) -> list[tuple[str, TargetRows]]:
        """Each module that fits, as the file's keys spell it, with the model's rows that it changes."""
        return [(binding.group.module, binding.target) for binding in self._bindings]

    def deltas(
        self, max_rank: int | None = None, order: Callable[[Site], int] | None = None
    ) -> Iterator[tuple[Site, Delta]]:
        """Each changed layer once, reading a bounded batch at a time. `max_rank` keeps a LoRA's first ranks.

        `order` sorts them. It must give one number to the layers of one target.
        """
        bindings = self._bindings if order is None else sorted(self._bindings, key=lambda b: order(b.target.site))
        return self._by_site(bindings, TensorReader(self._contents.header, extreme), max_rank)

    def outline(self) -> Iterator[tuple[Site, Delta]]:
        """The same terms on the meta device. No value is read, so all-zero groups are among them."""
        return self._by_site(self._bindings, MetaTensorReader(self._contents.header), None)

    def _by_site(
        self, bindings: Sequence[Binding], reader: TensorReader, max_rank: int | None
    ) -> Iterator[tuple[Site, Delta]]:
        """A fused layer may get its parts from several groups, and waits for the last of them."""
        builder = DeltaBuilder(self._contents, self._scales, reader, self._warn, max_rank)
        awaited = Counter(site for binding in bindings for site in _sites(binding))
        pending: dict[Site, Delta] = {}
        changed = False
        for binding, values in builder.read(bindings):
            for span, delta in self._build(builder, binding, values):
                placed = span.place(delta)
                pending[span.site] = diff.added(pending[span.site], placed) if span.site in pending else placed
            for site in _sites(binding):
                awaited[site] -= 1
                if not awaited[site] and site in pending:
                    changed = True
                    yield site, pending.pop(site)
        for doubt in self._scales.contradicted():
            self._warn(doubt)
        if not changed:
            self._warn("it changes nothing: all that fits is zero")

    def _build(
        self, builder: DeltaBuilder, binding: Binding, values: Mapping[str, Tensor]
    ) -> list[tuple[RowSpan, Delta]]:
        try:
            return builder.build(binding, values)
        except Misfit as misfit:  # shapes were checked before; this fault is in the values
            for member in (binding, *binding.members):
                if (member.group.entries[0].key, str(misfit)) not in self.skipped:
                    self._contents.skip(member.group, str(misfit))
            return []

    def _warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def _for_another_model(self) -> bool:
        denoiser = self._components.denoiser
        file, model = self._contents.recognised, denoiser.recognised if denoiser else None
        return bool(file and model and file[0].scopes is not model[0].scopes)

    def _made_for(self) -> str:
        if self._contents.recognised is None:
            only_text = all(dialects.is_text(parsed.component) for parsed in self._contents.parsed_names.values())
            return "it is for text encoders only" if only_text else "it is for an unknown architecture"
        said = f"it seems to be for {self._contents.recognised[1]}"
        denoiser = self._components.denoiser
        if self._for_another_model() and denoiser and denoiser.recognised:
            return f"{said}, and the model looks like {denoiser.recognised[1]}"
        return said

    def _remedy(self) -> str:
        denoiser = self._components.denoiser
        file, model = self._contents.recognised, denoiser.recognised if denoiser else None
        if file is None:
            return "load the model that it was trained on"
        name = file[1]
        if model and model[1] == name:
            return f"load the size or version of {name} that it was trained on"
        article = "an" if re.match("[AEIO]|SD|LTX", name) else "a"
        return f"load {article} {name} model"


def _sites(binding: Binding) -> dict[Site, None]:
    return dict.fromkeys(span.site for span in binding.target.spans)
