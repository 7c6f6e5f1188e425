"""kohya's own resizing and extraction, imported from a checkout of kohya-ss/sd-scripts, for benchmarks to run."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import torch

_UNUSED = ("train_util", "model_util", "flux_utils", "sai_model_spec", "utils")
"""Its modules that import a trainer's dependencies, and of which the arithmetic uses nothing."""


class Kohya:
    def __init__(self, checkout: Path) -> None:
        stand_ins = {f"library.{name}": MagicMock() for name in _UNUSED}
        stand_ins["networks.lora_flux"] = MagicMock(**{"LoRANetwork.LORA_PREFIX_FLUX": "lora_unet"})
        stand_ins["library.flux_utils"].MODEL_VERSION_FLUX_V1 = "flux1"
        sys.modules.update(stand_ins)
        with patch.object(sys, "path", [str(checkout), *sys.path]):
            self._resize: Any = import_module("networks.resize_lora")
            self._extract: Any = import_module("networks.flux_extract_lora")
        self._resize.tqdm = self._extract.tqdm = iter

    def resize(self, source: Path, out: Path, rank: int, device: str = "cpu", sv_fro: float | None = None) -> None:
        """resize_lora.py, in float16, without hashing its output. With `sv_fro`, `rank` is an upper limit."""
        tensors, metadata = self._resize.load_state_dict(str(source), torch.float32)
        method = None if sv_fro is None else "sv_fro"
        resized = self._resize.resize_lora_model(tensors, rank, rank, torch.float16, device, method, sv_fro, False)[0]
        self._resize.save_to_file(str(out), resized, metadata)

    def extract(self, base: Path, tuned: Path, out: Path, rank: int, device: str = "cpu", clamp: float = 0.99) -> None:
        """flux_extract_lora.py, in float16. It takes the matrices whose keys have `double_block` or `single_block`."""
        self._extract.svd(str(base), str(tuned), str(out), rank, device, "fp16", clamp, no_metadata=True)
