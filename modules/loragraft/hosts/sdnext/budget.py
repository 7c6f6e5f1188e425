"""Making room for the adapters in the budget of the WebUI's balanced offload, which counts only weights."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING

from modules import sd_offload, shared

if TYPE_CHECKING:
    from torch import nn

STEP_BYTES = 256 << 20
"""The budget changes by whole steps, since each change makes the WebUI work out every component's split again."""
_reserved: weakref.WeakKeyDictionary[object, Mapping[str, int]] = weakref.WeakKeyDictionary()
"""By offload hook. The WebUI makes a new one, with its own budget, whenever an offload setting changes."""


def reserve(components: Mapping[str, nn.Module], needs: Mapping[str, int]) -> None:
    """Lower the budget until each component's weights on the GPU fit it together with their factors.

    The WebUI keeps as many layers on the GPU as the budget holds, and pages the rest. It reads the budget whenever a
    component returns to the GPU. With no needs, the budget is the WebUI's own again.
    """
    hook = sd_offload.offload_hook_instance
    if hook is None or _reserved.get(hook) == needs:
        return
    whole = int(shared.gpu_memory * hook.max_watermark * 2**30)
    excess = 0.0
    for name in needs.keys() & components.keys():
        weights = sd_offload.get_module_size(components[name])[0] * 2**30
        if weights + needs[name] > whole:
            excess = max(excess, whole * needs[name] / (weights + needs[name]))
    hook.gpu = max(0, whole - round(excess / STEP_BYTES) * STEP_BYTES)
    _reserved[hook] = needs
