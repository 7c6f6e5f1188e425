"""Replacing a layer's parameters, by ones of any shape, while an offloader keeps records of them.

A fold has to live in the parameters, since fused kernels read those and call nothing. Each offloader's record is
rewritten along with the parameter, so it does not matter whether offload or the adapter came first.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from loragraft.routes import offload


class OffloadedParameters:
    """One module's parameters, read and replaced for `BaseTensors` wherever they are offloaded.

    It knows the records of accelerate's hooks (1.16) and of diffusers' group offloading (0.43). It holds the module, so
    it must not be kept.
    """

    def __init__(self, lineage: Sequence[nn.Module]) -> None:
        self.module: Any = lineage[0]
        self._lineage = lineage
        self._hooks = [hook for hook in offload.accelerate_hooks(self.module) if getattr(hook, "offload", 0) is True]
        self._groups = list(filter(None, map(offload.offload_group, lineage)))

    def read(self, name: str) -> Tensor | None:
        """A parameter's values, wherever they rest."""
        parameter = self.module._parameters.get(name)
        if parameter is None:
            return None
        for group in self._groups:
            if parameter in offload.changed_values(group):
                return offload.changed_values(group)[parameter]
            if _is_on_disk(group, parameter):
                with offload.read_from_disk(self._lineage, torch.device("cpu")):
                    return parameter.data.clone()  # or the file would stay mapped
        return self._hooks[0].weights_map[name] if self._hooks and parameter.is_meta else parameter.data

    def in_place_target(self, name: str) -> Tensor | None:
        """The parameter's values, or None if an offloader has a copy or inference mode forbids writing to them."""
        values = self.module._parameters[name].data
        return None if self._hooks or self._groups or values.is_inference() else values

    def write(self, name: str, values: Tensor) -> None:
        """Give a parameter new values, where its old ones rest. It stays the object that offloaders know."""
        parameter = self.module._parameters[name]
        values = values.to(parameter.dtype).contiguous()
        for hook in self._hooks:
            # Accelerate's map is shared by all layers and may be on disk, so new values go in a dict in front of it.
            if not isinstance(hook.weights_map, ChainMap):
                hook.weights_map = ChainMap({}, hook.weights_map)
            hook.weights_map[name] = values.cpu()
        for group in self._groups:
            cpu_copy = group.cpu_param_dict.get(parameter)
            if cpu_copy is not None:
                values = _pinned(values) if cpu_copy.is_pinned() else values.cpu()
                group.cpu_param_dict[parameter] = values
            if _is_on_disk(group, parameter):
                _rest_in_memory(group, parameter, values.cpu())
        parameter.data = _pinned(values) if parameter.is_cpu and parameter.is_pinned() else values.to(parameter.device)

    def add(self, name: str, sibling: str) -> None:
        """Make an empty parameter that is offloaded as `sibling` is."""
        template = self.module._parameters[sibling]
        parameter = nn.Parameter(template.new_empty(0), requires_grad=False)
        for hook in self._hooks:
            hook.original_devices[name] = hook.original_devices[sibling]
        for group in self._groups:
            if any(each is template for each in group.parameters):
                group.parameters.append(parameter)
            if template in group.cpu_param_dict:
                group.cpu_param_dict[parameter] = group.cpu_param_dict[template]
            if _is_on_disk(group, template):
                group.tensor_to_key[parameter] = None  # so that it leaves the device with the others
        setattr(self.module, name, parameter)

    def drop(self, name: str) -> None:
        parameter = self.module._parameters.pop(name, None)
        vars(self.module)[name] = None
        for hook in self._hooks:
            hook.original_devices.pop(name, None)
        for group in self._groups:
            group.parameters[:] = [each for each in group.parameters if each is not parameter]
            group.cpu_param_dict.pop(parameter, None)
            if _is_on_disk(group, parameter):
                group.key_to_tensor.pop(group.tensor_to_key.pop(parameter), None)
                offload.changed_values(group).pop(parameter, None)


def _is_on_disk(group: Any, parameter: object) -> bool:
    return parameter in getattr(group, "tensor_to_key", ())


def _rest_in_memory(group: Any, parameter: Tensor, values: Tensor) -> None:
    """A group's file is written only once, so a changed parameter rests in RAM, and is loaded after the file."""
    group.key_to_tensor.pop(group.tensor_to_key[parameter], None)
    vars(group).setdefault(offload.CHANGED_VALUES, {})[parameter] = values
    group.onload_ = partial(_onload_with_changes, group)


def _onload_with_changes(group: Any) -> None:
    type(group).onload_(group)
    for parameter, values in offload.changed_values(group).items():
        parameter.data = values.to(group.onload_device)


def _pinned(values: Tensor) -> Tensor:
    return values if values.is_pinned() else torch.empty_like(values, device="cpu", pin_memory=True).copy_(values)
