"""The public API as released. A line here may be added to, never changed; tests/webui pins the options and routes."""

import argparse
import dataclasses
import inspect
import re
import subprocess
import sys
from importlib import import_module

import pytest

import loragraft
from loragraft.cli.main import COMMANDS
from loragraft.graft import Graft
from loragraft.report import AdapterReport, LayerReport, Report, Skipped

SIGNATURES = {
    loragraft.attach: "(model, settings=None, *, checkpoint=None)",
    loragraft.Settings: "(mode='auto', route='auto', rank=256, calibration='covariance', capture=True, data_dir=None, "
    "keep=0.95, accelerate=False)",
    loragraft.Use: "(strength=1.0, text_encoder=None, blocks=None, component=None, max_rank=None)",
    Graft.apply: "(self, request)",
    Graft.using: "(self, request)",
    Graft.inspect: "(self, path, use=1.0)",
    Graft.calibrating: "(self)",
    Graft.export: "(self, path, overwrite=False, *, rank=None, progress=None, reader=None)",
    Graft.restore: "(self, reference, path, rank=64, *, ranks=None, overwrite=False, progress=None, reader=None)",
    Graft.detach: "(self)",
}
FIELDS = {
    LayerReport: "adapter component name route exact rank bytes retained weighting strength packed",
    Skipped: "adapter key reason",
    AdapterReport: "adapter layers exact retained bytes seconds components",
}
MODEL = "--model --components --quantize --quantize-conv --device --dtype --offload --data-dir"
CONVERSION = "--out --overwrite --rank --keep --for --save-dtype --calibration --refine --prompts --count --steps "
CONVERSION += f"--size --seed {MODEL}"
FLAGS = {
    "demo": "--out",
    "generate": "--lora-dir --out --seed --steps --width --height --guidance --negative --true-cfg --count --grid "
    f"--mode --route --rank --calibration --keep --accelerate {MODEL}",
    "inspect": "--model --components --json",
    "calibrate": f"--prompts --count --steps --size --seed --calibration --add --merge {MODEL}",
    **dict.fromkeys(("export", "resize", "merge"), f"--component {CONVERSION}"),
    "extract": f"--base --tuned {CONVERSION}",
    "restore": f"--reference --out --overwrite --rank --calibration --layer-rank --skip {MODEL}",
}


def test_names():
    assert loragraft.__all__ == ["AdapterError", "Graft", "Report", "Settings", "Use", "attach"]
    assert Graft.settings.fset is not None
    report = Report()
    assert (report.layers, report.skipped, report.adapters, report.warnings) == ([], [], [], [])
    assert (report.calibration, report.seconds, report.summary()) == (None, 0.0, "no adapters")


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_signatures(function):
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    assert str(inspect.Signature(bare)) == SIGNATURES[function]


@pytest.mark.parametrize("record", FIELDS)
def test_report_fields(record):
    assert [field.name for field in dataclasses.fields(record)] == FIELDS[record].split()


@pytest.mark.parametrize("command", COMMANDS)
def test_flags(command):
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"loragraft.cli.{command}").arguments(parser)
    assert set(re.findall(r"--[a-z-]+", parser.format_usage())) == set(FLAGS[command].split())


def test_importing_and_hosting_load_no_webui_kernel_or_quantizer(tmp_path):
    script = """
import sys
import loragraft
assert "torch" not in sys.modules
import torch
from safetensors.torch import save_file
before = set(sys.modules)
save_file({"0.lora_A.weight": torch.ones(2, 8), "0.lora_B.weight": torch.ones(8, 2)}, "a.safetensors")
model = torch.nn.Sequential(torch.nn.Linear(8, 8))
assert loragraft.attach(model).apply({"a.safetensors": 1.0}).layers
model(torch.ones(8))
print(*{name.split(".")[0] for name in set(sys.modules) - before}, "loragraft.hosts.sdnext" in sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split())
    others = "modules gradio triton diffusers transformers accelerate sdnq nunchaku gguf bitsandbytes torchao optimum"
    assert {"loragraft", "False"} <= loaded
    assert not loaded & set(others.split())
