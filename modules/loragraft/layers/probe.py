"""Learning a linear layer's weight from its own forward: W = (f(I) − f(0))ᵀ."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from loragraft.errors import AdapterError
from loragraft.routes.intercept import bare_forward, paused
from loragraft.routes.layer import Layer

ROWS = 1024
"""Of the identity, in one forward."""
NONLINEAR = 0.35
"""A layer that is further than this from its probed weight is not linear. 4-bit activations stay well under it."""


def probed_weight(layer: Layer) -> Tensor:
    """The (out, in) weight in float32. The module's tensors are resident."""
    (height, width), device = layer.size, layer.device
    weight = torch.empty(height, width, device=device)
    # In 16 bits a bias would round the weight that it is added to.
    with _running(layer, lift_bias=True) as forward:
        offset = forward(torch.zeros(1, width, device=device))
        for start in range(0, width, ROWS):
            identity = torch.zeros(min(ROWS, width - start), width, device=device)
            identity.diagonal(start).fill_(1)
            weight[:, start : start + ROWS] = (forward(identity) - offset).T
        rows = torch.randn(8, width, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
        seen = forward(rows) - offset
    if not (seen - rows @ weight.T).norm() <= NONLINEAR * seen.norm():
        raise _refusal(layer, "its output is not linear in its input")
    return weight


def probed_bias(layer: Layer) -> Tensor | None:
    """f(0) in float32, or None if that is zero. The module's tensors are resident."""
    if layer.device.type == "meta":
        return None
    with _running(layer, lift_bias=False) as forward:
        bias = forward(torch.zeros(1, layer.size[1], device=layer.device))[0]
    return bias if bias.any() else None


@contextmanager
def _running(layer: Layer, lift_bias: bool) -> Iterator[Callable[[Tensor], Tensor]]:
    """The layer's forward with no adapter, from float32 rows to float32 rows."""
    module, device, dtype = layer.module, layer.device, layer.dtype

    def forward(rows: Tensor) -> Tensor:
        try:
            output = bare_forward(module, rows.to(dtype)[None])
            return output.float().reshape(len(rows), layer.size[0])
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise _refusal(layer, f"its forward failed on {dtype} rows on {device}: {error}") from error

    with torch.no_grad(), paused(module), _borrowed(module, device, lift_bias):
        yield forward


@contextmanager
def _borrowed(module: nn.Module, device: torch.device, lift_bias: bool) -> Iterator[None]:
    """The module on the device that its kernel needs. What its forward rebinds (AWQ recasts its scales) is undone."""
    tables: list[Any] = [table for part in module.modules() for table in (part._parameters, part._buffers)]
    kept = [(table, dict(table)) for table in (*tables, vars(module))]
    try:
        for table in tables:
            table.update({name: t.to(device) for name, t in table.items() if t is not None and _elsewhere(t, device)})
        for table in tables[:2]:
            if lift_bias and (bias := table.get("bias")) is not None:
                table["bias"] = torch.zeros_like(bias)
        yield
    finally:
        for table, contents in kept:
            table.clear()
            table.update(contents)


def _elsewhere(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device != device and not tensor.is_meta  # a child's own offload hook fills its meta tensors


def _refusal(layer: Layer, cause: str) -> AdapterError:
    return AdapterError(f"can't probe the weight of {layer.key} ({type(layer.module).__name__}): {cause}")
