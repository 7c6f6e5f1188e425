"""What compression loses at a model's output, on real fine-tunes and on inputs that calibration did not see.

    python benchmarks/quality.py sst2 squad [--texts FILE]
    python benchmarks/quality.py vit --pictures DIR

The adapter is the full difference of the fine-tune's linear weights from its base model's. The error is the energy of
(hosted − exact) in the last hidden state, over that of (exact − base). The models come from Hugging Face.
"""

import argparse
import random
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import numpy
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn

import loragraft
from loragraft.hosting import compression

PAIRS = {
    "sst2": ("distilbert/distilbert-base-uncased", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "squad": ("distilbert/distilbert-base-cased", "distilbert/distilbert-base-cased-distilled-squad"),
    "ner": ("google-bert/bert-base-cased", "dslim/bert-base-NER"),
    "vit": ("google/vit-base-patch16-224-in21k", "google/vit-base-patch16-224"),
}
SEEN_TEXTS, UNSEEN_TEXTS, TOKENS = 144, 32, 64
SEEN_PICTURES, UNSEEN_PICTURES = 8, 12
Batches = list[Tensor]


def texts(name: str, path: Path | None) -> tuple[Batches, Batches]:
    """Passages of 64 tokens: the start of each line of a file, or pieces of Python's language reference."""
    if path is None:
        words = " ".join(topics.values()).split()
        lines = [" ".join(words[start : start + TOKENS]) for start in range(0, len(words), TOKENS)]
    else:
        lines = path.read_text(encoding="utf-8").splitlines()
    lines = list(dict.fromkeys(line for line in lines if len(line.split()) >= TOKENS))
    if len(lines) < SEEN_TEXTS + UNSEEN_TEXTS:
        raise SystemExit(f"{path} needs {SEEN_TEXTS + UNSEEN_TEXTS} lines of {TOKENS} words or more")
    chosen = random.Random(0).sample(lines, SEEN_TEXTS + UNSEEN_TEXTS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(chosen, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    return list(ids[:SEEN_TEXTS].split(16)), list(ids[SEEN_TEXTS:].split(16))


def pictures(folder: Path | None) -> tuple[Batches, Batches]:
    paths = [] if folder is None else sorted(path for path in folder.iterdir() if path.suffix in (".png", ".jpg"))
    if len(paths) < SEEN_PICTURES + UNSEEN_PICTURES:
        raise SystemExit(f"--pictures needs a folder of {SEEN_PICTURES + UNSEEN_PICTURES} PNG or JPEG files")
    chosen = random.Random(0).sample(paths, SEEN_PICTURES + UNSEEN_PICTURES)
    pixels = numpy.stack([numpy.array(Image.open(path).convert("RGB").resize((224, 224))) for path in chosen])
    scaled = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1
    return list(scaled[:SEEN_PICTURES].split(4)), list(scaled[SEEN_PICTURES:].split(4))


def output(model: nn.Module, batches: Batches) -> Tensor:
    return torch.cat([model(batch).last_hidden_state for batch in batches])


@contextmanager
def mean_inputs(layers: dict[str, nn.Module]) -> Iterator[dict[str, list[Tensor]]]:
    means = {name: [] for name in layers}
    with ExitStack() as hooks:
        for name, layer in layers.items():
            note = means[name].append
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, x, note=note: note(x[0].mean((0, 1)))))
        yield means


@contextmanager
def mean_corrected(
    layers: dict[str, nn.Module], deltas: dict[str, Tensor], means: dict[str, list[Tensor]]
) -> Iterator[None]:
    """Each layer's bias also makes up for the hosted adapter's error on the mean input."""
    with ExitStack() as hooks:
        for name, layer in layers.items():
            mean = torch.stack(means[name]).mean(0, keepdim=True)
            shift = nn.functional.linear(mean, layer.weight + deltas[name], layer.bias) - layer(mean)
            hooks.enter_context(layer.register_forward_hook(lambda _, x, y, shift=shift: y + shift))
        yield


def measure(case: str, args: argparse.Namespace, folder: Path) -> Iterator[tuple[int, dict[str, float]]]:
    """For each rank, each method's error."""
    blocks = {} if args.blocks is None else {"num_hidden_layers": args.blocks}
    model, tuned = (transformers.AutoModel.from_pretrained(name, **blocks).eval() for name in PAIRS[case])
    seen, unseen = pictures(args.pictures) if case == "vit" else texts(PAIRS[case][0], args.texts)
    layers = {name: part for name, part in model.named_modules() if type(part) is nn.Linear and "pooler" not in name}
    deltas = {name: tuned.get_submodule(name).weight - layer.weight for name, layer in layers.items()}
    del tuned
    save_file({f"{name}.diff": delta for name, delta in deltas.items()}, path := folder / f"{case}.safetensors")

    base = output(model, unseen)
    graft = loragraft.attach(model, loragraft.Settings(mode="exact", capture=False, data_dir=folder))
    with graft.calibrating(), mean_inputs(layers) as means:
        output(model, seen)
    graft.apply({path: 1.0})
    target = output(model, unseen)

    def error() -> float:
        return float((output(model, unseen) - target).square().sum() / (target - base).square().sum())

    def hosted(rank: int, calibration: str, packs: bool = True) -> float:
        """A layer that folds or fuses gets 16-bit factors; these float layers have to be told to."""
        settings = replace(graft.settings, mode="svd", rank=rank, calibration=calibration)
        with nullcontext() if packs else mock.patch.object(compression, "can_pack", return_value=False):
            report = loragraft.attach(model, settings).apply({path: 1.0})
        for row in report.layers:
            assert row.rank <= rank or row.bytes <= 2 * rank * sum(deltas[row.name].shape), row
        return error()

    for rank in args.ranks:
        errors = {"plain": hosted(rank, "off"), "rms": hosted(rank, "rms")}
        errors["covariance"] = hosted(rank, "covariance", packs=False)
        with mean_corrected(layers, deltas, means):
            errors["covariance + bias"] = error()
        errors["covariance, 8-bit"] = hosted(rank, "covariance")
        yield rank, errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=PAIRS)
    parser.add_argument("--texts", type=Path, help="one passage to a line (default: Python's language reference)")
    parser.add_argument("--pictures", type=Path, help="a folder of pictures, for vit")
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--blocks", type=int, help="keep only the first blocks, to save time")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("Error, and in brackets its ratio to rms's (for vit, to plain SVD's).\n")
    print("| Case | Rank | plain | rms | covariance | covariance + bias | covariance, 8-bit |\n" + "|---" * 7 + "|")
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for case in args.cases:
            for rank, errors in measure(case, args, Path(folder)):
                peer = errors["plain" if case == "vit" else "rms"]
                cells = " | ".join(f"{error:.4f} ({error / peer:.2f})" for error in errors.values())
                print(f"| {case} | {rank} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
