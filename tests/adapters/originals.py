"""Small checkpoints in each architecture's original names, as {key: shape}, for diffusers' converters.

The converters check these lists: they fail on a key that is missing, and the tests compare what
comes out with diffusers' model classes. Where a converter fixes a height, the layer is thin instead.
"""

D = 8


def linears(prefix, names, rows=D, cols=D, bias=True):
    weights = {f"{prefix}{name}.weight": (rows, cols) for name in names.split()}
    return weights | ({f"{prefix}{name}.bias": (rows,) for name in names.split()} if bias else {})


def vectors(prefix, names, leaf="weight"):
    return {f"{prefix}{name}.{leaf}": (D,) for name in names.split()}


def _bfl(bias, linear1, modulated):
    keys = linears("", "img_in txt_in final_layer.linear", bias=bias)
    for index in range(2):
        for stream in ("img", "txt"):
            block = f"double_blocks.{index}.{stream}_"
            keys |= linears(block, "attn.qkv", 3 * D, bias=bias) | linears(block, "attn.proj mlp.0 mlp.2", bias=bias)
            keys |= vectors(block, "attn.norm.query_norm attn.norm.key_norm", "scale")
            keys |= linears(block, "mod.lin", 6 * D) if modulated else {}
        block = f"single_blocks.{index}."
        keys |= linears(block, "linear1", linear1, bias=bias) | linears(block, "linear2", bias=bias)
        keys |= vectors(block, "norm.query_norm norm.key_norm", "scale")
        keys |= linears(block, "modulation.lin", 3 * D) if modulated else {}
    return keys


def _embedders(names, bias):
    return linears("", " ".join(f"{name}.in_layer {name}.out_layer" for name in names.split()), bias=bias)


def flux1():
    keys = _bfl(True, 21504, True) | _embedders("time_in vector_in guidance_in", True)
    return keys | linears("", "final_layer.adaLN_modulation.1", 2 * D)


def chroma():
    guide = "distilled_guidance_layer."
    keys = linears(guide, "in_proj out_proj") | _embedders(f"{guide}layers.0", True)
    return _bfl(True, 21504, False) | keys | vectors(guide, "norms.0", "scale")


def flux2():
    shared = "double_stream_modulation_img.lin double_stream_modulation_txt.lin single_stream_modulation.lin"
    keys = _bfl(False, 9 * D, False) | _embedders("time_in guidance_in", False) | linears("", shared, bias=False)
    return keys | linears("", "final_layer.adaLN_modulation.1", 2 * D, bias=False)


def flux3():
    keys = _embedders("time_in", False) | linears("", "final_layer.image.adaLN_modulation.1", 2 * D, bias=False)
    keys |= linears("", "emb_in.image emb_in.image_cond txt_in final_layer.image.linear", bias=False)
    for stage in ("early", "single"):
        keys |= linears(f"{stage}_stream_modulations.", "image.lin image_cond.lin txt.lin", bias=False)
    for stack in ("content_mode_blocks.image", "content_mode_blocks.image_cond", "txt_mode_blocks", "single_blocks"):
        keys |= linears(f"{stack}.1.", "q_proj k_proj v_proj attn_out mlp_in mlp_out", bias=False)
        keys |= vectors(f"{stack}.1.", "norm.query_norm norm.key_norm", "scale")
    return keys


def sd3():
    ends = "t_embedder.mlp.0 t_embedder.mlp.2 y_embedder.mlp.0 y_embedder.mlp.2 context_embedder final_layer.linear"
    keys = linears("", f"{ends} x_embedder.proj") | linears("", "final_layer.adaLN_modulation.1", 2 * D)
    keys |= {"x_embedder.proj.weight": (D, 4, 2, 2)}
    for block in ("0.x_block", "0.context_block", "1.x_block", "1.context_block"):
        prefix, last = f"joint_blocks.{block}.", block == "1.context_block"
        keys |= linears(prefix, "attn.qkv", 3 * D) | vectors(prefix, "attn.ln_q attn.ln_k")
        keys |= linears(prefix, "adaLN_modulation.1", (2 if last else 6) * D)
        keys |= {} if last else linears(prefix, "attn.proj mlp.fc1 mlp.fc2")
    dual = "joint_blocks.0.x_block.attn2."
    return keys | linears(dual, "qkv", 3 * D) | linears(dual, "proj") | vectors(dual, "ln_q ln_k")


def qwen21():
    block = "transformer_blocks.0."
    return linears(block, "img_mlp.gate_up", 2 * D, bias=False) | linears(block, "img_mlp.out attn.to_q", bias=False)


def _next_dit(qkv, modulation):
    keys = linears("", "x_embedder final_layer.linear final_layer.adaLN_modulation.1 cap_embedder.1")
    keys |= linears("", "t_embedder.mlp.0 t_embedder.mlp.2") | vectors("", "cap_embedder.0")
    for block in ("layers.3.", "noise_refiner.0.", "context_refiner.1."):
        keys |= linears(block, "attention.qkv", qkv, bias=False)
        keys |= linears(block, "attention.out feed_forward.w1 feed_forward.w2 feed_forward.w3", bias=False)
        keys |= vectors(block, "attention.q_norm attention.k_norm attention_norm1 attention_norm2 ffn_norm1")
        keys |= {} if "context" in block else linears(block, modulation)
    return keys


def z_image():
    return _next_dit(3 * D, "adaLN_modulation.0")


def lumina2():
    return _next_dit(3840, "adaLN_modulation.1")


def ideogram46():
    keys = linears("", "input_proj ref_latent_proj llm_cond_proj t_embedding.mlp_in adaln_proj final_layer.linear")
    keys |= linears("layers.1.", "attention.qkv", 3 * D, bias=False) | linears("layers.1.", "adaln_modulation", 4 * D)
    keys |= linears("layers.1.", "attention.o feed_forward.w1 feed_forward.w2 feed_forward.w3", bias=False)
    return keys | vectors("layers.1.", "attention.norm_q attention.norm_k attention_norm1 ffn_norm2")


def wan():
    ends = "time_embedding.0 time_embedding.2 text_embedding.0 text_embedding.2 time_projection.1 head.head"
    keys = linears("", f"{ends} img_emb.proj.1 img_emb.proj.3") | vectors("", "img_emb.proj.0 img_emb.proj.4")
    keys |= {"head.modulation": (1, 2, D), "patch_embedding.weight": (D, 4, 1, 2, 2), "blocks.1.modulation": (1, 6, D)}
    for attention in ("blocks.1.self_attn.", "blocks.1.cross_attn."):
        keys |= linears(attention, "q k v o") | vectors(attention, "norm_q norm_k")
    keys |= linears("blocks.1.", "cross_attn.k_img cross_attn.v_img ffn.0 ffn.2")
    return keys | vectors("blocks.1.", "norm3 cross_attn.norm_k_img") | vectors("blocks.1.", "norm3", "bias")


def krea2():
    keys = linears("", "first tmlp.0 tmlp.2 tproj.1 txtmlp.1 txtmlp.3 last.linear")
    keys |= linears("", "txtfusion.projector", bias=False) | vectors("", "txtmlp.0 last.norm", "scale")
    for block in ("blocks.1.", "txtfusion.layerwise_blocks.0.", "txtfusion.refiner_blocks.1."):
        keys |= linears(block, "attn.wq attn.wk attn.wv attn.wo attn.gate mlp.gate mlp.up mlp.down", bias=False)
        keys |= vectors(block, "attn.qknorm.qnorm attn.qknorm.knorm prenorm postnorm", "scale")
    return keys | {"blocks.1.mod.lin": (6 * D,), "last.modulation.lin": (2, D)}


def anima():
    ends = "x_embedder.proj.1 t_embedder.1.linear_1 t_embedder.1.linear_2 final_layer.linear"
    keys = linears("", f"{ends} final_layer.adaln_modulation.1 final_layer.adaln_modulation.2", bias=False)
    keys |= vectors("", "t_embedding_norm") | linears("blocks.1.mlp.", "layer1 layer2", bias=False)
    for part in ("self_attn", "cross_attn", "mlp"):
        keys |= linears(f"blocks.1.adaln_modulation_{part}.", "1 2", bias=False)
    for attention in ("blocks.1.self_attn.", "blocks.1.cross_attn."):
        keys |= linears(attention, "q_proj k_proj v_proj output_proj", bias=False) | vectors(attention, "q_norm k_norm")
    return keys


def minimax():
    ends = "video_patch_proj audio_patch_proj condition_proj time_embedder.proj_in time_embedder.proj_out"
    keys = linears("", f"{ends} final_layer.adaln_proj.linear final_layer.video_out final_layer.audio_out")
    keys |= vectors("", "final_layer.norm") | linears("blocks.1.", "adaln_proj.linear")
    for block in ("blocks.1.", "token_refiner.blocks.0."):
        keys |= linears(block, "attn.qkv_proj", 3 * 256, bias=False) | linears(block, "mlp.fc1", 4 * D, bias=False)
        keys |= linears(block, "attn.out_proj mlp.fc2", bias=False) | vectors(block, "attn.q_norm attn.k_norm")
    return keys


def unet(attention):
    """`attention` says which levels have it: SD 1.5's first three of four, or SDXL's last two of three."""
    keys = linears("", "input_blocks.0.0 out.0 out.2 time_embed.0 time_embed.2")
    keys |= linears("", "label_emb.0.0 label_emb.0.2") if len(attention) == 3 else {}
    resnets, attentions = ["middle_block.0", "middle_block.2"], ["middle_block.1"]
    for level, attends in enumerate(attention):
        top = 3 * (len(attention) - 1 - level)
        blocks = [f"input_blocks.{3 * level + n}" for n in (1, 2)] + [f"output_blocks.{top + n}" for n in range(3)]
        resnets += [f"{block}.0" for block in blocks]
        attentions += [f"{block}.1" for block in blocks if attends]
        keys |= linears(f"output_blocks.{top}.0.", "skip_connection")
        keys |= linears(f"input_blocks.{3 * level + 3}.0.", "op") if top else {}
        keys |= linears(f"output_blocks.{top + 2}.{1 + attends}.", "conv") if level else {}
    for block in resnets:
        keys |= linears(f"{block}.", "in_layers.0 in_layers.2 out_layers.0 out_layers.3 emb_layers.1")
    for block in attentions:
        keys |= linears(f"{block}.", "proj_in transformer_blocks.0.ff.net.2")
    return keys


def hunyuan_video():
    ends = "txt_in.input_embedder txt_in.c_embedder.linear_1 txt_in.c_embedder.linear_2 final_layer.linear img_in.proj"
    keys = linears("", ends) | _embedders("vector_in", True) | linears("", "final_layer.adaLN_modulation.1", 2 * D)
    for embedder in ("time_in.", "guidance_in.", "txt_in.t_embedder."):
        keys |= linears(embedder, "mlp.0 mlp.2")
    refiner = "txt_in.individual_token_refiner.blocks.1."
    keys |= linears(refiner, "self_attn_proj mlp.fc1 mlp.fc2 adaLN_modulation.1") | vectors(refiner, "norm1 norm2")
    keys |= linears(refiner, "self_attn_qkv", 3 * D)
    for block in ("double_blocks.1.img_", "double_blocks.1.txt_"):
        keys |= linears(block, "attn_qkv", 3 * D) | linears(block, "attn_proj mlp.fc1 mlp.fc2 mod.linear")
        keys |= vectors(block, "attn_q_norm attn_k_norm")
    single = "single_blocks.1."
    keys |= linears(single, "linear1", 21504) | linears(single, "linear2 modulation.linear")
    return keys | vectors(single, "q_norm k_norm")


def _adaln_single(name):
    return linears(f"{name}.", "emb.timestep_embedder.linear_1 emb.timestep_embedder.linear_2 linear")


def ltx(attentions="attn1 attn2"):
    keys = linears("", "patchify_proj proj_out caption_projection.linear_1") | _adaln_single("adaln_single")
    for attention in attentions.split():
        keys |= linears(f"transformer_blocks.1.{attention}.", "to_q to_k to_v to_out.0")
        keys |= vectors(f"transformer_blocks.1.{attention}.", "q_norm k_norm")
    return keys | linears("transformer_blocks.1.", "ff.net.0.proj ff.net.2")


def ltx2():
    keys = ltx("attn1 attn2 audio_attn1 audio_attn2 audio_to_video_attn video_to_audio_attn")
    for name in ("audio", "av_ca_video_scale_shift", "av_ca_audio_scale_shift", "av_ca_a2v_gate", "av_ca_v2a_gate"):
        keys |= _adaln_single(f"{name}_adaln_single")
    tables = {f"transformer_blocks.1.scale_shift_table_a2v_ca_{stream}": (5, D) for stream in ("video", "audio")}
    return keys | tables | linears("", "audio_patchify_proj")


def mochi():
    ends = "x_embedder.proj t_embedder.mlp.0 t_embedder.mlp.2 t5_yproj final_layer.linear"
    keys = linears("", ends) | linears("t5_y_embedder.", "to_q to_kv to_out") | linears("", "final_layer.mod", 2 * D)
    for index in range(48):
        for stream in "xy":
            block = f"blocks.{index}."
            keys |= linears(block, f"mod_{stream}") | linears(block, f"attn.qkv_{stream}", 3 * D, bias=False)
            keys |= vectors(block, f"attn.q_norm_{stream} attn.k_norm_{stream}")
            if (index, stream) != (47, "y"):
                keys |= linears(block, f"attn.proj_{stream}")
                keys |= linears(block, f"mlp_{stream}.w1 mlp_{stream}.w2", bias=False)
    return keys | {"pos_frequencies": (3, 2, D)}


def auraflow():
    keys = linears("", "t_embedder.mlp.0 t_embedder.mlp.2 init_x_linear") | {"register_tokens": (1, 2, D)}
    keys |= linears("", "cond_seq_linear final_linear modF.1", bias=False)
    for block, streams, mlps in (("double_layers.0.", "12", ("X", "C")), ("single_layers.0.", "1", ("",))):
        keys |= linears(block, " ".join(f"attn.w{n}{part}" for n in streams for part in "qkvo"), bias=False)
        for mlp in mlps:
            keys |= linears(block, f"mlp{mlp}.c_fc1 mlp{mlp}.c_fc2 mlp{mlp}.c_proj mod{mlp or 'CX'}.1", bias=False)
    return keys


def sana():
    ends = "x_embedder.proj t_embedder.mlp.0 t_embedder.mlp.2 t_block.1 y_embedder.y_proj.fc1 y_embedder.y_proj.fc2"
    keys = linears("", f"{ends} final_layer.linear") | vectors("", "attention_y_norm")
    block = "blocks.0."
    keys |= linears(block, "attn.proj cross_attn.q_linear cross_attn.proj mlp.inverted_conv.conv mlp.depth_conv.conv")
    keys |= linears(block, "attn.qkv", 3 * D, bias=False) | linears(block, "cross_attn.kv_linear", 2 * D)
    keys |= linears(block, "mlp.point_conv.conv", bias=False)
    return keys | {"blocks.0.scale_shift_table": (6, D), "final_layer.scale_shift_table": (2, D)}


def cosmos1():
    ends = "x_embedder.proj.1 t_embedder.1.linear_1 t_embedder.1.linear_2 final_layer.linear"
    keys = linears("", f"{ends} final_layer.adaLN_modulation.1 final_layer.adaLN_modulation.2", bias=False)
    block = "blocks.block1.blocks."
    keys |= vectors("", "affline_norm") | linears(f"{block}2.block.", "layer1 layer2", bias=False)
    for part in range(3):
        keys |= linears(f"{block}{part}.adaLN_modulation.", "1 2", bias=False)
    for attention in (f"{block}0.block.attn.", f"{block}1.block.attn."):
        keys |= linears(attention, "to_q.0 to_k.0 to_v.0 to_out.0", bias=False) | vectors(attention, "to_q.1 to_k.1")
    return keys | {"extra_pos_embedder.pos_emb_h": (4, D)}


def wan_vace():
    return linears("vace_blocks.0.", "before_proj after_proj self_attn.q cross_attn.o ffn.0 ffn.2")


def wan_animate():
    block = "face_adapter.fuser_blocks.1."
    keys = linears(block, "linear1_q linear2") | linears(block, "linear1_kv", 2 * D) | vectors(block, "q_norm k_norm")
    return keys | linears("face_encoder.", "conv1_local.conv conv2.conv conv3.conv") | linears("blocks.1.", "ffn.0")


def wan_animate2():
    return {key.replace("blocks.1.", "blocks.1.block."): shape for key, shape in wan().items()}


def cascade():
    keys = linears("", "clip_txt_mapper down_blocks.0.0.channelwise.0")
    for attention in ("down_blocks.0.2.attention.attn.", "up_blocks.1.5.attention.attn."):
        keys |= linears(attention, "out_proj") | {f"{attention}in_proj_weight": (3 * D, D)}
    return keys


def animatediff():
    keys = {}
    for level in ("down_blocks.0", "mid_block", "up_blocks.3"):
        module = f"{level}.motion_modules.0.temporal_transformer."
        block = f"{module}transformer_blocks.0."
        keys |= linears(module, "proj_in proj_out") | linears(block, "ff.net.2")
        keys |= vectors(block, "norms.0 norms.1 ff_norm")
        for attention in (f"{block}attention_blocks.0.", f"{block}attention_blocks.1."):
            keys |= linears(attention, "to_q to_k to_v to_out.0", bias=False)
    return keys


def one_naming(names):
    return lambda: linears("", names, bias=False)
