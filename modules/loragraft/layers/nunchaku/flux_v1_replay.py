"""Capture on FLUX v1, whose C++ blocks show Python none of their layers' inputs.

The C++ object has a debug mode that copies every intermediate tensor to the host. For a whole step that would be tens
of gigabytes. So when capture samples a step, a few of that step's tokens go through the blocks once more, one block at
a time, in that mode. Those tokens attend only to each other, so the inputs are close to the real ones, but not equal.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from loragraft.layers.nunchaku.flux_v1_fold import block_counts
from loragraft.routes.base import Mount
from loragraft.routes.intercept import Interceptor, InterceptorMount, Stage
from loragraft.routes.layer import ReplayedInputs

if TYPE_CHECKING:
    from loragraft.layers.nunchaku.flux_v1 import FluxV1Layer

TOKENS = 256
"""Replayed of one step, text and image in the step's own proportion. The kernels pad to a multiple of this."""
EMBEDDERS = ("x_embedder", "context_embedder", "time_text_embed", "pos_embed")
"""Their outputs are the blocks' inputs. They run in every forward, whatever has wrapped the blocks."""
Rows = tuple[Sequence[str], Tensor]


class FluxV1Replay:
    """The `input_replay` of a FLUX v1 model's layers. It holds the model weakly."""

    def __init__(self, layers: Sequence[FluxV1Layer], modulations: Sequence[FluxV1Layer]) -> None:
        self._layers = {layer.cpp_name: layer for layer in layers}
        self._modulations = [layer.name for layer in modulations]
        self._blocks: weakref.ref[Any] = layers[0].location.lineage[0]
        self._root: weakref.ref[Any] = layers[0].location.lineage[-1]
        self._replays = 0

    def watch(self, on_forward: Callable[[ReplayedInputs], None]) -> list[Mount]:
        outputs: dict[str, Tensor] = {}

        def note(name: str, output: Tensor) -> None:
            outputs[name] = output
            if len(outputs) == len(EMBEDDERS):
                image, text, temb, sin_cos = map(outputs.pop, EMBEDDERS)
                on_forward(partial(self._inputs, image, text, temb, sin_cos))

        root = self._root()
        return [InterceptorMount(getattr(root, name), _NoteOutput(partial(note, name))) for name in EMBEDDERS]

    def _inputs(self, image: Tensor, text: Tensor, temb: Tensor, sin_cos: Tensor, replay: bool) -> Iterator[Rows]:
        yield self._modulations, functional.silu(temb)
        if replay:
            yield from self._replay(image, text, temb, sin_cos)

    def _replay(self, image: Tensor, text: Tensor, temb: Tensor, sin_cos: Tensor) -> Iterator[Rows]:
        blocks: Any = self._blocks()
        item = self._replays % len(image)
        text_rows, image_rows = sampled_tokens(text.shape[1], image.shape[1], self._replays)
        self._replays += 1
        rotations = sin_cos[0].to(blocks.device)
        text_sin_cos, image_sin_cos = rotations[:, text_rows], rotations[:, text.shape[1] + image_rows]
        image_rotary, text_rotary, joint_rotary = (
            blocks.pack_rotemb(functional.pad(each, (0,) * 7 + (-each.shape[1] % 256,)))
            for each in (image_sin_cos, text_sin_cos, torch.cat([text_sin_cos, image_sin_cos], 1))
        )
        image, text, temb = (
            each[None].to(blocks.device, blocks.dtype)
            for each in (image[item, image_rows], text[item, text_rows], temb[item])
        )
        doubles, singles = block_counts(self._root())
        for index in range(doubles):
            run = partial(blocks.m.forward_layer, index, image, text, temb, image_rotary, text_rotary)
            (image, text), seen = _debugged(blocks.m, run)
            yield from self._rows_of(seen)
        joint = torch.cat([text, image], 1)
        for index in range(singles):
            joint, seen = _debugged(blocks.m, partial(blocks.m.forward_single_layer, index, joint, temb, joint_rotary))
            yield from self._rows_of(seen)

    def _rows_of(self, seen: dict[str, Tensor]) -> Iterator[Rows]:
        for name, rows in seen.items():
            layer = self._layers[name]
            if layer.partner is not None and layer.has_file:
                yield [layer.partner.name], _hidden(layer, rows)
            if not name.startswith("single") or name.endswith("out_proj"):
                yield [layer.name], rows
            elif name.endswith("mlp_fc1"):  # a single block's QKV reads the same rows
                yield [layer.name, self._layers[name.replace("mlp_fc1", "qkv_proj")].name], rows


def sampled_tokens(text: int, image: int, turn: int) -> tuple[Tensor, Tensor]:
    """Which of the text's and the image's tokens a replay takes. They are spread evenly, and differ on each turn.

    They come in sixteens, as the float16 attention drops some keys of a tile that is not full.
    """
    text_count = 16 * min(max(1, round(TOKENS / 16 * text / (text + image))), TOKENS // 32)
    return _spread(text, text_count, turn), _spread(image, TOKENS - text_count, turn)


def _spread(total: int, count: int, turn: int) -> Tensor:
    count = min(count, total)
    return (torch.arange(count, device="cpu") * total // count + 7 * turn) % total


class _NoteOutput(Interceptor):
    """Hands an embedder's output to the replay."""

    stage = Stage.OBSERVE

    def __init__(self, note: Callable[[Tensor], None]) -> None:
        self._note = torch.compiler.disable(note)

    def __call__(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        self._note(output)
        return output


def _debugged(engine: Any, run: Callable[[], Any]) -> tuple[Any, dict[str, Tensor]]:
    """What `run` returns, and by layer the rows that were quantized meanwhile, on the host."""
    engine.startDebug()
    try:
        result = run()
        tensors = engine.getDebugResults()
    finally:
        engine.stopDebug()
    inputs = {key: x for key, x in tensors.items() if key.endswith(".quantize.x")}
    return result, {key.removesuffix(".quantize.x"): x.flatten(0, -2) for key, x in inputs.items()}


def _hidden(fc1: FluxV1Layer, rows: Tensor) -> Tensor:
    """The input of an MLP's second layer, which no kernel writes out. It comes from the file, without adapters."""
    base, device = fc1.base_tensors(), fc1.device
    rows = rows.to(device, torch.float32)
    up, down = base.factors(device)
    hidden = torch.cat([rows @ strip.T for strip in base.quantized_strips(device)], 1).addmm_(rows @ down.T, up.T)
    bias = fc1.bias()
    return functional.gelu(hidden if bias is None else hidden.add_(bias), approximate="tanh")
