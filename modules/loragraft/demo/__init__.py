"""The built-in model, a tiny FLUX.1 pipeline that draws emoji, and its three adapters. See NOTICE for the data."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

FOLDER = Path(__file__).parent
MODEL = FOLDER / "tiny-flux"
ADAPTERS = FOLDER / "adapters"
LORA = ADAPTERS / "gold.safetensors"
LOKR = ADAPTERS / "glow.safetensors"
SMALL_LOKR = ADAPTERS / "dusk.safetensors"

QUANTIZATION = "uint4"
SAMPLING = {"height": 64, "width": 64, "num_inference_steps": 4, "max_sequence_length": 16}


def names() -> list[str]:
    """What the model can draw."""
    return (FOLDER / "names.txt").read_text(encoding="utf-8").splitlines()


def load(quantization: str | None = QUANTIZATION) -> Any:
    """The pipeline, in float32 on the CPU. `quantization` is an SDNQ type for its transformer, or None."""
    # SDNQ reads these on import. Compiling would take far longer than all that this model is asked to do.
    os.environ.setdefault("SDNQ_USE_TORCH_COMPILE", "0")
    os.environ.setdefault("SDNQ_USE_OPENVINO_MM", "0")  # unused here, and SDNQ warns that it is missing
    with _quiet():
        from diffusers import FluxPipeline

        pipeline = FluxPipeline.from_pretrained(MODEL)
    pipeline.set_progress_bar_config(disable=True)
    if quantization is not None:
        quantize(pipeline.transformer, quantization)
    return pipeline


def quantize(transformer: Any, quantization: str = QUANTIZATION, stochastic: bool = False) -> None:
    """With SDNQ, in place. Stochastic rounding takes a fixed seed."""
    import torch
    from sdnq import sdnq_post_load_quant

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        sdnq_post_load_quant(transformer, weights_dtype=quantization, use_stochastic_rounding=stochastic)


def draw(pipeline: Any, prompts: Sequence[str], seed: int = 0) -> Tensor:
    """Pictures of shape (prompts, 3, 64, 64), from 0 to 1. Each prompt takes the next seed."""
    import torch

    generators = [torch.Generator().manual_seed(seed + index) for index in range(len(prompts))]
    return pipeline(list(prompts), generator=generators, output_type="pt", **SAMPLING).images


@contextmanager
def _quiet() -> Iterator[None]:
    """Without progress bars, or the report on the T5 tensors that CLIP's folder holds for SD.Next."""
    from diffusers.utils import logging as diffusers_logging
    from transformers.utils import logging as transformers_logging

    verbosity = transformers_logging.get_verbosity()
    with_bars = [each for each in (diffusers_logging, transformers_logging) if each.is_progress_bar_enabled()]
    transformers_logging.set_verbosity_error()
    for each in with_bars:
        each.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        for each in with_bars:
            each.enable_progress_bar()
