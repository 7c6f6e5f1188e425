"""Resize and extract beside kohya's scripts, on trained fine-tunes, at equal file size and on unseen inputs.

    python -m benchmarks.toolbox_quality PATH/TO/sd-scripts gold glow sst2 trained/*-lora-* trained/*-full

`gold` is resized, and `glow` is merged into the built-in model and extracted again. `sst2` is DistilBERT's published
fine-tune. Other names are files and folders of benchmarks.ddpm_training's. An error is the norm of (output − the
fine-tune's), over that of (the fine-tune's − the base's): of whole pictures, or of DistilBERT's last hidden state. All
files are float16.

kohya gets the lowest rank at which its tensors are no smaller than ours, and for extraction the better of its default
clamping and none.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import loragraft
from benchmarks import ddpm, quality
from benchmarks.kohya import Kohya
from benchmarks.pictures import unseen_prompts
from loragraft import demo
from loragraft.convert.conversion import Output
from loragraft.convert.extract import extract
from loragraft.convert.merge import resize
from loragraft.demo.comparison import CALIBRATION_SEED, calibration_prompts
from loragraft.graft import ShellGraft
from loragraft.host import DiffusersHost

METHODS = ("no model", "calibrated", "refined")


@dataclass
class Subject:
    """A base model: how to calibrate it, and how to get its outputs on inputs that calibration didn't see."""

    model: Any
    denoiser: nn.Module
    calibrate: Callable[[], object]
    outputs: Callable[[], Tensor]
    folder: Path

    def __post_init__(self) -> None:
        self.graft = ShellGraft(DiffusersHost(self.model), loragraft.Settings(capture=False, data_dir=self.folder))
        with self.graft.calibrating():
            self.calibrate()
        self.bare = self.outputs()

    def with_adapter(self, path: Path) -> Tensor:
        with self.graft.using({path: 1}) as report:
            assert not report.skipped, report.skipped[0]
            return self.outputs()

    def with_weights(self, path: Path) -> Tensor:
        own = {key: value.clone() for key, value in self.denoiser.state_dict().items()}
        self.denoiser.load_state_dict(load_file(path))
        outputs = self.outputs()
        self.denoiser.load_state_dict(own)
        return outputs


def built_in(folder: Path) -> Subject:
    pipeline = demo.load(None)
    calibrate = partial(demo.draw, pipeline, calibration_prompts()[::2], CALIBRATION_SEED)
    return Subject(pipeline, pipeline.transformer, calibrate, partial(demo.draw, pipeline, unseen_prompts(24)), folder)


def pretrained(folder: Path) -> Subject:
    unet = ddpm.load()
    calibrate = partial(ddpm.draw, unet, 3, CALIBRATION_SEED)
    return Subject(unet, unet, calibrate, partial(ddpm.draw, unet, 4), folder)


def distilbert(folder: Path) -> Subject:
    name = quality.PAIRS["sst2"][0]
    model, (seen, unseen) = transformers.AutoModel.from_pretrained(name).eval(), quality.texts(name, None)
    return Subject(model, model, partial(quality.output, model, seen), partial(quality.output, model, unseen), folder)


def glow_merged(folder: Path) -> Path:
    weights = load_file(demo.MODEL / "transformer" / "diffusion_pytorch_model.safetensors")
    resize(demo.LOKR, Output(exact := folder / "glow.safetensors", 256, reader="diffusers", dtype=torch.float32))
    factors = load_file(exact)
    for key in [key for key in factors if key.endswith("lora_A.weight")]:
        name = key.removeprefix("transformer.").replace("lora_A.", "")
        weights[name] = weights[name].float() + factors[key.replace("lora_A", "lora_B")] @ factors[key]
    save_file(weights, path := folder / "tuned.safetensors")
    return path


def tensor_bytes(path: Path) -> int:
    return sum(tensor.nbytes for tensor in load_file(path).values() if tensor.dim())


def resized_by_kohya(kohya: Kohya, source: Path, out: Path, size: int, rank: int) -> Iterator[int]:
    for enough in count(rank):
        kohya.resize(source, out, enough)
        if tensor_bytes(out) >= size:
            yield enough
            return


def extracted_by_kohya(kohya: Kohya, base: Path, tuned: Path, out: Path, size: int, rank: int) -> Iterator[int]:
    """Its script takes only FLUX.1's keys, so every linear and convolution is shown to it under such a one."""
    names, shown = {}, []
    for path in (base, tuned):
        weights = load_file(path).items()
        matrices = {key: value.flatten(1) for key, value in weights if value.dim() > 1 and "embeddings" not in key}
        names = {f"double_blocks_{index}": key.removesuffix(".weight") for index, key in enumerate(sorted(matrices))}
        shown.append(out.with_name(f"shown-{len(shown)}.safetensors"))
        save_file({f"{alias}.weight": matrices[f"{name}.weight"] for alias, name in names.items()}, shown[-1])
    # It would give every layer factors, even those that the fine-tune left alone.
    ours, theirs = map(load_file, shown)
    changed = {key: value for key, value in ours.items() if not torch.equal(value.float(), theirs[key].float())}
    save_file({key: value.clone() for key, value in changed.items()}, shown[0])
    shapes = [value.shape for value in changed.values()]
    rank = next(r for r in count(rank) if sum(2 * min(r, *shape) * sum(shape) for shape in shapes) >= size)
    for clamp in (0.99, 1.0):
        kohya.extract(*shown, out, rank, clamp=clamp)
        keys = ((key.removeprefix("lora_unet_").split(".", 1), value) for key, value in load_file(out).items())
        save_file({f"{names[alias]}.{role}": value.clone() for (alias, role), value in keys}, out)
        yield rank


def compare(kohya: Kohya, subject: Subject, source: Path, ranks: list[int], folder: Path) -> Iterator[list[float]]:
    """`source` is a LoRA, or all of a fine-tune's weights. Yields, for each rank, our errors over kohya's."""
    out = folder / "out.safetensors"
    if any("lora_down" in key for key in load_file(source)):
        target, ours, theirs = (
            subject.with_adapter(source),
            partial(resize, source),
            partial(resized_by_kohya, kohya, source),
        )
    else:
        save_file(subject.denoiser.state_dict(), base := folder / "base.safetensors")
        target, ours = subject.with_weights(source), partial(extract, base, source)
        theirs = partial(extracted_by_kohya, kohya, base, source)

    def error() -> float:
        return float((subject.with_adapter(out) - target).norm() / (target - subject.bare).norm())

    for rank in ranks:
        # SD.Next's spelling keeps every layer apart, as kohya is shown them.
        output = Output(out, rank, overwrite=True, dtype=torch.float16)
        output = replace(output, reader="sdnext" if subject.model is not subject.denoiser else None)
        errors = []
        for write in (
            partial(ours, output),
            partial(subject.graft.convert, ours, output),
            partial(subject.graft.convert, ours, output, refine=subject.calibrate),
        ):
            write()
            errors.append(error())
        size = tensor_bytes(out)
        tries = [(error(), their_rank) for their_rank in theirs(out, size, rank)]
        best, their_rank = min(tries)
        cells = "".join(
            f"  {label} {each:.3f} ({each / best:.2f})" for label, each in zip(METHODS, errors, strict=True)
        )
        said = f"kohya at rank {their_rank} {best:.3f} (by default {tries[0][0]:.3f})"
        print(f"  rank {rank}, {size / 1e6:.2f} MB: {said}{cells}", flush=True)
        yield [each / best for each in errors]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kohya", type=Path, help="a checkout of kohya-ss/sd-scripts")
    parser.add_argument("tunes", nargs="+", metavar="FINE_TUNE")
    args = parser.parse_args()
    kohya, ratios, subjects = Kohya(args.kohya), [], {}
    # Its SVD also completes both bases, which takes most of the time and which it then drops.
    thin_svd = patch.object(torch.linalg, "svd", partial(torch.linalg.svd, full_matrices=False))
    with tempfile.TemporaryDirectory() as name, thin_svd:
        folder = Path(name)
        for tune in args.tunes:
            print(tune, flush=True)
            make = {"gold": built_in, "glow": built_in, "sst2": distilbert}.get(tune, pretrained)
            if make not in subjects:
                subjects[make] = make(folder)
            source, ranks = Path(tune), [4, 16]
            if tune == "gold":  # with its alphas as tensors, which is where kohya looks for them
                resize(demo.LORA, Output(source := folder / "gold.safetensors", 16, reader="sdnext"))
                ranks = [2, 4]
            elif tune == "glow":
                source, ranks = glow_merged(folder), [16, 64]
            elif tune == "sst2":
                tuned = transformers.AutoModel.from_pretrained(quality.PAIRS[tune][1])
                save_file(tuned.state_dict(), source := folder / "tuned.safetensors")
                ranks = [16, 64]
            elif source.is_dir():
                source /= "diffusion_pytorch_model.safetensors"
            ratios += compare(kohya, subjects[make], source, ranks, folder)
    for label, column in zip(METHODS, zip(*ratios, strict=True), strict=True):
        print(f"{label}: on average {fmean(column):.2f} of kohya's error, at worst {max(column):.2f}")


if __name__ == "__main__":
    main()
