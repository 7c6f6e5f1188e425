"""Telling checkpoints apart by their layers' names, shapes and sampled contents, wherever the weights rest."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

from torch import Tensor

from loragraft.calibration.svd_signature import Signature, has_svd, readable, signature_of
from loragraft.layers.weight_samples import sampled

if TYPE_CHECKING:
    from loragraft.layers.discovery import Model
    from loragraft.routes.layer import Layer

SAMPLES = 1024
"""About this many values of each tensor are read."""
UNCAPTURED = re.compile("vae|vqvae|movq|vqgan|safety_checker|vocoder")
"""Components with huge activations, which adapters leave alone."""
IP_ADAPTER = re.compile(r"\.processor\..*_ip\b|^encoder_hid_proj\.image_projection_layers\.|^image_proj\.")
"""The layers that diffusers' `load_ip_adapter` adds to a denoiser."""

Sampler = Callable[["Layer", bool], list[bytes | None]]


@dataclass(frozen=True, eq=False)
class Identity:
    """Which checkpoint a loaded model is, for the store that finds its calibration.

    fingerprint: the denoisers'. components: each captured component's own, by name.
    signature: tells apart the checkpoints with SDNQ's SVD that share a fingerprint; empty for all others.
    v1_fingerprint: what version 1 named its files by. v1_components maps that version's fingerprints to ours.
    """

    fingerprint: str
    components: Mapping[str, str] = field(default_factory=dict)
    signature: Signature = ()
    v1_fingerprint: str = ""
    v1_components: Mapping[str, str] = field(default_factory=dict)


def identity_of(model: Model) -> Identity | None:
    """None if a denoiser has no weights."""
    sampler, ours, v1 = cache(_samples), {}, {}
    for name in model.roots:
        layers = layers_of(model, name)
        fingerprint = None if UNCAPTURED.search(name) else component_fingerprint(layers, sampler)
        if fingerprint is not None:
            ours[name], v1[name] = fingerprint, v1_fingerprint(layers, sampler) or ""
    denoisers = [name for name in model.denoisers if not UNCAPTURED.search(name)]
    if not denoisers or any(name not in ours for name in denoisers):
        return None
    signature = signature_of([layer for name in denoisers for layer in _own_weights(layers_of(model, name))])
    checkpoint, v1_checkpoint = (combined(each[name].encode() for name in denoisers) for each in (ours, v1))
    return Identity(checkpoint, ours, signature, v1_checkpoint, {v1[name]: ours[name] for name in ours})


def layers_of(model: Model, component: str) -> list[Layer]:
    return [layer for layer in model.layers if layer.component == component]


def _samples(layer: Layer, codes: bool) -> list[bytes | None]:
    """Of its codes, or else of its bias. None stands for a tensor on the meta device."""
    with readable(layer):
        tensors = layer.identity() if codes else [layer.original("bias")]
        return [None if each.is_meta else sampled(each, SAMPLES) for each in tensors if isinstance(each, Tensor)]


def component_fingerprint(layers: Sequence[Layer], sampler: Sampler = _samples) -> str | None:
    """The same for every load of a checkpoint. None on the meta device, where there are no contents to tell it by.

    SDNQ draws its SVD at random, so quantizing on load gives such a layer other codes every time. Its bias and the
    settings count instead, unless the component has nothing but such codes.
    """
    weights = _own_weights(layers)
    drawn = [layer for layer in weights if has_svd(layer)]
    samples = [sample for layer in weights for sample in sampler(layer, False)] if drawn else []
    samples += [sample for layer in weights if not has_svd(layer) for sample in sampler(layer, True)]
    if not samples:
        return codes_fingerprint(layers)
    if drawn and any(sampler(drawn[0], True)):
        # The commonest only: dynamic quantization may decide a close case either way.
        samples.append(Counter(map(_sdnq_settings, drawn)).most_common(1)[0][0])
    elif drawn:
        return None
    return _hashed(weights, samples)


def codes_fingerprint(layers: Sequence[Layer]) -> str | None:
    """Of the very codes, which is what a restoring LoRA fits. Without SDNQ's SVD it is `component_fingerprint`."""
    weights = _own_weights(layers)
    return _hashed(weights, [sample for layer in weights for sample in _samples(layer, True)])


def v1_fingerprint(layers: Sequence[Layer], sampler: Sampler = _samples) -> str | None:
    """As in version 1 of the stored formats. It counts an IP-Adapter's layers, and not SDNQ's settings."""
    weights = sorted((layer for layer in layers if layer.op != "parameter"), key=lambda layer: layer.name)
    steady = [layer for layer in weights if not has_svd(layer)]
    samples = [sample for layer in weights for sample in sampler(layer, False)] if steady != weights else []
    samples += [sample for layer in (steady if steady or samples else weights) for sample in sampler(layer, True)]
    return _hashed(weights, samples)


def combined(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:24]


def _own_weights(layers: Sequence[Layer]) -> list[Layer]:
    own = (layer for layer in layers if layer.op != "parameter" and not IP_ADAPTER.search(layer.name))
    return sorted(own, key=_lasting_name)


def _lasting_name(layer: Layer) -> str:
    """Kolors has an `encoder_hid_proj` of its own, which makes way for an IP-Adapter's."""
    return "encoder_hid_proj" if layer.name == "text_encoder_hid_proj" else layer.name


def _sdnq_settings(layer: Layer) -> bytes:
    sdnq = layer.module.sdnq_dequantizer
    return ascii((sdnq.weights_dtype, sdnq.group_size, sdnq.svd_rank, sdnq.use_hadamard)).encode()


def _hashed(weights: Sequence[Layer], samples: Sequence[bytes | None]) -> str | None:
    if samples and all(sample is None for sample in samples):
        return None
    shapes = (ascii((_lasting_name(layer), layer.shape)).encode() for layer in weights)
    return combined([*shapes, *filter(None, samples)])
