"""Whether a Nunchaku layer's `smooth_factor` can stand in for calibration on FLUX v1, and what a capture adds.

    python benchmarks/nunchaku_smoothing.py

The factors are made as SVDQuant makes them: max|x|^a / max|w|^b per input channel, where its search picks a, and b is
0 or 1 - a. A change is then compressed under each weighting, by exact SVD: the built-in model's LoKr, and DistilBERT's
fine-tune on SST-2, which is downloaded. The figure is the error energy at each layer's output on prompts that nothing
was fitted to, over that of plain SVD; its geometric mean over the layers.

On the built-in model a capture is compared too: of every token, and of a sixteenth of the tokens run by themselves, as
FLUX v1's replay runs them. There that is 4 of a picture's tokens, where FLUX.1 replays 224.
"""

from __future__ import annotations

import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from loragraft import Settings, attach, demo
from loragraft.adapters import resolve
from loragraft.calibration import weighting_for
from loragraft.calibration.prompts import PROMPTS

EXPONENTS = ((0.25, 0.75), (0.5, 0.5), (0.75, 0.25), (0.5, 0.0), (1.0, 0.0))
RANKS = (16, 64)
THINNING = 16


@dataclass(frozen=True)
class Case:
    """`run(0)` and `run(1)` feed the model two sets of prompts that share none."""

    model: nn.Module
    deltas: dict[str, Tensor]
    run: Callable[[int], object]


def built_in() -> Case:
    pipeline = demo.load(None)
    components = attach(pipeline, Settings(capture=False)).model.components
    deltas = {
        site.name: sum(term.dense() for term in delta.terms)
        for site, delta in resolve(demo.LOKR, components, None).deltas(None)
        if "norm" not in site.name  # modulation layers are AWQ, and have no smoothing
    }
    return Case(pipeline.transformer, deltas, lambda half: demo.draw(pipeline, demo.names()[10 * half :: 20], half))


def distilbert() -> Case:
    """A pretrained transformer, with the outlier channels that smoothing exists for, and a real fine-tune of it."""
    from transformers import AutoModel, AutoTokenizer

    name = "distilbert/distilbert-base-uncased"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    tuned = AutoModel.from_pretrained(f"{name}-finetuned-sst-2-english")
    deltas = {
        path: tuned.get_submodule(path).weight - layer.weight
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and int(path.split(".")[2]) % 2
    }
    return Case(model, deltas, lambda half: [model(tokenizer.encode(p, return_tensors="pt")) for p in PROMPTS[half::2]])


def inputs(case: Case, half: int) -> dict[str, Tensor]:
    rows: dict[str, list[Tensor]] = defaultdict(list)
    hooks = [
        case.model.get_submodule(name).register_forward_pre_hook(
            lambda _, args, name=name: rows[name].append(args[0].flatten(0, -2))
        )
        for name in case.deltas
    ]
    case.run(half)
    for hook in hooks:
        hook.remove()
    return {name: torch.cat(each) for name, each in rows.items()}


def weightings(x: Tensor, weight: Tensor) -> dict[str, Tensor]:
    peak, weight_peak = x.abs().amax(0), weight.abs().amax(0)
    smoothing = {f"smooth_factor, a={a}, b={b}": peak**a / weight_peak**b for a, b in EXPONENTS}
    return {"plain": torch.ones_like(peak), **smoothing, "rms, for comparison": x.square().mean(0).sqrt()}


def thinned(step: dict[str, Any], turn: int) -> dict[str, Any]:
    """A FLUX step's arguments with every THINNING-th token."""
    result = dict(step)
    for states, ids in (("hidden_states", "img_ids"), ("encoder_hidden_states", "txt_ids")):
        rows = (torch.arange(0, len(step[ids]), THINNING) + 7 * turn) % len(step[ids])
        result[states], result[ids] = step[states][:, rows], step[ids][rows]
    return result


def captured(case: Case) -> dict[str, dict[str, Tensor]]:
    """By label and layer, a capture's weighting as a matrix."""
    steps: list[dict[str, Any]] = []
    hook = case.model.register_forward_pre_hook(lambda _, args, kwargs: steps.append(kwargs), with_kwargs=True)
    case.run(0)
    hook.remove()
    replayed = [thinned(step, turn) for turn, step in enumerate(steps)]
    found: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for label, calls in (("capture of every token", steps), ("capture of replayed tokens", replayed)):
        with tempfile.TemporaryDirectory() as folder:
            graft = attach(case.model, Settings(capture=False, data_dir=folder))
            with graft.calibrating():
                for call in calls:
                    case.model(**call)
            for layer in graft.model.layers:
                if layer.name in case.deltas:
                    weighting = weighting_for(layer, graft.calibrator.current(), "covariance")
                    found[label][layer.name] = torch.cat([weighting.root.diag(), weighting.basis], 1)
            graft.detach()
    return found


def compare(case: Case, captures: dict[str, dict[str, Tensor]]) -> None:
    seen, unseen = inputs(case, 0), inputs(case, 1)
    errors: dict[tuple[str, int], list[float]] = defaultdict(list)
    for name, delta in case.deltas.items():
        outputs = unseen[name] @ delta.T
        roots = weightings(seen[name], case.model.get_submodule(name).weight)
        weighted = {label: delta * root for label, root in roots.items()}
        weighted |= {label: delta @ matrices[name] for label, matrices in captures.items()}
        for label, matrix in weighted.items():
            kept = (outputs @ torch.linalg.svd(matrix, full_matrices=False).U).square().sum(0)
            for rank in RANKS:
                errors[label, rank].append(float(outputs.square().sum() - kept[:rank].sum()))
    for (label, rank), lost in errors.items():
        if label != "plain":
            ratios = [each / plain for each, plain in zip(lost, errors["plain", rank], strict=True)]
            better = f"better on {sum(ratio < 1 for ratio in ratios)}/{len(ratios)}, worst {max(ratios):.2f}"
            print(f"  {label:32} rank {rank}: {statistics.geometric_mean(ratios):.3f}, {better}")


if __name__ == "__main__":
    with torch.no_grad():
        for make in (built_in, distilbert):
            print(make.__name__)
            case = make()
            compare(case, captured(case) if make is built_in else {})
