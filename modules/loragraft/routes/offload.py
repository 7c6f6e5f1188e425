"""Finding a layer's device and weights while accelerate, diffusers or Nunchaku keep them elsewhere."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

CHANGED_VALUES = "_loragraft_changed_values"


def execution_device(lineage: Sequence[nn.Module]) -> torch.device | None:
    """Where the nearest offload hook runs a module. `lineage` is the module, then its ancestors."""
    for module in lineage:
        if "_hf_hook" not in (state := vars(module)) and "_diffusers_hook" not in state:
            continue
        for hook in accelerate_hooks(module):
            if (device := getattr(hook, "execution_device", None)) is not None:
                return torch.device(device)
        if (group := offload_group(module)) is not None:
            return torch.device(group.onload_device)
    return None


def stored(module: nn.Module, name: str) -> Tensor | None:
    """A parameter's or buffer's values, without moving anything. Sequential offload leaves only meta tensors."""
    tensor = getattr(module, name, None)
    if isinstance(tensor, Tensor) and tensor.is_meta:
        for hook in accelerate_hooks(module):
            if getattr(hook, "weights_map", None) is not None:
                return hook.weights_map[name]
    return tensor


@contextmanager
def resident(lineage: Sequence[nn.Module]) -> Iterator[None]:
    """Within it, the module's own tensors hold their values, as they do during its forward."""
    with ExitStack() as undo:
        for module, hook in _paging_hooks(lineage):
            hook.pre_forward(module)
            undo.callback(hook.post_forward, module, None)
        if on_disk(lineage):
            undo.enter_context(read_from_disk(lineage, _nearest_group(lineage).onload_device))
        yield


@contextmanager
def read_from_disk(lineage: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    """Within it, a module that is `on_disk` has its own tensors. diffusers would load its whole block for each layer.

    On the CPU they are mapped, so that taking samples reads little.
    """
    group, module = _nearest_group(lineage), lineage[0]
    changed = changed_values(group)
    with ExitStack() as undo, safe_open(group.safetensors_file_path, "pt") as file:
        for tensor in (*module.parameters(), *module.buffers()):
            key = group.tensor_to_key.get(tensor)
            if tensor in changed or key is not None:
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = (changed[tensor] if tensor in changed else file.get_tensor(key)).to(device)
        yield


def changed_values(group: Any) -> dict[Tensor, Tensor]:
    """The parameters of a group on disk that a fold has changed, with their values. Its file has the old ones."""
    return vars(group).get(CHANGED_VALUES, {})


def on_disk(lineage: Sequence[nn.Module]) -> bool:
    """Group offloading to disk leaves uninitialised memory in resting weights."""
    return getattr(_nearest_group(lineage), "offload_to_disk_path", None) is not None


def is_paged(lineage: Sequence[nn.Module]) -> bool:
    """Whether an offloader brings the module's weights to the device for each of its calls, or for each block's."""
    if nearest_group_hook(lineage) is not None or nunchaku_manager(lineage[-1]) is not None:
        return True
    return any(_paging_hooks(lineage))


def nunchaku_manager(root: nn.Module) -> Any:
    """Nunchaku's own offloader, if it is on. It runs each block on tensors that never leave the device."""
    return vars(root).get("offload_manager")


def _paging_hooks(lineage: Sequence[nn.Module]) -> Iterator[tuple[nn.Module, Any]]:
    """Accelerate's hooks that bring the first module's weights over for a call, each with the module that it is on."""
    for module in lineage:
        for hook in accelerate_hooks(module):
            if getattr(hook, "offload", False) is True and (module is lineage[0] or hook.place_submodules):
                yield module, hook


def nearest_group_hook(lineage: Sequence[nn.Module]) -> Any:
    return next(filter(None, map(_group_hook, lineage)), None)


def _nearest_group(lineage: Sequence[nn.Module]) -> Any:
    return getattr(nearest_group_hook(lineage), "group", None)


def accelerate_hooks(module: nn.Module) -> Sequence[Any]:
    hook = vars(module).get("_hf_hook")
    return () if hook is None else getattr(hook, "hooks", (hook,))


def offload_group(module: nn.Module) -> Any:
    return getattr(_group_hook(module), "group", None)


def _group_hook(module: nn.Module) -> Any:
    return getattr(vars(module).get("_diffusers_hook"), "hooks", {}).get("group_offloading")
