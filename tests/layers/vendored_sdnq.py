"""A pytest plugin that makes `import sdnq` give SDNEXT_DIR's copy, with the little of the WebUI that it reads."""

import importlib
import logging
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

webui = sys.modules["modules"] = ModuleType("modules")
webui.__path__ = [str(Path(os.environ["SDNEXT_DIR"], "modules"))]
webui.shared = SimpleNamespace(
    log=logging.getLogger("sdnext"),
    opts=SimpleNamespace(sdnq_dequantize_compile=False, diffusers_offload_mode="none"),
)
webui.devices = SimpleNamespace(
    backend="cpu",
    device=torch.device("cpu"),
    cpu=torch.device("cpu"),
    inference_context=torch.no_grad,
    normalize_device=torch.device,
    torch_gc=lambda **_: None,
)
sys.modules["sdnq"] = importlib.import_module("modules.sdnq")
sys.modules["sdnq.loader"] = sys.modules["modules.sdnq.loader"]
