"""FLUX v1 in outline: blocks that Python can reach only through `loadDict`."""

import copy
import math
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import nn

from tests.nunchaku import build, emulation, stand_ins
from tests.nunchaku.emulation import require

LAYERS = {
    "attn.to_qkv": "qkv_proj",
    "attn.add_qkv_proj": "qkv_proj_context",
    "attn.to_out.0": "out_proj",
    "attn.to_out": "out_proj",
    "attn.to_add_out": "out_proj_context",
    "ff.net.0.proj": "mlp_fc1",
    "ff.net.2": "mlp_fc2",
    "ff_context.net.0.proj": "mlp_context_fc1",
    "ff_context.net.2": "mlp_context_fc2",
}
TENSORS = {"proj_down": "lora_down", "proj_up": "lora_up", "smooth_factor": "smooth"}
utils = SimpleNamespace(trim_memory=lambda: None, set_log_level=lambda level: None)
"""The C++ object's module has this beside it."""


def _awq_branch(layer, args, output):
    rank = len(layer.lora_down)
    if not rank:
        return output
    require(rank % 8 == 0, "cutlass needs ranks in eights")
    require(layer.lora_up.shape == (layer.out_features, rank), "an AWQ layer's factors have different ranks")
    return output + args[0] @ layer.lora_down.T @ layer.lora_up.T * output.new_tensor(layer.lora_scale)


class QuantizedFluxModel:
    """The C++ object's rules (src/FluxModel.cpp, Linear.cpp, Module.h, csrc/flux.h), over the blocks of a V2 model."""

    def __init__(self, v2):
        self.v2, self.layers, self.slots, self.debug, self.callback = v2, {}, {}, None, None
        for name, module in v2.named_modules():
            if "transformer_blocks." not in name:
                continue
            stack, index, *rest = name.split(".", 2)
            path = "".join(rest)
            prefix = f"{stack}.{index}.{LAYERS.get(path, path.removeprefix('attn.'))}"
            keys = [key for key, _ in module.named_parameters(recurse=False) if key != "smooth_factor_orig"]
            if hasattr(module, "wzeros"):
                module.lora_down = module.bias.new_empty(0, module.in_features)
                module.lora_up = module.bias.new_empty(module.out_features, 0)
                module.lora_scale = 1
                module.register_forward_hook(_awq_branch)
                keys += ["lora_down", "lora_up"]
            elif hasattr(module, "qweight"):
                self.layers[prefix] = module
                module.lora_scales = [1] * (module.rank // 16)
                keys.append("wcscales")
            self.slots |= {f"{prefix}.{TENSORS.get(key, key)}": (module, key) for key in keys}

    def tensors(self):
        """Without row scales that are all 1, which are as good as none."""
        tensors = {key: getattr(*slot) for key, slot in self.slots.items()}
        fp4 = {name: layer for name, layer in self.layers.items() if layer.precision == "nvfp4"}
        tensors |= {f"{name}.wtscale": torch.tensor([float(layer.wtscale)]) for name, layer in fp4.items()}
        unset = [key for key, each in tensors.items() if "wcscales" in key and (each is None or (each == 1).all())]
        return {key: tensor.detach() for key, tensor in tensors.items() if key not in unset}

    def scales(self):
        modules = self.v2.modules()
        return [(getattr(module, "lora_scale", None), [*getattr(module, "lora_scales", ())]) for module in modules]

    def loadDict(self, tensors, partial):
        for key in tensors.keys() & self.slots.keys():
            (module, name), tensor = self.slots[key], tensors[key]
            if getattr(module, name) is None:
                module.wcscales = nn.Parameter(torch.empty_like(module.bias), requires_grad=False)
            target = getattr(module, name)
            castable = {tensor.dtype, target.dtype} <= {torch.float16, torch.bfloat16}
            require(tensor.is_contiguous() and (castable or tensor.dtype == target.dtype), f"{key} can't be copied")
            require(tensor.ndim == 2 if "lora" in key else tensor.shape == target.shape, f"{key} has another shape")
            if name == "lora_up" and not tensor.numel():
                tensor = tensor.new_empty(module.out_features, 0)
            target.data = tensor.to(target, copy=True)
            if name.startswith("proj_"):
                module.rank = tensor.shape[1]
                module.lora_scales = (module.lora_scales + [1] * 64)[: -(-module.rank // 16)]

    def setLoraScale(self, skipped, scale):
        if skipped % 16:
            raise ValueError("skipRanks must be multiples of 16")
        for module in self.v2.modules():
            if hasattr(module, "lora_scale"):
                module.lora_scale = scale
        for layer in self.layers.values():
            require(skipped <= layer.rank, "scales are written past their end")
            layer.lora_scales = [1 if tile < skipped // 16 else scale for tile in range(len(layer.lora_scales))]

    def set_residual_callback(self, callback):
        self.callback = callback

    def forward(
        self, image, text, temb, image_rotary, text_rotary, joint_rotary, controls=None, more=None, skip_first=False
    ):
        doubles, singles, cut = self.v2.transformer_blocks, self.v2.single_transformer_blocks, text.shape[1]
        with self._running():
            for index in range(int(skip_first), len(doubles)):
                image, text = self._double(index, image, text, temb, (image_rotary, text_rotary), controls)
                if self.callback and index % 2 == 0:
                    image = image + self.callback(image)
            joint = torch.cat([text, image], 1)
            for index, block in enumerate(singles):
                joint = block(joint, temb, joint_rotary)
                if more is not None:
                    joint[:, cut:] += more[index // math.ceil(len(singles) / len(more))]
                if self.callback and index % 4 == 0:
                    joint[:, cut:] += self.callback(joint[:, cut:].clone())
        return joint

    def forward_layer(self, index, image, text, temb, image_rotary, text_rotary, controls=None, *_):
        """It never calls the callback."""
        with self._running():
            return self._double(index, image, text, temb, (image_rotary, text_rotary), controls)

    def _double(self, index, image, text, temb, rotations, controls):
        blocks = self.v2.transformer_blocks
        text, image = blocks[index](image, text, temb, rotations)
        return image if controls is None else image + controls[index // math.ceil(len(blocks) / len(controls))], text

    def forward_single_layer(self, index, joint, temb, rotary):
        with self._running():
            return self.v2.single_transformer_blocks[index](joint, temb, rotary)

    def startDebug(self):
        self.debug = {}

    def stopDebug(self):
        self.debug = None

    def getDebugResults(self):
        return dict(self.debug or {})

    @contextmanager
    def _running(self):
        """Check the ranks, scale each tile of them as the kernels do, and note inputs for `getDebugResults`."""
        for name, first in self.layers.items():
            if name.endswith("fc1"):  # the second's activations are sized by the first's rank
                require(first.rank == self.layers[name[:-1] + "2"].rank, f"{name} and its partner differ in rank")
        ups = {layer: layer.proj_up.data for layer in self.layers.values()}
        names = {layer.smooth_factor.data_ptr(): name for name, layer in self.layers.items()}
        quantize = emulation.quantize_w4a4_act_fuse_lora

        def noting(x, codes, scales, down, lora_act, smooth, *options):
            if self.debug is not None:
                self.debug[f"{names[smooth.data_ptr()]}.quantize.x"] = x[None].to("cpu", copy=True)
            quantize(x, codes, scales, down, lora_act, smooth, *options)

        try:
            for layer, up in ups.items():
                tiles = up.view(len(up) // 16, -1, 256)
                layer.proj_up.data = (tiles * torch.tensor(layer.lora_scales)[:, None]).to(up).view(up.shape)
            with mock.patch.object(emulation, "quantize_w4a4_act_fuse_lora", noting), torch.no_grad():
                yield
        finally:
            for layer, up in ups.items():
                layer.proj_up.data = up

    def isBF16(self):
        return True

    def reset(self):
        pass


def python_part(engine):
    """What `from_pretrained` keeps: vectors, factors, and the codes' shapes."""
    kept = {}
    for key, tensor in engine.tensors().items():
        if key.endswith("qweight"):
            kept[key] = tensor.to("meta")
        elif key.endswith("lora_up") and not tensor.numel():
            kept[key] = tensor[: len(tensor) // 4].cpu()  # its placeholder takes qweight's rows
        elif tensor.ndim == 1 or "lora" in key:
            kept[key] = tensor.to("cpu", copy=True)
    return kept


def save_checkpoint(model, path):
    """The file that a FLUX v1 model without adapters would have been loaded from."""
    blocks = {key: tensor for key, tensor in model.transformer_blocks[0].m.tensors().items() if tensor.numel()}
    save_file(blocks | model.state_dict(), path)
    return path


class NunchakuFluxTransformerBlocks(nn.Module):
    def __init__(self, engine):
        super().__init__()
        self.m, self.dtype, self.device = engine, torch.bfloat16, "cpu"

    pack_rotemb = staticmethod(build.pack_rotary)

    def forward(self, image, text, temb, sin_cos):
        return self.m.forward(image, text, temb, *stand_ins.packed_rotations(sin_cos, text.shape[1]))


class IPA_TransformerBlocks(nn.Module):
    """What IP-Adapter puts in place of the blocks, as the step caches do: it holds them, and calls their C++ object."""

    def __init__(self, model):
        super().__init__()
        self.transformer_blocks, self.m = model.transformer_blocks, model.transformer_blocks[0].m
        self.ip_k_projs = nn.ModuleList([nn.Linear(8, 8)])

    forward = NunchakuFluxTransformerBlocks.forward


class NunchakuFluxTransformer2dModel(stand_ins.NunchakuFluxTransformer2DModelV2):
    def run_blocks(self, image, text, temb, sin_cos):
        return self.transformer_blocks[0](image, text, temb, sin_cos)[:, text.shape[1] :]

    def reset_lora(self):
        factors = {key: tensor for key, tensor in self._quantized_part_sd.items() if "lora" in key}
        self.transformer_blocks[0].m.loadDict(factors, True)


def around(v2):
    model, engine = copy.deepcopy(v2), QuantizedFluxModel(v2)
    model.__class__ = NunchakuFluxTransformer2dModel
    model.transformer_blocks = nn.ModuleList([NunchakuFluxTransformerBlocks(engine)])
    model.single_transformer_blocks = nn.ModuleList()
    model._quantized_part_sd = python_part(engine)
    return model


def dense_weight(model, name):
    """The weight that a double block's layer stands for now at a scale of 1, by diffusers' name and order."""
    v2 = model.transformer_blocks[0].m.v2
    if name.endswith(".to_v"):
        return build.dense_weight(v2.get_submodule(name.replace("to_v", "to_qkv"))).chunk(3)[2]
    layer = v2.get_submodule(name)
    if not hasattr(layer, "wzeros"):
        return build.dense_weight(layer)
    interleaved = build.dense_weight(layer) + layer.lora_up.float() @ layer.lora_down.float()
    return interleaved.unflatten(0, (layer.in_features, -1)).transpose(0, 1).flatten(0, 1)
