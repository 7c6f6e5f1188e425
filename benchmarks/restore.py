"""What restore wins back at 2, 3 and 4 bits, beside no correction, plain SVD and GPTQModel's own EoRA.

    python benchmarks/restore.py pictures    # the built-in model: distance to the float model's pictures
    python benchmarks/restore.py text        # SmolLM2-135M (a 270 MB download): perplexity

Every method gets the same SDNQ codes, rank and calibration inputs, and is judged on inputs that calibration did not
see. GPTQModel's column appears where it can be imported. It is its own two EoRA functions, given each layer's whole
calibration input at once; its quantizer is not used.
"""

from __future__ import annotations

import argparse
import importlib.util
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import loragraft
from loragraft import demo
from loragraft.demo.comparison import CALIBRATION_SEED, calibration_prompts, distances

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
WINDOW = 256
KINDS = {"Plain SVD": "off", "RMS": "rms", "Covariance": "covariance"}
PEER = "GPTQModel's EoRA"


def methods(model: nn.Module, original: nn.Module, calibrate: Callable[[], object], rank: int) -> Iterator[str]:
    """Each method's name, while its correction is on the model."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = loragraft.Settings(capture=False, data_dir=folder)
        graft = loragraft.attach(model, settings)
        with graft.calibrating():
            calibrate()
        files = {}
        for label, kind in KINDS.items():
            graft.settings = replace(settings, calibration=kind)
            graft.restore(original, files.setdefault(label, folder / f"{kind}.safetensors"), rank=rank)
        if importlib.util.find_spec("gptqmodel"):
            save_file(_by_gptqmodel(graft, original, calibrate, rank), files.setdefault(PEER, folder / "p.safetensors"))
        yield "No correction"
        for label, path in files.items():
            graft.apply({path: 1})
            yield label
        graft.detach()


def _by_gptqmodel(
    graft: loragraft.Graft, original: nn.Module, calibrate: Callable[[], object], rank: int
) -> dict[str, Tensor]:
    from gptqmodel.eora.eora import eora_compute_lora, eora_process_input

    layers, cpu = [layer for layer in graft.model.layers if layer.quantized], torch.device("cpu")
    sums: dict[str, Tensor] = {}

    def gather(name: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0].reshape(1, -1, inputs[0].shape[-1])
        sums[name] = eora_process_input(rows, name, 1, cpu)[1] + sums.get(name, 0)

    hooks = [layer.module.register_forward_pre_hook(partial(gather, layer.name)) for layer in layers]
    calibrate()
    for hook in hooks:
        hook.remove()
    tensors = {}
    for layer in layers:
        lost = original.get_submodule(layer.name).weight - layer.weight()
        down, up = eora_compute_lora(lost, layer.name, sums.pop(layer.name), rank, torch.float32, cpu)
        tensors |= {f"{layer.name}.lora_A.weight": down.contiguous(), f"{layer.name}.lora_B.weight": up.contiguous()}
    return tensors


def pictures(args: argparse.Namespace) -> Iterator[tuple[int, dict[str, str]]]:
    seen = set(calibration_prompts())
    prompts = [prompt for name in demo.names()[3::5] if (prompt := f"a {name}") not in seen][: args.pictures]
    original = demo.load(None)
    target = demo.draw(original, prompts)
    print(f"RMS distance to the float model's picture in levels of 255: mean ± s.d. of {len(prompts)} pictures")
    for bits in args.bits:
        pipeline, row = demo.load(f"uint{bits}"), {}
        calibrate = partial(demo.draw, pipeline, calibration_prompts(), CALIBRATION_SEED)
        for label in methods(pipeline.transformer, original.transformer, calibrate, args.rank):
            found = distances(demo.draw(pipeline, prompts), target)
            row[label] = f"{found.mean():.1f} ± {found.std():.1f}"
        yield bits, row


def text(args: argparse.Namespace) -> Iterator[tuple[int, dict[str, str]]]:
    from sdnq import sdnq_post_load_quant
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = torch.tensor(AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(_corpus(args.text), verbose=False).input_ids)
    seen, unseen = map(_windows, tokens.chunk(2), (args.calibration_tokens, args.tokens))
    original = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    print(f"Perplexity on {unseen.numel()} tokens; the float model's is {_perplexity(original, unseen):.2f}")
    for bits in args.bits:
        model = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
        sdnq_post_load_quant(model, weights_dtype=f"uint{bits}")
        calibrate = partial(model.model, seen, use_cache=False)
        yield (
            bits,
            {name: f"{_perplexity(model, unseen):.4g}" for name in methods(model, original, calibrate, args.rank)},
        )


def _corpus(path: Path | None) -> str:
    """By default the Python language reference, which every Python has (PSF licence), without its repeats."""
    if path is not None:
        return path.read_text(encoding="utf-8-sig")
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraph for paragraph in paragraphs if len(paragraph) > 200))


def _windows(tokens: Tensor, count: int) -> Tensor:
    windows = tokens.unfold(0, WINDOW, WINDOW)
    wanted = min(len(windows), max(1, count // WINDOW))
    return windows[:: len(windows) // wanted][:wanted]


def _perplexity(model: Any, windows: Tensor) -> float:
    states = model.model(windows, use_cache=False).last_hidden_state  # all at once, as each forward dequantizes
    pairs = zip(states, windows, strict=True)
    losses = [nn.functional.cross_entropy(model.lm_head(state[:-1]), window[1:]) for state, window in pairs]
    return math.exp(torch.stack(losses).mean())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("subject", choices=("pictures", "text"))
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 3, 2])
    parser.add_argument("--rank", type=int, default=32)
    parser.add_argument("--pictures", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=2048, help="how many are measured")
    parser.add_argument("--calibration-tokens", type=int, default=8192)
    parser.add_argument("--text", type=Path, metavar="FILE", help="its first half calibrates, its second is measured")
    args = parser.parse_args()
    for index, (bits, row) in enumerate((pictures if args.subject == "pictures" else text)(args)):
        if not index:
            print("| Bits | " + " | ".join(row) + " |\n" + "|---" * (len(row) + 1) + "|")
        print(f"| {bits} | " + " | ".join(row.values()) + " |", flush=True)


if __name__ == "__main__":
    main()
