"""Krea 2. SD.Next's own class for it keeps the original names."""

from loragraft.adapters.architectures.table import TOP, Architecture, Leaves

_BLOCK: Leaves = {
    "attn.wq": "attn.to_q",
    "attn.wk": "attn.to_k",
    "attn.wv": "attn.to_v",
    "attn.wo": "attn.to_out.0",
    "attn.gate": "attn.to_gate",
    "attn.qknorm.qnorm": "attn.norm_q",
    "attn.qknorm.knorm": "attn.norm_k",
    "mlp.gate": "ff.gate",
    "mlp.up": "ff.up",
    "mlp.down": "ff.down",
    "prenorm": "norm1",
    "postnorm": "norm2",
    "mod.lin": "scale_shift_table",
}

KREA2 = Architecture(
    "Krea 2",
    "Krea2Transformer|^SingleStreamDiT$",
    signs={
        r"txtfusion_|text_fusion_|blocks_\d+_attn_w[qkvo] ": "Krea 2",
        r"transformer_blocks_\d+_(attn_to_gate |ff_gate |attn_to_k 1536x6144$)": "Krea 2",
    },
    scopes={
        ("blocks.#", "transformer_blocks.#"): _BLOCK,
        ("txtfusion.layerwise_blocks.#", "text_fusion.layerwise_blocks.#"): _BLOCK,
        ("txtfusion.refiner_blocks.#", "text_fusion.refiner_blocks.#"): _BLOCK,
        ("txtfusion", "text_fusion"): {},
        ("last", "final_layer"): {"modulation.lin": "scale_shift_table"},
        TOP: {
            "first": "img_in",
            "tmlp.0": "time_embed.linear_1",
            "tmlp.2": "time_embed.linear_2",
            "tproj.1": "time_mod_proj",
            "txtmlp.0": "txt_in.norm",
            "txtmlp.1": "txt_in.linear_1",
            "txtmlp.3": "txt_in.linear_2",
        },
    },
)
