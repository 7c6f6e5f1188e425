"""What a capture made with an adapter on costs a compressed one, and how much later generations win back.

python -m benchmarks.provisional

The figures are the median distance of `glow`, compressed, from the exact `glow`, as a ratio to that after a capture
without adapters. Captures are automatic. No capture sees the prompts or the seeds that are measured.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import loragraft
from benchmarks.pictures import unseen_prompts
from loragraft import demo
from loragraft.calibration.capture.schedule import FORWARDS
from loragraft.demo.comparison import CALIBRATION_SEED, calibration_prompts, distances

PICTURES = FORWARDS // demo.SAMPLING["num_inference_steps"]
"""A capture's worth."""
HISTORIES = {"clean": [None], "gold, then plain": [demo.LORA, None], "gold, then glow": [demo.LORA, demo.LOKR]}


def draw_for_a_capture(pipeline: Any, graft: Any, adapter: Path | None, start: int) -> None:
    graft.apply({} if adapter is None else {adapter: 1.0})
    for index in range(start, start + PICTURES):
        demo.draw(pipeline, [calibration_prompts()[index]], CALIBRATION_SEED + index)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--rank", type=int, default=16)
    args = parser.parse_args()
    pipeline, prompts = demo.load(), unseen_prompts(args.prompts)
    graft = loragraft.attach(pipeline, loragraft.Settings(mode="exact", calibration="off"))
    graft.apply({demo.LOKR: 1.0})
    target, errors = demo.draw(pipeline, prompts), []
    graft.detach()
    for name, history in HISTORIES.items():
        with tempfile.TemporaryDirectory() as folder:
            capturing = loragraft.Settings(data_dir=folder)
            graft = loragraft.attach(pipeline, capturing)
            for turn, adapter in enumerate(history):
                graft.settings = capturing
                draw_for_a_capture(pipeline, graft, adapter, turn * PICTURES)
                graft.settings = replace(capturing, mode="svd", rank=args.rank, capture=False)
                graft.apply({demo.LOKR: 1.0})
                errors.append(float(distances(demo.draw(pipeline, prompts), target).median()))
                print(f"{name}, after {(turn + 1) * PICTURES} pictures: {errors[-1] / errors[0]:.2f}", flush=True)
            graft.detach()


if __name__ == "__main__":
    main()
