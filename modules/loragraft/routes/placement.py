"""Whether a layer's weights are on a device, and hearing when they leave it.

Offloaders move weights in many ways: by `.to()`, by rebinding `.data`, or by a new parameter on the meta device. Each
way frees the weight's storage on the device, so a weak reference to that storage hears of them all, and no offloader
is patched.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import UntypedStorage, nn

from loragraft.routes import offload

if TYPE_CHECKING:
    from loragraft.host import Host
    from loragraft.routes.layer import Layer


class Placement:
    """Where one layer's weights are now. Its stack's loader and the capture ask it. It holds the layer weakly."""

    def __init__(self, layer: Layer, host: Host | None) -> None:
        self._references, self._host = layer.location.lineage, host

    @property
    def lineage(self) -> list[nn.Module]:
        return [module for reference in self._references if (module := reference()) is not None]

    def stays_on(self, device: torch.device) -> bool:
        """Whether the weights are there, and not just for this call or this block."""
        module = self._references[0]()
        if module is None:
            return False
        told = None if self._host is None else self._host.is_resident(module)
        if told is not None:
            return told
        storage = _weight_storage(module)
        return (storage is None or storage.device == device) and not offload.is_paged(self.lineage)

    def is_offloaded(self, device: torch.device) -> bool:
        """Whether the weights are elsewhere at times, if only while other components run."""
        return not self.stays_on(device) or offload.execution_device(self.lineage) is not None

    def prefetching_hook(self) -> Any:
        """Diffusers' hook that loads this layer's group on a stream of its own, or None."""
        hook = offload.nearest_group_hook(self.lineage)
        return None if hook is None or hook.group.stream is None else hook

    def is_pinned(self) -> bool:
        """Whether its offloader copies on a stream, and has been allowed pinned memory for that."""
        hook = self.prefetching_hook()
        if hook is not None:
            return not hook.group.low_cpu_mem_usage
        return getattr(offload.nunchaku_manager(self.lineage[-1]), "use_pin_memory", False)

    def watch(self, device: torch.device, on_leave: Callable[[], None]) -> DepartureWatch:
        """`on_leave` is a bound method. Keep the result for as long as it is to be called."""
        return DepartureWatch(self._references[0], device, on_leave)


class DepartureWatch:
    """Calls a method, once, when a module's weight leaves a device. It keeps neither the method's owner nor the module.

    The call comes from within the offloader's own work, so it must leave the module alone.
    """

    def __init__(self, module: weakref.ref[nn.Module], device: torch.device, on_leave: Callable[[], None]) -> None:
        self._module, self._device = module, device
        self._on_leave = weakref.WeakMethod(on_leave)
        self._storage: weakref.ref[UntypedStorage] | None = None
        self._follow()

    def _follow(self) -> bool:
        """Watch the weight's present storage. False if that is not on the device."""
        module = self._module()
        storage = None if module is None else _weight_storage(module)
        if storage is None or storage.device != self._device:
            return False
        this = weakref.ref(self)  # a cycle would keep a dropped watch calling until the next collection
        self._storage = weakref.ref(storage, lambda _: DepartureWatch._on_freed(this()))
        return True

    @staticmethod
    def _on_freed(watch: DepartureWatch | None) -> None:
        """A cast frees the storage too, as fp8 casting does on every call, but leaves the weight on the device."""
        if watch is None or watch._follow():
            return
        on_leave = watch._on_leave()
        if on_leave is not None:
            on_leave()


def _weight_storage(module: nn.Module) -> UntypedStorage | None:
    """While `.data` is being replaced, a tensor has its new storage but still reports its old device."""
    weight: torch.Tensor | None = module._parameters.get("weight")
    if weight is None:  # packed codes go by other names
        tensors = [*module._parameters.values(), *module._buffers.values()]
        weight = max((tensor for tensor in tensors if tensor is not None), key=torch.numel, default=None)
    return None if weight is None else weight.untyped_storage()
