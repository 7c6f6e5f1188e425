"""Nunchaku's model classes in outline: their module trees, and which forwards they skip.

Each is a diffusers model with diffusers' Nunchaku layers put where the real class has them.
tests/nunchaku/real_classes.py builds the real ones, and the same tests run on both.
"""

import copy
from functools import cache
from types import SimpleNamespace

import torch
from diffusers import FluxTransformer2DModel
from diffusers.models.attention import FeedForward
from diffusers.models.transformers.transformer_flux import FluxPosEmbed
from torch import nn

from tests.nunchaku import build, flavours
from tests.nunchaku.build import fused_gelu_mlp, fused_qkv_norm_rottary


@cache
def _layer_class():
    return type("SVDQW4A4Linear", (build.KernelSteps, build.diffusers_layers().SVDQW4A4Linear), {})


def _blank(columns, rows, bias=True, unsigned=False):
    return _layer_class()(columns, rows, bias=bias, act_unsigned=unsigned)


def _replace(parent, name, **options):
    old = getattr(parent, name)
    setattr(parent, name, _blank(old.in_features, old.out_features, old.bias is not None, **options))


class _Third:
    """Answers for `to_q`, `to_k` or `to_v` without being a module."""

    def __init__(self, attention, name, index):
        self.attention, self.name, self.index = attention, name, index

    def __call__(self, x):
        return getattr(self.attention, self.name)(x.contiguous()).chunk(3, dim=-1)[self.index].contiguous()


def _fuse(attention, name):
    members = flavours.JOINED[name]
    first = getattr(attention, members[0])
    fused = _blank(first.in_features, 3 * first.out_features, first.bias is not None)
    setattr(attention, name, fused)
    for index, member in enumerate(members):
        delattr(attention, member)
        setattr(attention, member, _Third(attention, name, index))


def _rename(module, name):
    module.__class__ = type(name, (type(module),), {})


def _joint_attention(attention):
    _fuse(attention, "to_qkv")
    _fuse(attention, "add_qkv_proj")
    _replace(attention.to_out, "0")
    _replace(attention, "to_add_out")


class NunchakuFeedForward(nn.Module):
    def __init__(self, other):
        super().__init__()
        self.net = other.net
        _replace(self.net[0], "proj")
        _replace(self.net, "2", unsigned=True)

    def forward(self, hidden_states):
        return fused_gelu_mlp(hidden_states, self.net[0].proj, self.net[2])


class _Deinterleave(nn.Module):
    def forward(self, y):
        return y.unflatten(-1, (128, -1)).transpose(-1, -2).flatten(-2)


def _awq(linear):
    return build.diffusers_layers().AWQW4A16Linear(linear.in_features, linear.out_features)


class NunchakuAdaLayerNormZero(nn.Module):
    def __init__(self, other):
        super().__init__()
        self.linear, self.norm = _awq(other.linear), other.norm
        self.scale_shift = 0  # the 1 of `1 + scale` is in the bias

    def forward(self, x, emb):
        pieces = self.linear(nn.functional.silu(emb)).unflatten(-1, (128, -1)).unbind(-1)
        rest = [piece - 1 if index == 4 else piece for index, piece in enumerate(pieces)][2:]  # diffusers' block adds 1
        return self.norm(x) * pieces[1][:, None] + pieces[0][:, None], *rest


class FluxProcessor:
    def __call__(self, attn, image, text, mask, rotary):
        first, *second = [rotary] if text is None else rotary
        qkv = fused_qkv_norm_rottary(image, attn.to_qkv, attn.norm_q, attn.norm_k, first)
        if text is not None:
            added = fused_qkv_norm_rottary(text, attn.add_qkv_proj, attn.norm_added_q, attn.norm_added_k, *second)
            qkv = torch.cat([added, qkv], 1)
        heads = qkv.unflatten(-1, (3, -1, 128)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2).contiguous()
        if text is None:
            return attn.to_out(attended)
        return attn.to_out[0](attended[:, text.shape[1] :]), attn.to_add_out(attended[:, : text.shape[1]])


class NunchakuFluxSingleTransformerBlock(nn.Module):
    def __init__(self, other):
        super().__init__()
        self.norm, self.attn = NunchakuAdaLayerNormZero(other.norm), other.attn
        _fuse(self.attn, "to_qkv")
        self.attn.processor = FluxProcessor()
        self.attn.to_out, self.act_mlp = _blank(128, 128), other.act_mlp
        self.mlp_fc1, self.mlp_fc2 = _blank(128, 512), _blank(512, 128, unsigned=True)

    def forward(self, x, temb, rotary):
        normed, gate = self.norm(x, emb=temb)
        mlp = fused_gelu_mlp(normed, self.mlp_fc1, self.mlp_fc2)
        return x + gate[:, None] * (self.attn(hidden_states=normed, image_rotary_emb=rotary) + mlp)


class SinCos(FluxPosEmbed):
    def forward(self, ids):
        cos, sin = super().forward(ids)
        return torch.stack([sin[:, ::2], cos[:, ::2]], -1)[None, None, :, :, None]


def packed_rotations(sin_cos, text_tokens):
    """Of the image's tokens, of the text's, and of both."""
    both = sin_cos[0]
    return [build.pack_rotary(part) for part in (both[:, text_tokens:], both[:, :text_tokens], both)]


def run_flux_blocks(model, image, text, temb, image_rotary, text_rotary, joint_rotary):
    for block in model.transformer_blocks:
        text, image = block(image, text, temb, (image_rotary, text_rotary))
    joint = torch.cat([text, image], dim=1)
    for block in model.single_transformer_blocks:
        joint = block(joint, temb, joint_rotary)
    return joint


class NunchakuFluxTransformer2DModelV2(FluxTransformer2DModel):
    def forward(
        self, hidden_states, encoder_hidden_states, pooled_projections, timestep, img_ids, txt_ids, guidance=None, **_
    ):
        image, text = self.x_embedder(hidden_states), self.context_embedder(encoder_hidden_states)
        times = [each.to(image.dtype) * 1000 for each in (timestep, guidance) if each is not None]
        temb = self.time_text_embed(*times, pooled_projections)
        image = self.run_blocks(image, text, temb, self.pos_embed(torch.cat([txt_ids, img_ids])))
        return (self.proj_out(self.norm_out(image, temb)),)

    def run_blocks(self, image, text, temb, sin_cos):
        return run_flux_blocks(self, image, text, temb, *packed_rotations(sin_cos, text.shape[1]))[:, text.shape[1] :]


def flux_v2(source):
    model = copy.deepcopy(source).bfloat16()
    model.__class__, model.pos_embed.__class__ = NunchakuFluxTransformer2DModelV2, SinCos
    for block in model.transformer_blocks:
        _joint_attention(block.attn)
        block.attn.processor = FluxProcessor()
        block.norm1 = NunchakuAdaLayerNormZero(block.norm1)
        block.norm1_context = NunchakuAdaLayerNormZero(block.norm1_context)
        block.ff = NunchakuFeedForward(block.ff)
        block.ff_context = NunchakuFeedForward(block.ff_context)
    singles = map(NunchakuFluxSingleTransformerBlock, model.single_transformer_blocks)
    model.single_transformer_blocks = nn.ModuleList(singles)
    return flavours.fill(model, source)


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
        _joint_attention(block.attn)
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

    def forward(self, x, freqs_cis=None):
        layer = _blank(384, self.qkv_out_features, bias=False)
        for name, parameter in self.named_parameters():
            if name.startswith("qkv_"):
                setattr(layer, name.removeprefix("qkv_"), parameter)
        norms = [SimpleNamespace(weight=weight) for weight in (self.norm_q_weight, self.norm_k_weight)]
        return build.fused_qkv_norm_rottary(x, layer, *norms, freqs_cis)


class _UnrotatedThird(_Third):
    """The kernel normalises only if it rotates. diffusers' processor rotates here, so the kernel's angles are 0."""

    def __call__(self, x):
        angles = torch.tensor([0.0, 1.0]).expand(1, x.shape[1], 64, 1, 2)
        return self.attention.fused_module(x.contiguous(), build.pack_rotary(angles)).chunk(3, dim=-1)[self.index]


def z_image_fused(source):
    model = z_image(source)
    for attention in [block.attention for block in model.layers]:
        attention.fused_module = NunchakuZImageFusedModule(attention.to_qkv, attention.norm_q, attention.norm_k)
        del attention.to_qkv, attention.norm_q, attention.norm_k
        attention.norm_q = attention.norm_k = None
        for member in flavours.JOINED["to_qkv"]:
            getattr(attention, member).__class__ = _UnrotatedThird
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
