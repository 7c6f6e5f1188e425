"""Ways to put small adapters on the quantized google/ddpm-cifar10-32, beside lycoris-lora on the float model.

    LYCORIS_KERNEL_BACKEND=torch python -m benchmarks.ddpm_adapters trained/*.safetensors --sheet ddpm.png

An adapter's effect is the change that it makes to the predicted noise. A method's error is the norm of (its effect on
the quantized model − the effect on the float model), over the norm of the latter: leaving the adapter out scores 1.
Its distance is that of its pictures from the float model's with the adapter, so it includes quantization's own.
Neither training nor calibration saw these seeds.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from lycoris import create_lycoris_from_weights
from torch import nn

import loragraft
from benchmarks import ddpm
from loragraft.demo.comparison import SVDS, distances
from loragraft.demo.sheet import Row, sheet
from loragraft.graft import Graft


def merge(unet: nn.Module, adapter: Path) -> str:
    """By lycoris-lora, into float weights. Returns the change's size, in words."""
    network, _ = create_lycoris_from_weights(1.0, str(adapter), unet)
    weights = [layer.org_module[0].weight for layer in network.loras]
    before = [weight.clone() for weight in weights]
    network.merge_to(1.0)
    of_weights = torch.stack([old.norm() for old in before])
    of_changes = torch.stack([(new - old).norm() for new, old in zip(weights, before, strict=True)])
    overall, median = of_changes.norm() / of_weights.norm(), (of_changes / of_weights).median()
    return f"{overall:.2%} of the weights' norm, {median:.2%} on the median layer"


def dequantized(graft: Graft) -> nn.Module:
    """A float model with the quantized one's weights."""
    unet = ddpm.load()
    for layer in graft.model.layers:
        if layer.quantized:
            weight = unet.get_submodule(layer.name).weight
            weight.copy_(layer.weight().view_as(weight))
    return unet


def methods(
    unet: nn.Module, graft: Graft, adapter: Path, quantization: str, rank: int
) -> Iterator[tuple[str, nn.Module]]:
    """Each method's name, and a model that has the adapter that way until the next is asked for."""
    for label, stochastic in (("merged, rounded to nearest", False), ("merged, rounded stochastically", True)):
        merged = dequantized(graft)
        merge(merged, adapter)
        yield label, ddpm.quantize(merged, quantization, stochastic)
    merged = ddpm.load()
    merge(merged, adapter)
    yield "merged in float, then quantized", ddpm.quantize(merged, quantization)
    defaults = graft.settings
    for label, calibration in SVDS.items():
        # Folded, because a branch would give the covariance method 8-bit factors of twice the rank.
        graft.settings = replace(defaults, mode="svd", route="fold", rank=rank, calibration=calibration)
        print(graft.apply({adapter: 1}).summary(), file=sys.stderr)
        yield f"{label}, rank {rank}", unet
    graft.settings = defaults
    print(graft.apply({adapter: 1}).summary(), file=sys.stderr)
    yield "loragraft's default", unet
    graft.apply({})


def compare(args: argparse.Namespace, folder: Path) -> Iterator[tuple[str, list[Row]]]:
    """For each adapter, a heading and its rows."""
    original, unet = ddpm.load(), ddpm.quantize(ddpm.load(), args.quantize)
    graft = loragraft.attach(unet, loragraft.Settings(capture=False, data_dir=folder))
    with graft.calibrating():
        ddpm.calibrate(unet)
    inputs = ddpm.noisy_inputs(ddpm.draw(original, args.pictures), args.inputs)
    float_output, bare_output = original(*inputs).sample, unet(*inputs).sample
    bare_pictures = ddpm.draw(unet, args.pictures)
    for adapter in args.adapters:
        reference = ddpm.load()
        size = merge(reference, adapter)
        effect, target = reference(*inputs).sample - float_output, ddpm.draw(reference, args.pictures)
        results = {"no adapter": (bare_output, bare_pictures)}
        for label, model in methods(unet, graft, adapter, args.quantize, args.rank):
            results[label] = model(*inputs).sample, ddpm.draw(model, args.pictures)
        rows = [Row("float model with the adapter", "the target", target)]
        for label, (output, pictures) in results.items():
            error = (output - bare_output - effect).norm() / effect.norm()
            found = distances(pictures, target)
            rows.append(Row(label, f"error {error:.2f}, distance {found.mean():.1f} ± {found.std():.1f}", pictures))
        yield f"{adapter.stem} at {args.quantize}: {size}", rows


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("adapters", type=Path, nargs="+", help="as benchmarks.ddpm_training writes them")
    parser.add_argument("--quantize", default="uint4")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--pictures", type=int, default=8)
    parser.add_argument("--inputs", type=int, default=16, help="how many predictions the error is taken over")
    parser.add_argument("--sheet", type=Path, metavar="IMAGE")
    args = parser.parse_args()
    sections = []
    with tempfile.TemporaryDirectory() as folder:
        for heading, rows in compare(args, Path(folder)):
            print(heading, *(f"  {row.label:<36}{row.note}" for row in rows), sep="\n", flush=True)
            sections.append((heading, rows))
    if args.sheet:
        sheet([""] * args.pictures, sections).save(args.sheet)


if __name__ == "__main__":
    main()
