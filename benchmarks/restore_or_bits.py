"""Restore beside simply quantizing to more bits: what each costs in memory, and how near it comes to the float model.

    python -m benchmarks.restore_or_bits built-in    # the pictures' mean distance, in levels of 255
    python -m benchmarks.restore_or_bits ddpm        # the predicted noise's error, in percent of its norm

Memory is in bits for each quantized weight: SDNQ's codes, scales and zero points, and restore's factors at 16 bits.
Calibration saw none of the inputs that are measured.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

import loragraft
from benchmarks import ddpm
from benchmarks.pictures import unseen_prompts
from loragraft import demo
from loragraft.demo.comparison import CALIBRATION_SEED, calibration_prompts, distances

INPUTS = 32


@dataclass(frozen=True)
class Quantized:
    """A quantized denoiser beside its float form, with the ways to calibrate it and to measure its error."""

    model: nn.Module
    original: nn.Module
    calibrate: Callable[[], object]
    error: Callable[[], float]


def built_in() -> Callable[[str], Quantized]:
    original, prompts = demo.load(None), unseen_prompts(INPUTS)
    target = demo.draw(original, prompts)

    def quantized(quantization: str) -> Quantized:
        pipeline = demo.load(quantization)
        return Quantized(
            pipeline.transformer,
            original.transformer,
            lambda: demo.draw(pipeline, calibration_prompts(), CALIBRATION_SEED),
            lambda: distances(demo.draw(pipeline, prompts), target).mean().item(),
        )

    return quantized


def pretrained() -> Callable[[str], Quantized]:
    original = ddpm.load()
    inputs = ddpm.noisy_inputs(ddpm.draw(original, 8), INPUTS)
    target = original(*inputs).sample

    def quantized(quantization: str) -> Quantized:
        unet = ddpm.quantize(ddpm.load(), quantization)
        return Quantized(
            unet,
            original,
            lambda: ddpm.calibrate(unet),
            lambda: 100 * ((unet(*inputs).sample - target).norm() / target.norm()).item(),
        )

    return quantized


def measure(subject: Quantized, ranks: list[int], folder: Path) -> Iterator[tuple[int, float, float]]:
    """Rank, bits for each weight, and error. Rank 0 is without restore."""
    graft = loragraft.attach(subject.model, loragraft.Settings(capture=False, data_dir=folder))
    layers = [layer for layer in graft.model.layers if layer.quantized]
    weights = sum(subject.original.get_submodule(layer.name).weight.numel() for layer in layers)
    stored = [tensor for layer in layers for name, tensor in layer.module.state_dict().items() if name != "bias"]
    bits = 8 * sum(tensor.nbytes for tensor in stored)
    yield 0, bits / weights, subject.error()
    if ranks:
        with graft.calibrating():
            subject.calibrate()
    for rank in ranks:
        graft.apply({})
        graft.restore(subject.original, path := folder / f"{rank}.safetensors", rank=rank)
        graft.apply({path: 1})
        factor_bits = 16 * sum(tensor.numel() for tensor in load_file(path).values())
        yield rank, (bits + factor_bits) / weights, subject.error()
    graft.detach()


@torch.no_grad()
def main() -> None:
    subjects = {"built-in": built_in, "ddpm": pretrained}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("subject", choices=subjects)
    parser.add_argument("--bits", type=int, nargs="+", default=[2, 3, 4, 5, 6])
    parser.add_argument("--restored", type=int, nargs="*", default=[2, 3, 4], help="the widths that get a restore")
    parser.add_argument("--ranks", type=int, nargs="+", default=[3, 10, 32])
    args = parser.parse_args()
    quantized = subjects[args.subject]()
    print("| Type | Restore's rank | Bits a weight | Error |\n|---|---|---|---|")
    for bits in args.bits:
        with tempfile.TemporaryDirectory() as folder:
            ranks = args.ranks if bits in args.restored else []
            for rank, memory, error in measure(quantized(f"uint{bits}"), ranks, Path(folder)):
                print(f"| uint{bits} | {rank or ''} | {memory:.2f} | {error:.2f} |", flush=True)


if __name__ == "__main__":
    main()
