"""Telling whether a reference is the model that was quantized, and what it was at each layer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from loragraft.convert.lora_file import full_name
from loragraft.convert.restore.reference import Reference, is_quantized
from loragraft.deltas import Component, Site
from loragraft.layers.discovery import LayerSite

MIN_COSINE = 0.3
"""The cosine between a weight and its quantized form. Unrelated weights give 0, and two bits give 0.5 to 0.95."""
MAX_COMPARED = 1 << 25
"""Float layers with more entries than this, which are embedding tables, are not worth reading."""
FP8 = {torch.float8_e5m2: (2**-2, 2**-16), torch.float8_e4m3fn: (2**-3, 2**-9)}
"""A format's relative and absolute step."""
BFLOAT16 = 2**-7, 2**-24


def check_reference(reference: Reference, component: Component, sites: Sequence[LayerSite]) -> Iterator[str]:
    """Refuse before any work is done, or yield warnings.

    A fine-tune differs from its base by less than quantization does, so only what was left in float can tell the two
    apart: that must be the same, to the precision in which it is held.
    """
    for site in sites:
        if site not in reference:
            raise reference.refusal(f"it has no weight for {full_name(site)}; give that layer rank 0 to go without it")
        reference.check_form(site)
    if any(map(_is_rescaled, sites)):
        return
    alike: dict[str, bool] = {}
    for each in component.sites.values():
        if each in reference and (each in sites or not is_quantized(each)):
            reference.check_form(each)
            alike |= _compare(reference, each)
    differing = [name for name, same in alike.items() if not same]
    if 2 * len(differing) > len(alike):
        raise reference.refusal(f"{len(differing)} tensors that were not quantized differ, such as {differing[0]}")
    if differing:
        yield f"{len(differing)} biases or norms differ from the reference's, such as {differing[0]}"


def quantization_error(reference: Reference, site: LayerSite, quantized: Tensor) -> Tensor:
    """Float weight − quantized weight."""
    original = reference.weight(site, quantized.device)
    if _is_rescaled(site):
        _rescale(original, quantized)
    sizes = _norm(original), _norm(quantized)
    error = original.sub_(quantized)
    distance = _norm(error)
    if not math.isfinite(distance):
        raise reference.refusal(f"{full_name(site)} holds NaN or infinity")
    cosine = (sizes[0] ** 2 + sizes[1] ** 2 - distance**2) / (2 * sizes[0] * sizes[1]) if all(sizes) else 0.0
    if cosine < MIN_COSINE and any(sizes):
        raise reference.refusal(f"its {full_name(site)} is unrelated to the quantized one (cosine {cosine:.2f})")
    return error


def _compare(reference: Reference, site: Site) -> dict[str, bool]:
    """Whether each of the site's float vectors is the reference's. Some quantizers adjust a few; none a matrix."""
    name, alike = f"{site.component}.{site.name}".strip("."), {}
    if not is_quantized(site) and site.size[0] * site.size[1] <= MAX_COMPARED:
        alike[name] = _same(site.weight().cpu(), reference.weight(site, torch.device("cpu")))
        if not alike[name] and site.op != "parameter":
            raise reference.refusal(f"{name} was not quantized, and yet it differs")
    theirs = reference.bias(site)
    ours = None if theirs is None else site.bias()
    if theirs is not None and ours is not None:
        alike[f"{name}.bias"] = _same(ours.cpu(), theirs)
    return alike


def _same(ours: Tensor, theirs: Tensor) -> bool:
    """Either may have passed through 16 bits, and the model's through fp8."""
    steps = next((steps for dtype, steps in FP8.items() if torch.equal(ours.to(dtype).float(), ours)), BFLOAT16)
    return torch.allclose(ours, theirs, *steps)


def _is_rescaled(site: LayerSite) -> bool:
    """AWQ moves gains between neighbouring layers and norms before it rounds, and doesn't store them."""
    return site.holders[0][0].kind == "awq"


def _rescale(original: Tensor, quantized: Tensor) -> None:
    """Give the original the column and row gains that bring it nearest, where they are more than rounding's doing."""
    if _norm(original * quantized) == 0:
        return
    for dim in (0, 1, 0, 1):
        energy = original.square().sum(dim, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
        gains = (original * quantized).sum(dim, keepdim=True) / energy
        noise = (quantized - original * gains).square().mean(dim, keepdim=True) / energy
        if ((gains - 1).square() / noise.clamp(min=1e-12)).median() > 4:  # chance alone gives 0.45
            original *= gains.clamp(min=0)


def _norm(matrix: Tensor) -> float:
    return float(torch.linalg.vector_norm(matrix))
