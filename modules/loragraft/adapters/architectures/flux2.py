"""FLUX.2 dev and klein."""

from loragraft.adapters.architectures.flux1 import EMBEDDER, ENDS, JOINT_ATTENTION, QK_NORMS
from loragraft.adapters.architectures.table import TOP, Architecture

_ATTENTION = r"(double_blocks_\d+_img_attn_qkv|transformer_blocks_\d+_attn_add_q_proj)"

FLUX2 = Architecture(
    "FLUX.2",
    "Flux2Transformer|^Flux$",
    signs={
        r"(double|single)_stream_modulation_|time_guidance_embed_": "FLUX.2",
        r"single_transformer_blocks_\d+_attn_to_(qkv_mlp_proj|out) ": "FLUX.2",
        r"transformer_blocks_\d+_ff(_context)?_linear_(in|out) ": "FLUX.2",
        r"single_blocks_\d+_linear1 27648x|double_blocks_\d+_img_mlp_0 18432x": "FLUX.2",
        rf"({_ATTENTION}|single_blocks_\d+_linear1) \d+x(4096|6144)$": "FLUX.2",
    },
    scopes={
        ("double_blocks.#", "transformer_blocks.#"): {
            **JOINT_ATTENTION,
            "img_mlp.0": "ff.linear_in",
            "img_mlp.2": "ff.linear_out",
            "txt_mlp.0": "ff_context.linear_in",
            "txt_mlp.2": "ff_context.linear_out",
        },
        ("single_blocks.#", "single_transformer_blocks.#"): {
            **QK_NORMS,
            "linear1": "attn.to_qkv_mlp_proj",
            "linear2": "attn.to_out",
        },
        ("time_in", "time_guidance_embed.timestep_embedder"): EMBEDDER,
        ("guidance_in", "time_guidance_embed.guidance_embedder"): EMBEDDER,
        TOP: {
            **ENDS,
            "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
            "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
            "single_stream_modulation.lin": "single_stream_modulation.linear",
        },
    },
)
