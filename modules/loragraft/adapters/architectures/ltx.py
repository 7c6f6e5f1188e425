"""LTX-Video and LTX-2. diffusers keeps LTX-2's text connectors in a component of their own."""

from loragraft.adapters.architectures.table import HEAD_NORMS, TOP, Architecture, Scopes

_ATTENTIONS = ("attn1", "attn2", "audio_attn1", "audio_attn2", "audio_to_video_attn", "video_to_audio_attn")

_SCOPES: Scopes = {
    **{(f"transformer_blocks.#.{name}",) * 2: HEAD_NORMS for name in _ATTENTIONS},
    ("transformer_blocks.#", "transformer_blocks.#"): {
        "scale_shift_table_a2v_ca_video": "video_a2v_cross_attn_scale_shift_table",
        "scale_shift_table_a2v_ca_audio": "audio_a2v_cross_attn_scale_shift_table",
    },
    ("adaln_single", "time_embed"): {},
    ("audio_adaln_single", "audio_time_embed"): {},
    ("prompt_adaln_single", "prompt_adaln"): {},
    ("audio_prompt_adaln_single", "audio_prompt_adaln"): {},
    ("av_ca_video_scale_shift_adaln_single", "av_cross_attn_video_scale_shift"): {},
    ("av_ca_audio_scale_shift_adaln_single", "av_cross_attn_audio_scale_shift"): {},
    ("av_ca_a2v_gate_adaln_single", "av_cross_attn_video_a2v_gate"): {},
    ("av_ca_v2a_gate_adaln_single", "av_cross_attn_audio_v2a_gate"): {},
    TOP: {"patchify_proj": "proj_in", "audio_patchify_proj": "audio_proj_in"},
}
_CONNECTORS = {f"{stream}_embeddings_connector": f"{stream}_connector" for stream in ("video", "audio")}

LTX2 = Architecture(
    "LTX-2",
    "^LTX2VideoTransformer|^LTXAVModel$",
    signs={r"transformer_blocks_\d+_(audio_(attn[12]|ff)|video_to_audio_attn)_|audio_patchify_proj ": "LTX-2"},
    scopes=_SCOPES,
)
LTX = Architecture(
    "LTX-Video",
    "^LTXVideoTransformer|^LTXVModel$",
    signs={r"patchify_proj |transformer_blocks_\d+_attn2_to_k (2048x2048|4096x4096)$": "LTX-Video"},
    scopes=_SCOPES,
)
LTX2_CONNECTORS = Architecture(
    "LTX-2",
    "^LTX2TextConnectors$",
    scopes={
        **{
            (f"{old}.transformer_1d_blocks.#", f"{new}.transformer_blocks.#"): {
                "attn1.q_norm": "attn1.norm_q",
                "attn1.k_norm": "attn1.norm_k",
            }
            for old, new in _CONNECTORS.items()
        },
        **{pair: {} for pair in _CONNECTORS.items()},
        ("text_embedding_projection", ""): {
            "aggregate_embed": "text_proj_in",
            "video_aggregate_embed": "video_text_proj_in",
            "audio_aggregate_embed": "audio_text_proj_in",
        },
    },
)
