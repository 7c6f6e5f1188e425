"""Options, job state and the loaded model."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

parser = argparse.ArgumentParser()
for flag in ("--data-dir", "--server-name", "--auth"):
    parser.add_argument(flag)
parser.add_argument("--port", type=int)
cmd_opts = parser.parse_known_args()[0]
cmd_opts.lora_dir = str(Path(cmd_opts.data_dir, "models", "Lora"))

DEFAULTS = {
    "sd_checkpoint_autoload": True,
    "extra_networks_default_multiplier": 1.0,
    "lora_apply_te": False,
    "lora_apply_tags": 0,
    "lora_fuse_native": True,
    "lora_fuse_diffusers": False,
    "lora_force_reload": False,
    "lora_force_diffusers": False,
    "lora_add_hashes_to_infotext": False,
    "diffusers_offload_mode": "none",
    "standin_release": "july",  # or "current", with its own capture and `lbw=`; or "masks", with `mask=` too
}


@dataclass
class OptionInfo:
    default: object = None
    label: str = ""
    component: object = None
    component_args: dict | None = None
    section: tuple | None = None


class Options:
    """Values are stored as given: nothing validates them and nothing announces a change."""

    def __init__(self):
        self.data_labels = {key: OptionInfo(value) for key, value in DEFAULTS.items()}
        self.data = json.loads(Path(cmd_opts.data_dir, "config.json").read_text())

    def __getattr__(self, key):
        if key in self.data:
            return self.data[key]
        if key in self.data_labels:
            return self.data_labels[key].default
        raise AttributeError(key)

    def cast_value(self, key, text):
        kind = type(self.data_labels[key].default)
        return text == "True" if kind is bool else kind(text)

    def add_option(self, key, info):
        self.data_labels[key] = info


class State:
    interrupted = skipped = False
    sampling_step = sampling_steps = 0
    job = ""
    textinfo = None

    def begin(self, title=""):
        self.interrupted = self.skipped = False  # even when nested
        self.sampling_step = self.sampling_steps = 0
        self.job = title
        return title

    def end(self, task_id=None):
        self.job = ""

    def interrupt(self):
        self.interrupted = True


opts = Options()
state = State()
api = None
sd_model = None
sd_loaded = False
sd_model_type = "f1"
