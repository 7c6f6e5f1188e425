"""ACE-Step 1.5. Its trainer saves the decoder alone, which in ComfyUI is a part of the model."""

from loragraft.adapters.architectures.table import HEAD_NORMS, TOP, Architecture, Leaves

_ATTENTION: Leaves = {**HEAD_NORMS, "q_proj": "to_q", "k_proj": "to_k", "v_proj": "to_v", "o_proj": "to_out.0"}
_ENDS: Leaves = {"proj_in.1": "proj_in_conv", "proj_out.1": "proj_out_conv"}

ACE_STEP = Architecture(
    "ACE-Step 1.5",
    "^AceStep(Transformer|ConditionGeneration)",
    signs={r"(decoder_)?layers_\d+_cross_attn_(o_proj|to_out_0) ": "ACE-Step 1.5"},
    scopes={
        **{
            (f"{level}layers.#.{name}", f"layers.#.{name}"): _ATTENTION
            for level in ("", "decoder.")
            for name in ("self_attn", "cross_attn")
        },
        ("decoder", ""): _ENDS,
        TOP: _ENDS,
    },
)
