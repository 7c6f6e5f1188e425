"""Replacing a layer's parameters, by ones of any shape, while an offloader keeps records of them.

A fold has to live in the parameters, since fused kernels read those and call nothing. Each offloader's record is
rewritten along with the parameter, so it does not matter whether offload or the adapter came first.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from loragraft.layers import offload


def read(lineage: Sequence[nn.Module], name: str) -> Tensor | None:
    """A parameter's values, wherever they rest."""
    parameter = lineage[0]._parameters.get(name)
    if parameter is None:
        return None
    if any(parameter in getattr(group, "tensor_to_key", ()) for group in _groups(lineage)):
        with offload.resident(lineage):
            return parameter.data
    values = offload.stored(lineage[0], name)
    return None if values is None else values.detach()


def write(lineage: Sequence[nn.Module], name: str, values: Tensor) -> None:
    """Give a parameter new values, where its old ones rest. It stays the same object: offloaders know it by that."""
    module = lineage[0]
    parameter = module._parameters[name]
    assert parameter is not None
    values = values.to(parameter.dtype).contiguous()
    for hook in _paging_hooks(module):
        if not isinstance(hook.weights_map, ChainMap):
            hook.weights_map = ChainMap({}, hook.weights_map)  # the map is shared by all layers, and may be on disk
        hook.weights_map[name] = values.cpu()
    home = parameter.device
    for group in _groups(lineage):
        if parameter in group.cpu_param_dict:
            values = group.cpu_param_dict[parameter] = _on_host(values, group.cpu_param_dict[parameter].is_pinned())
        if parameter in getattr(group, "tensor_to_key", ()):  # its file is written once, so this tensor stays in memory
            del group.key_to_tensor[group.tensor_to_key.pop(parameter)]
            home = torch.device(group.onload_device)
    parameter.data = _on_host(values, pinned=True) if parameter.is_pinned() else values.to(home)


def add(lineage: Sequence[nn.Module], name: str, sibling: str) -> None:
    """Make an empty parameter that is offloaded as `sibling` is."""
    module = lineage[0]
    model = module._parameters[sibling]
    assert model is not None
    parameter = nn.Parameter(model.new_empty(0), requires_grad=False)
    for hook in _paging_hooks(module):
        hook.original_devices[name] = hook.original_devices[sibling]
    for group in _groups(lineage):
        if any(each is model for each in group.parameters):
            group.parameters.append(parameter)
        if model in group.cpu_param_dict:
            group.cpu_param_dict[parameter] = group.cpu_param_dict[model]
        if group.offload_to_disk_path is not None:
            parameter.data = parameter.data.to(group.onload_device)
    setattr(module, name, parameter)


def drop(lineage: Sequence[nn.Module], name: str) -> None:
    module = lineage[0]
    parameter = module._parameters.pop(name, None)
    vars(module)[name] = None
    for hook in _paging_hooks(module):
        hook.original_devices.pop(name, None)
    for group in _groups(lineage):
        group.parameters[:] = [each for each in group.parameters if each is not parameter]
        group.cpu_param_dict.pop(parameter, None)
        if parameter in getattr(group, "tensor_to_key", ()):
            del group.key_to_tensor[group.tensor_to_key.pop(parameter)]


def _on_host(values: Tensor, pinned: bool) -> Tensor:
    if not pinned or values.is_pinned():
        return values.cpu()
    return torch.empty_like(values, device="cpu", pin_memory=True).copy_(values)


def _paging_hooks(module: nn.Module) -> list[Any]:
    return [hook for hook in offload.accelerate_hooks(module) if getattr(hook, "offload", False) is True]


def _groups(lineage: Sequence[nn.Module]) -> Iterator[Any]:
    return filter(None, map(offload.offload_group, lineage))
