"""The ways to put an adapter on the quantized built-in model, for the demo and for benchmarks/pictures.py."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import loragraft
from loragraft import adapters, demo
from loragraft.layers.discovery import discover
from loragraft.report import Report

CALIBRATION_PROMPTS = 32
CALIBRATION_SEED = 1_000_000  # far from the seeds that are measured
SVDS = {"plain SVD": "off", "RMS-weighted SVD": "rms", "covariance-weighted SVD": "covariance"}


def calibration_prompts() -> list[str]:
    return [f"a {name}" for name in demo.names()[::10][:CALIBRATION_PROMPTS]]


def distances(pictures: Tensor, target: Tensor) -> Tensor:
    """For each picture, the root mean square difference of its pixels, in levels of 255."""
    return 255 * (pictures - target).square().mean((1, 2, 3)).sqrt()


class Comparison:
    """The built-in model at one quantization, calibrated without an adapter. Its files go into `folder`.

    Every method draws the same prompts from the same seeds.
    """

    def __init__(self, quantization: str, prompts: Sequence[str], folder: Path) -> None:
        self.quantization, self.prompts, self.folder = quantization, prompts, folder
        self.pipeline = demo.load(quantization)
        self.defaults = loragraft.Settings(capture=False, data_dir=folder)
        self.graft = loragraft.attach(self.pipeline, self.defaults)
        with self.graft.calibrating():
            demo.draw(self.pipeline, calibration_prompts(), CALIBRATION_SEED)

    def __enter__(self) -> Comparison:
        return self

    def __exit__(self, *_: object) -> None:
        self.graft.detach()

    def hosted(self, adapter: Path | None, strength: float = 1.0, **settings: Any) -> tuple[Tensor, Report]:
        self.graft.settings = replace(self.defaults, **settings)
        report = self.graft.apply({} if adapter is None else {adapter: strength})
        return demo.draw(self.pipeline, self.prompts), report

    def requantized(self, adapter: Path, strength: float = 1.0, stochastic: bool = False) -> Tensor:
        """What merging does to a quantized checkpoint: dequantize, add the adapter, quantize again."""
        merged = demo.load(None)
        with torch.no_grad():
            for name, (weight, change) in self._changes(adapter).items():
                merged.transformer.get_submodule(name).weight.copy_(weight + strength * change)
        demo.quantize(merged.transformer, self.quantization, stochastic)
        return demo.draw(merged, self.prompts)

    def in_float(self, adapter: Path) -> Tensor:
        """What the adapter's author saw: the adapter on the model that was never quantized."""
        merged = demo.load(None)
        with torch.no_grad():
            for name, (_, change) in self._changes(adapter).items():
                merged.transformer.get_submodule(name).weight.add_(change)
        return demo.draw(merged, self.prompts)

    def restored(self, rank: int, calibration: str = loragraft.Settings.calibration) -> Tensor:
        """With a LoRA that undoes quantization error, and no other adapter."""
        path = self.folder / f"restore-{self.quantization}-{calibration}-{rank}.safetensors"
        self.graft.settings = replace(self.defaults, calibration=calibration)
        self.graft.apply({})
        self.graft.restore(demo.MODEL, path, rank=rank)
        return self.hosted(path)[0]

    def relative_size(self, adapter: Path) -> float:
        """‖ΔW‖ / ‖W‖ over the layers that the adapter changes."""
        norms = torch.tensor([[weight.norm(), change.norm()] for weight, change in self._changes(adapter).values()])
        of_weights, of_changes = norms.norm(dim=0).tolist()
        return of_changes / of_weights

    def _changes(self, adapter: Path) -> dict[str, tuple[Tensor, Tensor]]:
        """By layer, its dequantized weight and the adapter's dense change."""
        self.graft.apply({})  # or newly discovered layers would count a folded adapter as their weight
        resolved = adapters.resolve(adapter, discover(self.pipeline).components, None)
        return {
            site.name: (site.weight(), torch.stack([term.dense() for term in delta.terms]).sum(0))
            for site, delta in resolved.deltas(None)
        }
