"""The built-in nodes that the scenarios use, and the stand-in's counterparts of `tests/comfyui/models`."""

import re
from types import SimpleNamespace

import folder_paths
import torch
from comfy import model_management, models, sampler_helpers
from comfy.model_patcher import ModelPatcher
from safetensors.torch import load_file

NODE_CLASS_MAPPINGS = {}


def node(function):
    members = {"FUNCTION": "run", "INPUT_TYPES": staticmethod(dict), "run": staticmethod(function)}
    NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members)
    return function


class CLIP(SimpleNamespace):
    def clone(self):
        return CLIP(patcher=self.patcher.clone())


@node
def TinyFlux(format):
    return (ModelPatcher(models.BaseModel(format)),)


@node
def TinyFluxText(format):
    return (CLIP(patcher=ModelPatcher(models.TextModel(format), is_clip=True)),)


@node
def CLIPTextEncode(text, clip):
    """No callback is fired for a text encoder."""
    model_management.load_models_gpu([clip.patcher])
    encoded = clip.patcher.model.encode_token_weights(text.split())
    return ([[encoded, {"pooled_output": encoded}]],)


@node
def EmptyLatentImage(width, height, batch_size):
    return ({"samples": torch.zeros(batch_size, width * height // 256, 64)},)


def _unwrapped(apply_model, call):
    return apply_model(call["input"], call["timestep"], **call["c"])


@node
def KSampler(model, positive, latent_image, seed, steps, **_):
    x = torch.randn(latent_image["samples"].shape, generator=torch.Generator().manual_seed(seed))
    sigmas = torch.linspace(1, 0, steps + 1)
    options = model.model_options["transformer_options"] | {"sample_sigmas": sigmas}
    wrapper = model.model_options.get("model_function_wrapper", _unwrapped)
    sampler_helpers.prepare_sampling(model, x.shape, {}, model.model_options)
    try:
        model.pre_run()
        for sigma in sigmas[:-1]:
            call = {"input": x, "timestep": sigma[None], "c": {"context": positive[0][0], "options": options}}
            x = x - wrapper(model.model.apply_model, call) / steps
    finally:
        model.cleanup()
    return ({"samples": x},)


def _patched(patcher, name, strength):
    """The built-in loader takes only exact spellings."""
    stems = {}
    for path, _ in patcher.model.named_modules():
        inner = path.partition("transformer.")[2]
        stems |= dict.fromkeys([path, f"text_encoder.{inner}", f"lora_te1_{inner.replace('.', '_')}"], path)
    tensors, patches = load_file(folder_paths.get_full_path("loras", name)), {}
    for key, tensor in tensors.items():
        match = re.fullmatch(r"(.*)\.(lora_up\.weight|diff|diff_b)", key)
        if match and match[1] in stems:
            down = tensors.get(key.replace("lora_up", "lora_down"))
            parameter = "bias" if match[2] == "diff_b" else "weight"
            patches[f"{stems[match[1]]}.{parameter}"] = tensor if "diff" in match[2] else tensor @ down
    clone = patcher.clone()
    clone.add_patches(patches, strength)
    return clone


@node
def LoraLoaderModelOnly(model, lora_name, strength_model):
    return (_patched(model, lora_name, strength_model),)


@node
def LoraLoader(model, clip, lora_name, strength_model, strength_clip):
    return _patched(model, lora_name, strength_model), CLIP(patcher=_patched(clip.patcher, lora_name, strength_clip))
