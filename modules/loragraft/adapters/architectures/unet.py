"""Stable Diffusion 1.x, 2.x and XL, with AnimateDiff's motion modules."""

from loragraft.adapters.architectures.table import TOP, Architecture, Leaves, Scopes

_RESNET = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "emb_layers.1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
}
# The original counts its blocks straight through, three to each of diffusers' levels.
_DOWN = {f"input_blocks.{n}": divmod(n - 1, 3) for n in range(1, 12)}
_UP = {f"output_blocks.{n}": divmod(n, 3) for n in range(12)}
_MOTION_MODULES = ("down_blocks.#.motion_modules.#", "mid_block.motion_modules.#", "up_blocks.#.motion_modules.#")
_MOTION_BLOCK: Leaves = {
    **{f"attention_blocks.{n}.to_{x}": f"attn{n + 1}.to_{x}" for n in (0, 1) for x in ("q", "k", "v", "out.0")},
    "norms.0": "norm1",
    "norms.1": "norm2",
    "ff_norm": "norm3",
}

_SCOPES: Scopes = {
    **{(f"{n}.0.op", f"down_blocks.{i}.downsamplers.0.conv"): {} for n, (i, _) in _DOWN.items()},
    **{(f"{n}.0", f"down_blocks.{i}.resnets.{j}"): _RESNET for n, (i, j) in _DOWN.items()},
    **{(f"{n}.1", f"down_blocks.{i}.attentions.{j}"): {} for n, (i, j) in _DOWN.items()},
    ("middle_block.0", "mid_block.resnets.0"): _RESNET,
    ("middle_block.1", "mid_block.attentions.0"): {},
    ("middle_block.2", "mid_block.resnets.1"): _RESNET,
    **{
        (f"{n}.{place}.conv", f"up_blocks.{i}.upsamplers.0.conv"): {}
        for n, (i, j) in _UP.items()
        for place in (1, 2)
        if j == 2
    },
    **{(f"{n}.0", f"up_blocks.{i}.resnets.{j}"): _RESNET for n, (i, j) in _UP.items()},
    **{(f"{n}.1", f"up_blocks.{i}.attentions.{j}"): {} for n, (i, j) in _UP.items()},
    **{
        (f"{module}.temporal_transformer.transformer_blocks.#", f"{module}.transformer_blocks.#"): _MOTION_BLOCK
        for module in _MOTION_MODULES
    },
    **{(f"{module}.temporal_transformer", module): {} for module in _MOTION_MODULES},
    ("label_emb.0", "add_embedding"): {"0": "linear_1", "2": "linear_2"},
    ("label_emb.0", "class_embedding"): {"0": "linear_1", "2": "linear_2"},  # unCLIP
    TOP: {
        "input_blocks.0.0": "conv_in",
        "out.0": "conv_norm_out",
        "out.2": "conv_out",
        "time_embed.0": "time_embedding.linear_1",
        "time_embed.2": "time_embedding.linear_2",
    },
}
_BLOCK = "((down|up|input|output)_blocks|mid_block|middle_block)_"

UNET = Architecture(
    "Stable Diffusion UNet",
    "UNet2DConditionModel|^UNet(Motion)?Model$",
    signs={
        rf"{_BLOCK}\w+_attn2_to_k \d+x768$": "SD 1.5",
        rf"{_BLOCK}\w+_attn2_to_k \d+x1024$": "SD 2",
        rf"{_BLOCK}\w+_attn2_to_k \d+x2048$": "SDXL",
        rf"{_BLOCK}\w+_transformer_blocks_1_|label_emb_0|add_embedding_linear": "SDXL",
        r"down_blocks_0_attentions|up_blocks_3_|output_blocks_(9|1[01])_": "SD 1.5",
        _BLOCK: "Stable Diffusion",
    },
    scopes=_SCOPES,
)
