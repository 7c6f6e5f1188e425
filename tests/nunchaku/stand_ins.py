"""Nunchaku's model classes in outline: their module trees, and which forwards they skip.

Each is a diffusers model with diffusers' Nunchaku layers put where the real class has them.
tests/nunchaku/real_classes.py builds the real ones, and the same tests run on both.
"""

import copy

import torch
from diffusers.models.attention import FeedForward
from torch import nn

from tests.nunchaku import build, flavours


def _blank(columns, rows, bias=True, unsigned=False):
    layers = build.diffusers_layers()
    return layers.SVDQW4A4Linear(columns, rows, bias=bias, act_unsigned=unsigned)


def _replace(parent, name, **options):
    old = getattr(parent, name)
    setattr(parent, name, _blank(old.in_features, old.out_features, old.bias is not None, **options))


class _Third:
    """Answers for `to_q`, `to_k` or `to_v` without being a module."""

    def __init__(self, attention, name, index, silent):
        self.attention, self.name, self.index, self.silent = attention, name, index, silent

    def __call__(self, x):
        layer = getattr(self.attention, self.name)
        y = type(layer).forward(layer, x.contiguous()) if self.silent else layer(x.contiguous())
        return y.chunk(3, dim=-1)[self.index].contiguous()


def _fuse(attention, name, silent=False):
    members = flavours.JOINED[name]
    first = getattr(attention, members[0])
    fused = _blank(first.in_features, 3 * first.out_features, first.bias is not None)
    setattr(attention, name, fused)
    for index, member in enumerate(members):
        delattr(attention, member)
        setattr(attention, member, _Third(attention, name, index, silent))
    for norm in (attention.norm_q, attention.norm_k) if silent else ():  # the kernel only reads their weights
        norm.__class__ = type("RMSNorm", (torch.nn.RMSNorm,), {"__call__": torch.nn.RMSNorm.forward})


def _rename(module, name):
    module.__class__ = type(name, (type(module),), {})


def _joint_attention(attention, silent):
    _fuse(attention, "to_qkv", silent)
    _fuse(attention, "add_qkv_proj", silent)
    _replace(attention.to_out, "0")
    _replace(attention, "to_add_out")


class NunchakuFeedForward(nn.Module):
    def __init__(self, other):
        super().__init__()
        self.net = other.net
        _replace(self.net[0], "proj")
        _replace(self.net, "2", unsigned=True)

    def forward(self, hidden_states):
        return build.fused_mlp(hidden_states, self.net[0].proj, self.net[2])


class _Deinterleave(nn.Module):
    def forward(self, y):
        return y.unflatten(-1, (128, -1)).transpose(-1, -2).flatten(-2)


def _awq(linear):
    return build.diffusers_layers().AWQW4A16Linear(linear.in_features, linear.out_features)


class NunchakuAdaLayerNormZero(nn.Module):
    def __init__(self, other):
        super().__init__()
        self.linear, self.norm = _awq(other.linear), other.norm

    def forward(self, x, emb):
        pieces = self.linear(nn.functional.silu(emb)).unflatten(-1, (128, -1)).unbind(-1)
        return self.norm(x) * (1 + pieces[1][:, None]) + pieces[0][:, None], *pieces[2:]


class NunchakuFluxSingleTransformerBlock(nn.Module):
    def __init__(self, other):
        super().__init__()
        self.norm, self.attn = NunchakuAdaLayerNormZero(other.norm), other.attn
        _fuse(self.attn, "to_qkv", silent=True)
        self.attn.to_out, self.act_mlp = _blank(128, 128), other.act_mlp
        self.mlp_fc1, self.mlp_fc2 = _blank(128, 512), _blank(512, 128, unsigned=True)

    def forward(self, hidden_states, encoder_hidden_states, temb, image_rotary_emb, **_):
        x = torch.cat([encoder_hidden_states, hidden_states], dim=1)
        normed, gate = self.norm(x, emb=temb)
        mlp = build.fused_mlp(normed, self.mlp_fc1, self.mlp_fc2)
        attended = self.attn(hidden_states=normed, image_rotary_emb=image_rotary_emb)
        x = x + gate[:, None] * (self.attn.to_out(attended.contiguous()) + mlp)
        return x.split([encoder_hidden_states.shape[1], hidden_states.shape[1]], dim=1)


def flux_v2(source):
    model = copy.deepcopy(source).bfloat16()
    for block in model.transformer_blocks:
        _joint_attention(block.attn, silent=True)
        block.norm1 = NunchakuAdaLayerNormZero(block.norm1)
        block.norm1_context = NunchakuAdaLayerNormZero(block.norm1_context)
        block.ff = NunchakuFeedForward(block.ff)
        block.ff_context = NunchakuFeedForward(block.ff_context)
    singles = map(NunchakuFluxSingleTransformerBlock, model.single_transformer_blocks)
    model.single_transformer_blocks = nn.ModuleList(singles)
    return flavours.fill(model, source, adds_one=False)


class OffloadManager:
    """Runs every block but the first in one of two copies of it, filled by position."""

    def __init__(self, blocks):
        self.blocks, self.num_blocks_on_gpu = blocks, 1
        self.buffer_blocks = [copy.deepcopy(blocks[0]), copy.deepcopy(blocks[0])]

    def load_block(self, block_idx, non_blocking=True):
        if self.num_blocks_on_gpu <= block_idx < len(self.blocks):
            source, target = self.blocks[block_idx], self.buffer_blocks[block_idx % 2]
            for ours, theirs in zip(source.parameters(), target.parameters(), strict=True):
                theirs.data.copy_(ours)

    def get_block(self, block_idx):
        resident = block_idx < self.num_blocks_on_gpu
        return self.blocks[block_idx] if resident else self.buffer_blocks[block_idx % 2]


class _ManagedBlocks(nn.ModuleList):
    def __iter__(self):
        for index in range(len(self)):
            yield self[index] if self.manager is None else self.manager.get_block(index)
            if self.manager is not None:
                self.manager.load_block(index + 1)


def qwen(source):
    class NunchakuQwenImageTransformer2DModel(type(source)):
        def set_offload(self, offload):
            self.offload_manager = OffloadManager(self.transformer_blocks) if offload else None
            self.transformer_blocks.manager = self.offload_manager

    model = copy.deepcopy(source).bfloat16()
    model.__class__ = NunchakuQwenImageTransformer2DModel
    for block in model.transformer_blocks:
        _joint_attention(block.attn, silent=False)
        _rename(block.attn, "NunchakuQwenAttention")
        _rename(block, "NunchakuQwenImageTransformerBlock")
        block.img_mod = nn.Sequential(nn.SiLU(), _awq(block.img_mod[1]), _Deinterleave())
        block.txt_mod = nn.Sequential(nn.SiLU(), _awq(block.txt_mod[1]), _Deinterleave())
        block.img_mlp = NunchakuFeedForward(block.img_mlp)
        block.txt_mlp = NunchakuFeedForward(block.txt_mlp)
    model.transformer_blocks = _ManagedBlocks(model.transformer_blocks)
    model.set_offload(False)
    return flavours.fill(model, source, adds_one=False)


def z_image(source):
    """With its refiners left in float, as the `skip_refiners` checkpoints have them."""
    model = copy.deepcopy(source).bfloat16()
    for block in [*model.layers, *model.noise_refiner, *model.context_refiner]:
        swiglu = FeedForward(384, inner_dim=1024, activation_fn="swiglu", bias=False)
        block.feed_forward = swiglu.bfloat16()
    for block in model.layers:
        _fuse(block.attention, "to_qkv")
        _rename(block.attention, "NunchakuZImageAttention")
        _replace(block.attention.to_out, "0")
        _replace(block.feed_forward.net[0], "proj")
        _replace(block.feed_forward.net, "2")
    return flavours.fill(model, source)


class NunchakuZImageFusedModule(nn.Module):
    """From nunchaku 1.2 on: `to_qkv`'s and the norms' parameters under a prefix, and no layer."""

    def __init__(self, layer, norm_q, norm_k):
        super().__init__()
        self.norm_q_weight, self.norm_k_weight = norm_q.weight, norm_k.weight
        for name, parameter in layer.named_parameters():
            setattr(self, f"qkv_{name}", parameter)
        self.qkv_precision, self.qkv_out_features = layer.precision, layer.out_features

    def forward(self, x):
        layer = _blank(384, self.qkv_out_features, bias=False)
        for name, parameter in self.named_parameters():
            if name.startswith("qkv_"):
                setattr(layer, name.removeprefix("qkv_"), parameter)
        layer.rank = self.qkv_proj_down.shape[1]
        q, k, v = layer(x).unflatten(-1, (3, -1, 128)).unbind(-3)
        q, k = torch.rms_norm(q, (128,), self.norm_q_weight, 1e-5), torch.rms_norm(k, (128,), self.norm_k_weight, 1e-5)
        return torch.stack([q, k, v], dim=-3).flatten(-3)


def z_image_fused(source):
    model = z_image(source)
    for attention in [block.attention for block in model.layers]:
        attention.fused_module = NunchakuZImageFusedModule(attention.to_qkv, attention.norm_q, attention.norm_k)
        del attention.to_qkv, attention.norm_q, attention.norm_k
        attention.norm_q = attention.norm_k = None
        for member in flavours.JOINED["to_qkv"]:
            getattr(attention, member).name = "fused_module"
    return model


def sdxl(source):
    model = copy.deepcopy(source).bfloat16()
    for block in [module for module in model.modules() if hasattr(module, "attn2")]:
        _fuse(block.attn1, "to_qkv")
        _rename(block.attn1, "NunchakuSDXLAttention")
        _replace(block.attn2, "to_q")
        _replace(block.attn1.to_out, "0")
        _replace(block.attn2.to_out, "0")
        _replace(block.ff.net[0], "proj")
        _replace(block.ff.net, "2")
    return flavours.fill(model, source)
