"""The real model classes of nunchaku and nunchaku_lite, imported from source on the emulation.

NUNCHAKU_DIR and NUNCHAKU_LITE_DIR name the checkouts. Without them these flavours are skipped.
"""

import copy
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

from tests.nunchaku import emulation, flavours, flux_v1

OPTIONS = {"precision": "int4", "rank": 32}


def _import(variable, name):
    if variable not in os.environ:
        pytest.skip(f"{variable} is not set")
    package = name.partition(".")[0]
    if package not in sys.modules:
        root = Path(os.environ[variable])
        # Its own __init__ would import PuLID and more; only the package's path is needed.
        top, native = ModuleType(package), ModuleType(f"{package}._C")
        top.__path__ = [str(root / package), str(root / "src" / package)]
        native.ops, native.utils = emulation, None
        native.QuantizedFluxModel = native.QuantizedSanaModel = flux_v1.QuantizedFluxModel
        emulation.attention_fp16 = emulation.gemm_awq = None
        sys.modules |= {package: top, f"{package}._C": native, f"{package}._C.ops": emulation}
    return importlib.import_module(name)


def blank(module, name, source):
    model_class = getattr(_import("NUNCHAKU_DIR", f"nunchaku.models.{module}"), name)
    # Qwen's class would ignore a config given to `from_config`, and build all 20 billion parameters.
    if "Qwen" in name:
        return model_class(**{key: value for key, value in source.config.items() if key[0] != "_"}).bfloat16()
    return model_class.from_config(source.config).bfloat16()


def _patched(module, name, source, **options):
    model = blank(module, name, source)._patch_model(**OPTIONS, **options)
    return flavours.fill(model.to_empty(device="cpu"), source)


def flux_v2(source):
    return _patched("transformers", "NunchakuFluxTransformer2DModelV2", source)


def flux(source):
    """The real Python class. Its C++ object is stood in for, by V2's blocks."""
    engine = flux_v1.QuantizedFluxModel(flux_v2(source))
    model = blank("transformers", "NunchakuFluxTransformer2dModel", source)
    model.inject_quantized_module(engine, "cpu")
    model._quantized_part_sd = flux_v1.python_part(engine)
    vars(model.transformer_blocks[0]).update(id_embeddings=None, id_weight=None, pulid_ca_idx=0)  # as a forward does
    return flavours.fill(model, source)


def with_cached_blocks(model):
    """The step cache's wrapper, which IP-Adapter's derives from. With these thresholds it skips nothing."""
    wrapper = _import("NUNCHAKU_DIR", "nunchaku.caching.utils").FluxCachedTransformerBlocks
    thresholds = {"residual_diff_threshold_multi": -1, "residual_diff_threshold_single": -1}
    blocks = wrapper(transformer=model, return_hidden_states_first=False, **thresholds)
    model.transformer_blocks = torch.nn.ModuleList([blocks])


def qwen(source):
    if "NUNCHAKU_DIR" in os.environ and not torch.cuda.is_available():
        pytest.skip("this class needs CUDA streams")
    model = _patched("transformers", "NunchakuQwenImageTransformer2DModel", source)
    # It is written for diffusers 0.36, whose rotary embedding took the text lengths second.
    model.pos_embed.register_forward_pre_hook(
        lambda _, args, kwargs: (args[:1], kwargs | {"max_txt_seq_len": max(args[1])}), with_kwargs=True
    )
    model.runs_on = torch.device("cuda")
    return model.to("cuda")


def z_image(source):
    name = "NunchakuZImageTransformer2DModel"
    return _patched("transformers", name, source, skip_refiners=True)


def sdxl(source):
    return _patched("unets.unet_sdxl", "NunchakuSDXLUNet2DConditionModel", source)


def lite(module, adapter):
    def patch(source):
        patcher = getattr(_import("NUNCHAKU_LITE_DIR", f"nunchaku_lite.adapters.{module}"), adapter)
        model = copy.deepcopy(source).bfloat16()
        options = SimpleNamespace(precision="int4", torch_dtype=torch.bfloat16, adapter_options={})
        with pytest.MonkeyPatch.context() as patches:  # there is no checkpoint to check
            patches.setattr(f"{patcher.__module__}.finalize_svdq_checkpoint", lambda *_: None)
            patcher().patch(model, {}, {}, options)
        return flavours.fill(model.to_empty(device="cpu"), source)

    return patch
