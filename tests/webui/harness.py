"""Starts a WebUI with the extension installed, on loopback and in a data folder of its own, and talks to it."""

import base64
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import requests
from PIL import Image

from loragraft import demo

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
LOGIN = ("tester", "only-for-tests")
CONFIG = {
    "sd_model_checkpoint": "Diffusers/tiny-flux",
    "sd_checkpoint_autoload": True,
    "sdnq_quantize_weights": ["Model"],
    "sdnq_quantize_weights_mode": "uint4",
    "sdnq_dequantize_compile": False,
    "diffusers_offload_mode": "none",
    "cuda_dtype": "FP32",
    "samples_format": "png",  # the API answers in this format, and JPEG magnifies a pixel's rounding
    "offline_mode": True,
    "te_shared_te": False,
    "keep_incomplete": False,  # or a failed generation returns an earlier one's image
    "show_progress_type": "None",
    "return_grid": False,
    "grid_save": False,
    "server_rate_limit": 0,
    "extra_networks_default_multiplier": 1.0,
    "lora_apply_te": False,
    "lora_apply_tags": 0,
    "lora_add_hashes_to_infotext": False,
    "lora_stack_mode": "sum",
    "loragraft_enabled": True,
    "loragraft_mode": "auto",
    "loragraft_rank": 256,
    "loragraft_keep": 0.95,
    "loragraft_accelerate": False,
    "loragraft_calibration": "covariance",
    "loragraft_capture": False,  # so that no test depends on how many images came before it
}
HIRES = {"enable_hr": True, "hr_force": True, "hr_second_pass_steps": 4, "hr_denoising_strength": 0.9}
HOSTILE = "<img src=x onerror=window.injected=1>"
FIELD = re.compile(r'\s*([\w ]+):\s*("(?:\\.|[^"\\])+"|[^,]*)(?:,|$)')


@dataclass
class Picture:
    pixels: np.ndarray
    parameters: str

    @property
    def fields(self):
        pairs = FIELD.findall(self.parameters.splitlines()[-1])
        return {name: json.loads(value) if value.startswith('"') else value for name, value in pairs}

    def __eq__(self, other):
        return np.array_equal(self.pixels, other.pixels)

    def distance(self, other):
        """The mean difference, in levels of 255."""
        return float(np.abs(self.pixels.astype(float) - other.pixels).mean())


class WebUI:
    def __init__(self, data, real):
        self.data, self.real = data, real
        self.loras = data / "models" / "Lora"
        self.calibrations = data / "models" / "loragraft"
        self.folder = Path(os.environ["SDNEXT_DIR"]) if real else HERE / "standin"
        self.process = self.theme = None
        shutil.copytree(demo.MODEL, data / "models" / "Diffusers" / "tiny-flux")
        shutil.copytree(demo.ADAPTERS, self.loras)
        shutil.copytree(HERE / "probe", data / "extensions" / "probe")

    def install(self):
        target = self.data / "extensions" / "loragraft"
        for folder in ("scripts", "javascript", "modules"):
            shutil.copytree(ROOT / folder, target / folder, ignore=shutil.ignore_patterns("demo"))
        shutil.copy(ROOT / "style.css", target)

    def start(self, theme="Modern", **options):
        self.theme = theme
        (self.data / "config.json").write_text(json.dumps(CONFIG | {"theme_type": theme} | options))
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [self._python(), "launch.py", "--skip-all", "--data-dir", self.data, "--auth", ":".join(LOGIN)]
        command += ["--server-name", "127.0.0.1", "--port", str(port), "--log", self.data / "sdnext.log"]
        quiet = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_OFFLINE": "1", "COLUMNS": "2000", "PYTHONUTF8": "1"}
        quiet["PROBE_ROOT"] = str(ROOT)
        quiet |= {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}  # pictures are compared at full float32
        with (self.data / "output.log").open("w") as output:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=os.environ | quiet, stdout=output, stderr=subprocess.STDOUT
            )
        wait_for(lambda: "Startup time" in self.log() or self.process.poll() is not None, seconds=600)
        assert self.process.poll() is None, self.log()

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def log(self):
        return (self.data / "output.log").read_text(encoding="utf-8", errors="replace")

    def call(self, method, route, **arguments):
        path = route if route.startswith("/") else f"/sdapi/v1/{route}"
        return requests.request(method, self.url + path, **{"auth": LOGIN, "timeout": 300, **arguments})

    def get(self, route, **query):
        return self._answer(self.call("GET", route, params=query))

    def post(self, route, **body):
        return self._answer(self.call("POST", route, json=body))

    def probe(self, name):
        return self.post(f"/probe/{name}")

    def reload(self, **options):
        self.post("options", **options)
        self.post("reload-checkpoint?force=true")

    def pictures(self, tags="", subject="cat face", settings=None, **request):
        usual = {"prompt": subject + tags, "seed": 1, "steps": 4, "width": 64, "height": 64, "cfg_scale": 1}
        answer = self.post("txt2img", **usual | request, override_settings=settings or {})
        images = [np.asarray(Image.open(io.BytesIO(base64.b64decode(image)))) for image in answer["images"]]
        return [Picture(*pair) for pair in zip(images, json.loads(answer["info"])["infotexts"], strict=False)]

    def picture(self, *arguments, **request):
        (only,) = self.pictures(*arguments, **request)
        return only

    def grid(self, tags, axis, values):
        axes = [axis, values, [], "Nothing", "", [], "Nothing", "", []]
        as_text, only_the_cells = [True, False, False], [False, False, True, False, False, 0]
        no_video = [False, "None", 0, False, 0, 0]
        return self.pictures(
            tags, script_name="XYZ Grid Script", script_args=axes + as_text + only_the_cells + no_video
        )

    def _python(self):
        if not self.real:
            return sys.executable
        own = self.folder / "venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        return os.environ.get("SDNEXT_PYTHON", own)

    def _answer(self, response):
        assert response.ok, response.text + self.log()[-1000:]
        return response.json() if response.content else None


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result
