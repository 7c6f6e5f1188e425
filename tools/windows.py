"""Runs pytest in Windows' Python with Windows' wheels, under Wine. Start it with `python tools/run.py windows`.

Needs micromamba, and Debian's wine, wine64 and binutils-mingw-w64-x86-64.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / ".venv" / "windows"
PYTHON = FOLDER / "python"
PROGRAMS = ("micromamba", "wine", "x86_64-w64-mingw32-ld")
PACKAGES = ("torch==2.13.0", "pytest", "hypothesis", "peft", "lycoris-lora")
TESTS = (
    "tests/test_windows.py",
    *(f"tests/adapters/test_{name}.py" for name in ("bad_input", "odd_files", "inspect", "threads")),
    *(f"tests/calibration/test_{name}.py" for name in ("files", "store", "background", "command")),
    *(f"tests/convert/test_{name}.py" for name in ("export", "formats", "restore", "merge", "extract", "commands")),
    *(f"tests/demo/test_{name}.py" for name in ("tags", "generate", "models")),
    "--deselect=tests/convert/test_restore.py::test_every_quantizer",  # of the quantizers, only SDNQ and GGUF are here
)
ENVIRONMENT = {
    "WINEPREFIX": str(FOLDER / "prefix"),
    "WINEDEBUG": "-all",
    # Microsoft's C runtime, which comes with Python: Wine 8's lacks functions that numpy calls. No Mono, no Gecko.
    "WINEDLLOVERRIDES": "ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;mscoree,mshtml=",
    "KMP_AFFINITY": "disabled",  # torch's OpenMP aborts when it asks Wine for the processors' layout
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": "Z:" + str(ROOT / "modules"),
}


def call(*command: str | Path) -> None:
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | ENVIRONMENT, stdin=subprocess.DEVNULL)


def install() -> None:
    if not (PYTHON / "python.exe").exists():
        call("micromamba", "create", "-qy", "-p", PYTHON, "--platform", "win-64", "-c", "conda-forge", "python=3.11")
        add_random_numbers()
        call("wine", "winecfg", "-v", "win10")
    target = ("--target", PYTHON / "Lib" / "site-packages", "--python-platform", "windows", "--python-version", "3.11")
    wanted = ("--requirements", "pyproject.toml", "--extra", "demo", *PACKAGES)
    call(sys.executable, "-m", "uv", "pip", "install", "--quiet", "--only-binary", ":all:", *target, *wanted)


def add_random_numbers() -> None:
    """Wheels written in Rust import `ProcessPrng`, which Wine 8 lacks. This DLL forwards it to `RtlGenRandom`."""
    exports, empty = FOLDER / "exports.def", FOLDER / "empty.o"
    exports.write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    call("x86_64-w64-mingw32-as", os.devnull, "-o", empty)
    call("x86_64-w64-mingw32-ld", "--shared", "--entry", "0", exports, empty, "-o", PYTHON / "bcryptprimitives.dll")


def main(arguments: list[str]) -> int:
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        sys.exit(f"{', '.join(missing)} not found. {__doc__.splitlines()[-1]}")
    install()
    command = ["wine", PYTHON / "python.exe", "-m", "pytest", "-q", "-p", "no:cacheprovider", *(arguments or TESTS)]
    # Through a pipe: Windows' Python fails at its start where Wine hands it a file or a socket as its output.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | ENVIRONMENT, **pipes) as tests:
        shutil.copyfileobj(tests.stdout.raw, sys.stdout.buffer)
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
