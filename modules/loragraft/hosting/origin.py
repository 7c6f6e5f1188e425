"""A restoring LoRA fits the codes that it was made for, and no others. Its header names them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from loragraft.calibration.fingerprint import (
    codes_fingerprint,
    combined,
    component_fingerprint,
    layers_of,
    v1_fingerprint,
)
from loragraft.layers.discovery import Model


def checkpoint_label(model: Model, components: Sequence[str], reference: object) -> str:
    """What a restore of these components towards `reference` calls its checkpoint.

    Where each load may draw other codes, a second word names the loads of one model that have this reference.
    """
    layers = [layers_of(model, name) for name in components]
    codes, lasting = (_joined(list(map(each, layers))) for each in (codes_fingerprint, component_fingerprint))
    return codes if codes == lasting else f"{codes} {combined([ascii((lasting, reference)).encode()])}"


def is_restore_of(metadata: Mapping[str, str], label: str) -> bool:
    """Whether a file is an earlier restore of the model with this label."""
    return not set(_words(metadata)).isdisjoint(label.split())


def origin_warnings(metadata: Mapping[str, str], model: Model) -> Iterator[str]:
    words = _words(metadata)
    if not words:
        return
    quantized = list(dict.fromkeys(layer.component for layer in model.layers if layer.quantized))
    for fingerprint in (codes_fingerprint, v1_fingerprint):
        found = [fingerprint(layers_of(model, name)) for name in quantized]
        # It may have been made with fewer of the components quantized or loaded.
        subsets = (subset for size in range(len(found)) for subset in combinations(found, size + 1))
        if None in found or words[0] in map(_joined, subsets):  # None: on the meta device nothing can be told
            return
    yield (
        f"it undoes the quantization error of another checkpoint ({words[0][:24]!r}), and adds error to other codes; "
        "make one for this model with restore"
    )


def _words(metadata: Mapping[str, str]) -> list[str]:
    return metadata.get("loragraft.checkpoint", "").split() if metadata.get("loragraft.format") == "restore" else []


def _joined(fingerprints: Sequence[str | None]) -> str:
    return combined((fingerprint or "").encode() for fingerprint in fingerprints)
