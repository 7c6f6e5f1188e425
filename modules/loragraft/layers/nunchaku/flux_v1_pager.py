"""Running FLUX v1 with folds that don't fit the GPU: each block gets its factors just before it runs.

The C++ object's `forward` runs all blocks, and its own offload moves only their codes. So here Python calls the blocks
one by one. Step caches hold the object outside the model's modules, so its methods are replaced on its class.
"""

from __future__ import annotations

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from loragraft.solver.upload import Uploader

BLOCK_METHODS = {
    "forward_layer": "transformer_blocks",
    "forward_layer_ip_adapter": "transformer_blocks",
    "norm_one_forward": "transformer_blocks",
    "forward_single_layer": "single_transformer_blocks",
}
"""Those that run one block, each with the list that its first argument indexes."""
CALLBACK_EVERY = 2, 4
"""After so many double, and single, blocks the C++ side adds what PuLID's callback gives for the image's tokens."""

_pagers: weakref.WeakValueDictionary[int, FluxV1Pager] = weakref.WeakValueDictionary()
_own_methods: dict[type, dict[str, Any]] = {}


class FluxV1Pager:
    """Holds in RAM the factors that `FluxV1Loader` has folded, while the C++ object `engine` rests with its own.

    counts: of double and of single blocks. scale: the arguments of `setLoraScale`, which follows every load.
    """

    def __init__(self, engine: Any, device: torch.device, counts: tuple[int, int]) -> None:
        self.scale: tuple[int, float] = 0, 1
        self._engine, self._device, self._counts = engine, device, counts
        self._blocks: defaultdict[str, dict[str, tuple[Tensor, Tensor]]] = defaultdict(dict)
        self._loaded: set[str] = set()
        self._load_finished = True
        self._callback: Callable[[Tensor], Tensor] | None = None

    def install(self) -> None:
        kind = type(self._engine)
        _pagers[id(self._engine)] = self
        names = ("forward", "set_residual_callback", *BLOCK_METHODS)
        own = _own_methods.setdefault(kind, {name: vars(kind)[name] for name in names if name in vars(kind)})
        for name, method in own.items():
            setattr(kind, name, _rerouted(name, method))
        sys.modules[kind.__module__].utils.set_log_level("warn")  # or each block's load prints three lines

    def remove(self) -> None:
        kind = type(self._engine)
        _pagers.pop(id(self._engine), None)
        if not _pagers and kind in _own_methods:
            for name, method in _own_methods[kind].items():
                setattr(kind, name, method)
            del _own_methods[kind]

    def hold(self, key: str, folded: Tensor, own: Tensor) -> None:
        self._blocks[_block_of(key)][key] = folded.cpu(), own

    def drop(self, key: str) -> None:
        self._blocks[_block_of(key)].pop(key, None)

    def load(self, block: str | None) -> None:
        """Give this block its folded factors, and all others their own."""
        wanted = {block} if block is not None and self._blocks[block] else set()
        if self._load_finished and wanted == self._loaded:
            return
        tensors = {key: own for name in self._loaded for key, (_, own) in self._blocks[name].items()}
        tensors |= {key: folded for name in wanted for key, (folded, _) in self._blocks[name].items()}
        self._loaded, self._load_finished = self._loaded | wanted, False  # an error may leave a block with some of each
        uploader = Uploader((tensor, self._device) for tensor in tensors.values())
        uploaded = {key: uploader.upload(tensor, self._device) for key, tensor in tensors.items()}
        load_tensors(self._engine, uploaded, self._device)
        self._engine.setLoraScale(*self.scale)
        self._loaded, self._load_finished = wanted, True

    def call(self, name: str, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """In place of the engine's method `name`, which is `own`."""
        if name == "forward":
            return self._forward(*args, **kwargs)
        if name == "set_residual_callback":
            (self._callback,) = args
        else:
            self.load(f"{BLOCK_METHODS[name]}.{args[0] if args else kwargs['idx']}")
        return own(*args, **kwargs)

    def _forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        rotary_emb_img: Tensor,
        rotary_emb_context: Tensor,
        rotary_emb_single: Tensor,
        controlnet_block_samples: Tensor | None = None,
        controlnet_single_block_samples: Tensor | None = None,
        skip_first_layer: bool = False,
    ) -> Tensor:
        """The engine's `forward`, block by block. It gives the text's tokens and then the image's."""
        image, text, (doubles, singles) = hidden_states, encoder_hidden_states, self._counts
        for index in range(skip_first_layer, doubles):
            rest = temb, rotary_emb_img, rotary_emb_context, controlnet_block_samples
            image, text = self._engine.forward_layer(index, image, text, *rest)
            if self._callback is not None and index % CALLBACK_EVERY[0] == 0:
                image = image + self._callback(image)
        joint, controls = torch.cat([text, image], 1), controlnet_single_block_samples
        for index in range(singles):
            joint = self._engine.forward_single_layer(index, joint, temb, rotary_emb_single)
            image = joint[:, text.shape[1] :]
            if controls is not None:
                image += controls[index // -(-singles // len(controls))]
            if self._callback is not None and index % CALLBACK_EVERY[1] == 0:
                image += self._callback(image.contiguous())
        self.load(None)
        return joint


def load_tensors(engine: Any, tensors: Mapping[str, Tensor], device: torch.device) -> None:
    """Replace these of the C++ object's tensors."""
    if device.type == "cuda":  # the C++ side may copy on another stream than torch's
        torch.cuda.synchronize(device)
    engine.loadDict(tensors, True)


def _rerouted(name: str, own: Any) -> Callable[..., Any]:
    def method(engine: Any, *args: Any, **kwargs: Any) -> Any:
        pager, bound = _pagers.get(id(engine)), own.__get__(engine)
        return bound(*args, **kwargs) if pager is None else pager.call(name, bound, *args, **kwargs)

    return torch.compiler.disable(method)


def _block_of(key: str) -> str:
    return ".".join(key.split(".")[:2])
