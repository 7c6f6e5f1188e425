"""Nodes for a real ComfyUI that load the built-in model, or random FLUX.1-size blocks, in any of its formats."""

import functools
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import comfy.model_detection
import comfy.sd
import comfy.text_encoders.flux
import folder_paths
import nodes
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from . import formats, weights
from .decoder import Decoder

TINY = Path(os.environ["TINY_FLUX"])


def load(state, name, format):
    """From a file, by the loader that a user would take."""
    path = Path(folder_paths.get_folder_paths("diffusion_models")[0], f"{name}-{format}")
    path.parent.mkdir(parents=True, exist_ok=True)
    if format in formats.GGUF:
        path = path.with_suffix(".gguf")
        if not path.exists():
            formats.save_gguf(state(), format, path)
        return nodes.NODE_CLASS_MAPPINGS["UnetLoaderGGUF"]().load_unet(path.name)[0]
    path = path.with_suffix(".safetensors")
    if not path.exists():
        save_file(formats.quantized(state(), format), path)
    return nodes.UNETLoader().load_unet(path.name, "fp8_e4m3fn" if format == "fp8" else "default")[0]


class TinyFlux:
    RETURN_TYPES, FUNCTION, CATEGORY = ("MODEL",), "run", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"format": (list(formats.ALL),)}}

    def run(self, format):
        detect = comfy.model_detection.detect_unet_config

        def with_small_heads(*args, **kwargs):
            return detect(*args, **kwargs) | {"axes_dim": [8, 28, 28], "num_heads": 4}

        with mock.patch.object(comfy.model_detection, "detect_unet_config", with_small_heads):
            model = load(functools.partial(weights.built_in, TINY), "tiny", format)
        model.model.model_sampling.set_parameters(shift=2.0, multiplier=1.0)
        return (model,)


class RandomFlux(TinyFlux):
    def run(self, format):
        return (load(weights.random_blocks, "random", format),)


class TinyTokenizer:
    def __init__(self, **_):
        self.clip, self.t5 = (
            Tokenizer.from_file(str(TINY / name / "tokenizer.json")) for name in ("tokenizer", "tokenizer_2")
        )
        for tokenizer in (self.clip, self.t5):
            tokenizer.no_padding()

    def tokenize_with_weights(self, text, return_word_ids=False):
        def padded(tokenizer, length, pad):
            return [[(token, 1.0) for token in (tokenizer.encode(text).ids + [pad] * length)[:length]]]

        return {"l": padded(self.clip, 77, 1531), "t5xxl": padded(self.t5, 16, 0)}


class TinyFluxText:
    RETURN_TYPES, FUNCTION, CATEGORY = ("CLIP",), "run", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"format": (["float", "fp8"],)}}

    def run(self, format):
        options = {
            "dtype": torch.float8_e4m3fn if format == "fp8" else torch.float32,
            "clip_l_model_config": {
                **{"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1},
                "eos_token_id": 1531,
            },
            "t5xxl_model_config": {
                **{"d_model": 128, "d_kv": 32, "d_ff": 256, "num_heads": 4, "num_layers": 1},
                "vocab_size": 1532,
            },
        }
        state = {}
        for key, tensor in load_file(TINY / "text_encoder" / "model.safetensors").items():
            if "token_embedding" in key:  # ComfyUI's CLIP has a vocabulary of fixed size
                tensor = torch.nn.functional.pad(tensor, (0, 0, 0, 49408 - len(tensor)))
            state[f"clip_l.transformer.text_model.{key}"] = tensor
        state["clip_l.transformer.text_projection.weight"] = torch.eye(128)
        t5 = load_file(TINY / "text_encoder_2" / "model.safetensors")
        state |= {f"t5xxl.transformer.{key}": tensor for key, tensor in t5.items()}
        target = SimpleNamespace(params={}, clip=comfy.text_encoders.flux.FluxClipModel, tokenizer=TinyTokenizer)
        clip = comfy.sd.CLIP(target, state_dict=state, model_options=options)
        clip.cond_stage_model.clip_l.special_tokens = {"start": 1530, "end": 1531, "pad": 1531}
        return (clip,)


class TinyFluxVAE:
    RETURN_TYPES, FUNCTION, CATEGORY = ("VAE",), "run", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def run(self):
        return (Decoder(TINY / "vae"),)


class RandomConditioning:
    """For `RandomFlux`: 512 tokens, as T5 gives."""

    RETURN_TYPES, FUNCTION, CATEGORY = ("CONDITIONING",), "run", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def run(self):
        return ([[torch.randn(1, 512, 4096), {"pooled_output": torch.randn(1, 768)}]],)


NODE_CLASS_MAPPINGS = {
    node.__name__: node for node in (TinyFlux, TinyFluxText, TinyFluxVAE, RandomFlux, RandomConditioning)
}
