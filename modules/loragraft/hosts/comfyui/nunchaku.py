"""ComfyUI-nunchaku's FLUX, whose wrapper loads the LoRAs of that extension's own nodes during its forward."""

from __future__ import annotations

from typing import Any

from loragraft.errors import AdapterError
from loragraft.host import unwrapped
from loragraft.layers.subclasses import class_names


def flux_wrapper(patcher: Any) -> Any:
    """The module around Nunchaku's FLUX model, or None for any other model."""
    denoiser = None if patcher.is_clip else unwrapped(patcher.model.diffusion_model)
    return denoiser if "ComfyFluxWrapper" in class_names(denoiser) else None


def clear_own_loras(patcher: Any) -> None:
    """Take off what an earlier run has left. The wrapper would do it in its first step, and erase our adapters too."""
    wrapper = flux_wrapper(patcher)
    if wrapper is None:
        return
    if wrapper.loras:
        raise AdapterError(
            "Nunchaku's own LoRA node would erase loragraft's adapters: load that LoRA with a loragraft node too"
        )
    model = wrapper.model
    if model.comfy_lora_meta_list:
        model.reset_lora()
        model.comfy_lora_meta_list.clear()
        model.comfy_lora_sd_list.clear()
