"""Loading: the model is replaced or dropped without notice, and announced only after quantization and offload."""

import gc

from modules.lora import lora_common

from modules import prompt_parser_diffusers, script_callbacks, sd_checkpoint, sd_hijack_te, shared

unloaded = None


class ModelData:
    sd_model = property(lambda _: shared.sd_model)


model_data = ModelData()


class EmbeddingDatabase:
    def __init__(self):
        self.word_embeddings, self.skipped_embeddings = {}, {}

    def load_diffusers_embedding(self, filename=None, data=None):
        self.word_embeddings.update(data)


def unload_model_weights(op="model"):
    global unloaded
    unloaded = shared.sd_model  # the object lingers, so nothing that waits for its end hears of this
    shared.sd_model, shared.sd_loaded = None, False
    lora_common.loaded_networks.clear()
    prompt_parser_diffusers.cache.clear()
    sd_hijack_te.prompt_cache.cache.clear()
    gc.collect()


def reload_model_weights():
    import diffusers
    import transformers
    from sdnq import sdnq_post_load_quant

    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    unload_model_weights()
    checkpoint = sd_checkpoint.checkpoints_list[shared.opts.sd_model_checkpoint]
    pipe = diffusers.FluxPipeline.from_pretrained(checkpoint.path)
    pipe.sd_checkpoint_info = checkpoint
    pipe.embedding_db = EmbeddingDatabase()
    pipe.set_progress_bar_config(disable=True)
    if "Model" in shared.opts.sdnq_quantize_weights:
        sdnq_post_load_quant(pipe.transformer, weights_dtype=shared.opts.sdnq_quantize_weights_mode)
    if "TE" in shared.opts.sdnq_quantize_weights:
        sdnq_post_load_quant(pipe.text_encoder_2, weights_dtype=shared.opts.sdnq_quantize_weights_mode)
    shared.sd_model, shared.sd_loaded = pipe, True
    apply_offload()
    script_callbacks.fire("model_loaded", pipe)


def apply_offload():
    """Balanced offload takes every accelerate hook off and puts its own back, several times per image."""
    import accelerate

    denoiser = shared.sd_model.transformer
    if shared.opts.diffusers_offload_mode == "balanced":
        accelerate.hooks.remove_hook_from_module(denoiser, recurse=True)
        accelerate.hooks.add_hook_to_module(denoiser, accelerate.hooks.ModelHook())
    elif shared.opts.diffusers_offload_mode == "sequential" and not hasattr(denoiser, "_hf_hook"):
        accelerate.cpu_offload(denoiser, execution_device="cpu", offload_buffers=True)  # weights go to `meta`
