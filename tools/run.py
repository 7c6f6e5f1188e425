"""Run the demo or the tests from a fresh clone, with only Python present. It sets up `.venv` the first time.

python tools/run.py demo [ARGUMENTS OF loragraft demo]
python tools/run.py test [ARGUMENTS OF pytest]
python tools/run.py lint
python tools/run.py apart    (GPTQModel and the older SDNQ; needs a C compiler)
python tools/run.py windows [ARGUMENTS OF pytest]    (under Wine; see windows.py)
"""

from __future__ import annotations

import argparse
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH = "torch==2.13.0"
"""The release that CI tests. The library itself takes any from 2.6 up."""
GRADIO = ("gradio==3.43.2", "gradio-client==0.5.0")
"""SD.Next's. It installs them without their requirements too, which are too old for everything else."""
APART = {
    "gptqmodel==7.7.0 threadpoolctl device-smi protobuf pypcre tokenicer logbar defuser": (
        "tests/layers tests/convert/test_restore.py -k gptqmodel"
    ),
    "sdnq==0.2.3": "tests/layers/test_sdnq.py",
}
"""Packages with their tests, each in a folder and a process of its own: one patches transformers, one is older."""


def python(*arguments: str | Path, **environment: str) -> None:
    if code := subprocess.call([PYTHON, *arguments], env=os.environ | environment):
        sys.exit(code)


def install(name: str, *arguments: str | Path) -> None:
    """Once, and again whenever the requirements change."""
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True)
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + repr(arguments).encode()).hexdigest()
    if not (stamp := VENV / f"{name}-{wanted[:12]}").exists():
        print(f"Installing into {VENV}: {name}", flush=True)
        python("-m", "pip", "install", "--quiet", "--no-compile", *arguments)
        stamp.touch()


def demo(arguments: list[str]) -> None:
    install("demo", TORCH, "--editable", f"{ROOT}[demo]")
    python("-m", "loragraft", "demo", *arguments)


def lint(arguments: list[str]) -> None:
    install("dev", TORCH, "--editable", f"{ROOT}[dev]")
    os.chdir(ROOT)
    python("-m", "ruff", "check", *arguments)
    python("-m", "ruff", "format", "--check")
    python("-m", "mypy")


def test(arguments: list[str]) -> None:
    install("dev", TORCH, "--editable", f"{ROOT}[dev]")
    install("gradio", "--no-deps", *GRADIO)
    os.chdir(ROOT)
    everything = ["-q", "-n", "auto", "--maxprocesses", "8", "--dist", "loadscope"]
    python("-m", "pytest", *(arguments or everything), OMP_NUM_THREADS="1")


def apart(arguments: list[str]) -> None:
    install("dev", TORCH, "--editable", f"{ROOT}[dev]")
    os.chdir(ROOT)
    for packages, tests in APART.items():
        folder = VENV / "apart" / packages.split("==")[0]
        install(folder.name, "--no-deps", "--upgrade", "--target", folder, *packages.split())
        python("-m", "pytest", "-q", *tests.split(), *arguments, PYTHONPATH=str(folder))


def windows(arguments: list[str]) -> None:
    install("uv", "uv")  # pip can't resolve requirements for another system
    python(ROOT / "tools" / "windows.py", *arguments)


if __name__ == "__main__":
    tasks = {"demo": demo, "test": test, "lint": lint, "apart": apart, "windows": windows}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    chosen = parser.parse_args()
    tasks[chosen.task](chosen.arguments)
