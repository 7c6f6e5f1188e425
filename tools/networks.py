"""The built-in model's networks: their sizes, their training-time forwards, and saving them."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from captions import clip_tokenizer, t5_tokenizer
from diffusers import (
    AutoencoderKL,
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    FluxTransformer2DModel,
)
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import CLIPTextConfig, CLIPTextModel, T5Config, T5EncoderModel

TEXT_WIDTH = 128
TEXT_HEADS = 4
T5_SHAPE = {
    "d_model": TEXT_WIDTH, "d_kv": TEXT_WIDTH // TEXT_HEADS, "d_ff": 256, "num_layers": 1,
    "num_heads": TEXT_HEADS, "feed_forward_proj": "gated-gelu", "dropout_rate": 0.0,
}  # fmt: skip


def new_vae() -> AutoencoderKL:
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(32, 64, 64, 64),
        latent_channels=16,
        norm_num_groups=8,
        sample_size=64,
        use_quant_conv=False,
        use_post_quant_conv=False,
        mid_block_add_attention=False,
    )


def new_transformer() -> FluxTransformer2DModel:
    transformer = FluxTransformer2DModel(
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=64,
        num_attention_heads=4,
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        axes_dims_rope=(8, 28, 28),
    )
    for name, parameter in transformer.named_parameters():
        if ".linear." in name or name.startswith("proj_out"):
            nn.init.zeros_(parameter)  # adaLN-Zero: every block starts as the identity.
    return transformer


def new_pipeline(names: list[str], vae: AutoencoderKL) -> FluxPipeline:
    tokenizer, tokenizer_2 = clip_tokenizer(names), t5_tokenizer(names)
    clip = CLIPTextModel(
        CLIPTextConfig(
            vocab_size=len(tokenizer),
            hidden_size=TEXT_WIDTH,
            intermediate_size=256,
            projection_dim=TEXT_WIDTH,
            num_hidden_layers=1,
            num_attention_heads=TEXT_HEADS,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )
    )
    # CLIP's vocabulary size, because `add_t5_to_clip` makes the two share one config file.
    t5 = T5EncoderModel(T5Config(vocab_size=len(tokenizer), **T5_SHAPE))
    for name, parameter in [*clip.named_parameters(), *t5.named_parameters()]:
        # Without positions, prompts may be longer than the captions, and all padding is alike.
        if "position_embedding" in name or "relative_attention_bias" in name:
            nn.init.zeros_(parameter).requires_grad_(False)
        elif "token_embedding" in name:
            nn.init.normal_(parameter, std=0.3)
    scheduler = FlowMatchEulerDiscreteScheduler(shift=2.0)
    return FluxPipeline(scheduler, vae, clip, tokenizer, t5, tokenizer_2, new_transformer())


def attend(projections: list[nn.Module], x: Tensor, **options: object) -> Tensor:
    q, k, v = (p(x).unflatten(-1, (TEXT_HEADS, -1)).transpose(1, 2) for p in projections)
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(2)


def clip_pooled(clip: CLIPTextModel, ids: Tensor) -> Tensor:
    """CLIP's pooled output, without the host-device syncs that a CUDA graph cannot hold."""
    model = getattr(clip, "text_model", clip)
    x = model.embeddings.token_embedding(ids)
    for layer in model.encoder.layers:
        a = layer.self_attn
        x = x + a.out_proj(attend([a.q_proj, a.k_proj, a.v_proj], layer.layer_norm1(x), is_causal=True))
        x = x + layer.mlp(layer.layer_norm2(x))
    end = ids.argmax(1)[:, None, None].expand(-1, 1, TEXT_WIDTH)
    return model.final_layer_norm(x.gather(1, end)[:, 0])


def t5_states(t5: T5EncoderModel, ids: Tensor, bias: Tensor) -> Tensor:
    """T5's output, with `bias` (batch, 1, 1, tokens) added to the attention logits."""
    x = t5.shared(ids)
    for block in t5.encoder.block:
        attention, feed_forward = block.layer
        a = attention.SelfAttention
        x = x + a.o(attend([a.q, a.k, a.v], attention.layer_norm(x), attn_mask=bias, scale=1.0))
        x = feed_forward(x)
    return t5.encoder.final_layer_norm(x)


def add_t5_to_clip(folder: Path) -> None:
    """SD.Next of July 2026 builds T5 from CLIP's folder, so that folder has to hold both."""
    clip, t5 = folder / "text_encoder", folder / "text_encoder_2"
    tensors = load_file(clip / "model.safetensors") | load_file(t5 / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, clip / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((clip / "config.json").read_text()) | T5_SHAPE
    (clip / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def save_pipeline(pipeline: FluxPipeline, folder: Path) -> None:
    pipeline.to("cpu").to(dtype=torch.float16).save_pretrained(folder)
    add_t5_to_clip(folder)
    for path in folder.rglob("*config.json"):
        config = json.loads(path.read_text())
        config.pop("_name_or_path", None)  # Where it was trained is of no use to anyone.
        if "dtype" in config:  # Or transformers alone would load in 16 bits by default.
            config["dtype"] = "float32"
        path.write_text(json.dumps(config, indent=2) + "\n")
