"""google/ddpm-cifar10-32, a pretrained diffusion model of 36 million weights (a 143 MB download), for benchmarks."""

import os
from typing import Any

import torch
from diffusers import DDIMScheduler, UNet2DModel
from torch import Tensor, nn

from loragraft.demo.comparison import CALIBRATION_SEED

MODEL = "google/ddpm-cifar10-32"
STEPS = 10
CALIBRATION_PICTURES = 6


def load() -> Any:
    return UNet2DModel.from_pretrained(MODEL).requires_grad_(False)


def quantize(unet: nn.Module, quantization: str, stochastic: bool = False) -> Any:
    """With SDNQ, in place. Convolutions are included, as they hold nine tenths of this model."""
    os.environ.setdefault("SDNQ_USE_TORCH_COMPILE", "0")
    from sdnq import sdnq_post_load_quant

    torch.manual_seed(0)
    return sdnq_post_load_quant(unet, weights_dtype=quantization, quant_conv=True, use_stochastic_rounding=stochastic)


def scheduler() -> Any:
    ddim = DDIMScheduler.from_pretrained(MODEL)
    ddim.set_timesteps(STEPS)
    return ddim


def noise(count: int, seed: int) -> Tensor:
    return torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def draw(unet: nn.Module, count: int, seed: int = 0) -> Tensor:
    """Pictures of shape (count, 3, 32, 32), from 0 to 1."""
    ddim, sample = scheduler(), noise(count, seed)
    for timestep in ddim.timesteps:
        sample = ddim.step(unet(sample, timestep).sample, timestep, sample, use_clipped_model_output=True).prev_sample
    return (sample / 2 + 0.5).clamp(0, 1)


def calibrate(unet: nn.Module) -> None:
    draw(unet, CALIBRATION_PICTURES, CALIBRATION_SEED)


def noisy_inputs(pictures: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`count` inputs of the denoiser, and their timesteps: the pictures in turn, at evenly spread levels of noise."""
    ddim = scheduler()
    timesteps = ((torch.arange(count) + 0.5) * ddim.config.num_train_timesteps / count).long()
    clean = pictures[torch.arange(count) % len(pictures)] * 2 - 1
    return ddim.add_noise(clean, noise(count, seed=1), timesteps), timesteps
