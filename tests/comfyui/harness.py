"""Starts a ComfyUI with the nodes installed, on loopback and in a folder of its own, and runs workflows on it.

COMFYUI_DIR is a real ComfyUI, COMFYUI_PYTHON its Python if that is not this one, and COMFYUI_ARGS its flags.
"""

import itertools
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import requests
import torch

from loragraft import demo

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
_names = itertools.count()


class Failed(Exception):
    """A workflow ended early. `node` is the class of the node at which it did."""

    def __init__(self, event, details):
        super().__init__(details.get("exception_message", event))
        self.node, self.cancelled = details["node_type"], event == "execution_interrupted"


class Node:
    """A node of a workflow. As an input it stands for its first output, and `node[1]` for its second."""

    def __init__(self, kind, **inputs):
        self.kind, self.inputs = kind, {name: value for name, value in inputs.items() if value is not None}

    def __getitem__(self, index):
        return self, index


def probe(kind, **inputs):
    """With a new name, so that ComfyUI runs it whatever it has cached."""
    return Node(kind, name=f"probe{next(_names)}", **inputs)


class Run:
    """A finished workflow. `values` are its probes' results, in order."""

    def __init__(self, values, ids, history):
        self.values, self._ids, self.history = values, ids, history

    def id(self, node):
        return self._ids[node]

    def shown(self, node):
        """The text that a node gave for showing on itself."""
        (sections,) = self.history["outputs"][self.id(node)]["loragraft"]
        return "\n".join(line for lines in sections.values() for line in lines)


class ComfyUI:
    poll_seconds = 0.03

    def __init__(self, base, real, arguments=()):
        self.base, self.real = base, real
        self.folder = Path(os.environ["COMFYUI_DIR"]) if real else HERE / "standin"
        self.loras = base / "models" / "loras"
        self.calibrations = base / "models" / "loragraft"
        self.arguments = [*shlex.split(os.environ.get("COMFYUI_ARGS", "")), *arguments] if real else []
        self.has_gguf = not real
        shutil.copytree(demo.ADAPTERS, self.loras)
        (base / "output").mkdir()
        self._install()

    def _install(self):
        """As a clone would be, under the name that shadows the package."""
        nodes = self.base / "custom_nodes"
        shutil.copytree(ROOT / "modules", nodes / "loragraft" / "modules", ignore=shutil.ignore_patterns("demo"))
        for name in ("__init__.py", "pyproject.toml"):
            shutil.copy(ROOT / name, nodes / "loragraft")
        shutil.copytree(HERE / "probe", nodes / "probe")
        if self.real:
            shutil.copytree(HERE / "models", nodes / "models")
            for gguf in (self.folder / "custom_nodes" / "ComfyUI-GGUF", self.folder.parent / "ComfyUI-GGUF"):
                if gguf.exists() and not self.has_gguf:
                    shutil.copytree(gguf, nodes / gguf.name, ignore=shutil.ignore_patterns(".git"))
                    self.has_gguf = True

    def __enter__(self):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        python = os.environ.get("COMFYUI_PYTHON", sys.executable) if self.real else sys.executable
        command = [python, "main.py", "--listen", "127.0.0.1", "--port", str(port), "--base-directory", str(self.base)]
        if self.real:
            command += ["--disable-api-nodes", "--database-url", "sqlite:///:memory:", *self.arguments]
            command += [] if torch.cuda.is_available() else ["--cpu"]
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        self.log = self.base / "log.txt"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=environment | {"TINY_FLUX": str(demo.MODEL)}, stdout=log, stderr=log
            )
        try:
            self._wait(self._answers, 300)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        try:
            return requests.get(f"{self.url}/history/none", timeout=10).ok
        except requests.ConnectionError:
            return False

    def _wait(self, condition, seconds):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert self.process.poll() is None, self.log.read_text(errors="replace")[-4000:]
            assert time.monotonic() < deadline, "ComfyUI didn't answer in time"
            time.sleep(self.poll_seconds)
        return result

    def run(self, *outputs):
        """Run the workflow that leads to these nodes, through `/prompt`."""
        ids, prompt = {}, {}

        def add(node):
            if node not in ids:
                inputs = {name: link(value) for name, value in node.inputs.items()}
                ids[node] = str(len(ids) + 1)
                prompt[ids[node]] = {"class_type": node.kind, "inputs": inputs}
            return ids[node]

        def link(value):
            value = value[0] if isinstance(value, Node) else value
            return [add(value[0]), value[1]] if isinstance(value, tuple) else value

        for node in outputs:
            add(node)
        response = requests.post(f"{self.url}/prompt", json={"prompt": prompt, "client_id": "tests"}, timeout=60)
        assert response.ok and not response.json().get("node_errors"), response.text
        job = response.json()["prompt_id"]
        history = self._wait(lambda: requests.get(f"{self.url}/history/{job}", timeout=60).json(), 600)[job]
        for event, details in history["status"]["messages"]:
            if event in ("execution_error", "execution_interrupted"):
                print("".join(details.get("traceback", ())))
                raise Failed(event, details)
        files = [self.base / "output" / f"{node.inputs['name']}.pt" for node in outputs if "name" in node.inputs]
        return Run([torch.load(file) for file in files], ids, history)

    def values(self, *nodes):
        """The outputs of these nodes, each of which is a probe or is kept by one."""
        kept = [
            node if isinstance(node, Node) and "name" in node.inputs else probe("Keep", value=node) for node in nodes
        ]
        return self.run(*kept).values

    def free(self):
        """As "Unload models and execution cache" does."""
        requests.post(f"{self.url}/free", json={"unload_models": True, "free_memory": True}, timeout=60)
        time.sleep(0.5)


def flux(format):
    return Node("TinyFlux", format=format)


def ours(model, name, strength=1.0, clip=None, strength_clip=1.0):
    inputs = {"lora_name": name, "strength_model": strength, "strength_clip": strength_clip}
    return Node("LoragraftLoader", model=model, clip=clip, **inputs)


def built_in(model, name, strength=1.0):
    return Node("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=strength)


def settings(model, **chosen):
    defaults = {"accelerate": False, "mode": "auto", "keep": 0.95, "rank": 256, "calibration": "covariance"}
    return Node("LoragraftSettings", model=model, **defaults | chosen)


def encode(text="cat face", clip=None):
    return Node("CLIPTextEncode", text=text, clip=clip or Node("TinyFluxText", format="float"))


def sample(model, conditioning=None, seed=0, steps=4, size=64, batch=1):
    conditioning = conditioning or encode()
    latent = Node("EmptyLatentImage", width=size, height=size, batch_size=batch)
    options = {"seed": seed, "steps": steps, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    return Node("KSampler", model=model, positive=conditioning, negative=conditioning, latent_image=latent, **options)


FORMATS = ("float", "fp8", "fp8-scaled", "mxfp8", "nvfp4", "int8", "w4a8", "w4a4", "Q8_0", "Q4_K")
KINDS = ("float", "fp8", "int8", "Q8_0")
"""One format for each of our layer kinds."""
CLOSE = 0.15 if torch.cuda.is_available() else 1e-3
"""As a share of an adapter's effect on a latent. A GPU computes in bfloat16, and a CPU in float32."""


def differs(found, expected, base):
    """How far a result is from the expected one, as a share of the adapter's effect."""
    effect = (expected - base).norm()
    assert effect > 1e-3 * base.norm()
    return float((found - expected).norm() / effect)
