"""Putting the dots back into a path that kohya's keys spell with underscores, where no model is there to tell."""

from __future__ import annotations

_NAMES = """
    adaLN_modulation adaln_modulation adaln_proj adaln_single add_embedding add_k_proj add_q_proj add_v_proj
    all_final_layer all_x_embedder aspect_ratio_embedder attention attentions attn attn1 attn2 audio_attn1
    audio_attn2 audio_caption_projection audio_ff audio_proj_in audio_proj_out audio_time_embed audio_to_video_attn
    av_cross_attn_audio_scale_shift av_cross_attn_audio_v2a_gate av_cross_attn_video_a2v_gate
    av_cross_attn_video_scale_shift block blocks c_proj cap_embedder caption_embedder caption_proj
    caption_projection channelwise clf clip_img_mapper clip_txt_mapper clip_txt_pooled_mapper cond_type_embed
    condition_embedder context_embedder context_embedder_2 context_refiner conv conv1 conv2 conv_in conv_out
    conv_shortcut cross_attention cross_attn DenseReluDense depthwise distilled_guidance_layer double_blocks
    double_stream_blocks double_stream_modulation_img double_stream_modulation_txt down down_blocks down_downscalers
    down_proj downsamplers emb embed_image_indicator embedding encoder experts extra_embedder fc1 fc2 feed_forward
    ff ff_context ff_i ff_t ffn final_layer final_linear final_norm gate gate_proj guidance_embedder head
    image_embedder img_attn_proj img_attn_qkv img_emb img_in img_mlp img_mod in_layer in_proj input_proj
    joint_transformer_blocks k k_proj kv_mapper language_model layer layers layerwise_blocks linear linear_1
    linear_2 linear_3 linear_fc2 linear_in linear_out llm_cond_proj mapper mapper_crp mapper_sca mid_block mlp
    mlp_in mlp_out model modulation motion_modules net noise_refiner norm norm1 norm1_context norm2 norm3 norm_out o
    o_proj out_layer out_proj out_projection p_embedder patch_embed patch_embedding pooled_embedder
    pooled_text_embeddings pooler pos_embed proj proj_in proj_in_conv proj_mlp proj_out proj_out_conv projector q
    q_proj refiner_blocks resnets resolution_embedder self_attention self_attn SelfAttention shared_experts
    single_stream_blocks single_stream_modulation single_transformer_blocks skip_linear t_embedder t_embedding
    text_embedder text_embedding text_embeddings text_fusion text_model text_modulation text_proj text_projection
    text_transformer_blocks time_caption_embed time_emb_proj time_embed time_embed_r time_embedder time_embedding
    time_embeddings time_extra_emb time_guidance_embed time_mod_proj time_proj time_projection time_step_proj
    time_text_embed timestep_embedder timestep_embedder_r to_add_out to_gate to_k to_k_t to_key to_kv to_out
    to_out_t to_q to_q_t to_qkv_mlp_proj to_query to_v to_v_t to_value token_refiner transformer_blocks
    txt_attn_proj txt_attn_qkv txt_in txt_mlp txt_mod up up_blocks up_proj up_upscalers upsamplers v v_proj
    vace_blocks video_to_audio_attn visual_embeddings visual_modulation visual_transformer_blocks w1 w2 w3 wi wi_0
    wi_1 wo x_embedder
"""
"""What the modules above and at a linear or a convolution are called, in diffusers 0.43's denoisers and in encoders."""
_LONGEST_FIRST = sorted(_NAMES.split(), key=len, reverse=True)


def dotted(flat: str) -> str | None:
    """`transformer_blocks_0_attn_to_q` as `transformer_blocks.0.attn.to_q`; None if it has an unknown name."""
    rest = flat.replace(".", "_") + "_"
    first = rest.partition("_")[0]
    for name in [first] if first.isdecimal() else _LONGEST_FIRST:
        if rest == f"{name}_":
            return name
        if rest.startswith(f"{name}_") and (tail := dotted(flat[len(name) + 1 :])):
            return f"{name}.{tail}"
    return None
