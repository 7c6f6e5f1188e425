"""Install loragraft from a built wheel and from a git URL, and run its demo outside the checkout.

Run it with a Python that has the `demo` extra's requirements: both installs borrow them rather than fetch torch again.
The git URL is this checkout's last commit.
"""

from __future__ import annotations

import os
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def check(requirement: str, home: Path) -> None:
    venv.create(home)
    paths = sysconfig.get_paths("venv", vars={"base": str(home), "platbase": str(home)})
    scripts = Path(paths["scripts"])
    python = scripts / ("python.exe" if os.name == "nt" else "python")
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", requirement]
    subprocess.run(pip, check=True)
    # A folder added this way has its own .pth files unread, so the checkout's editable install stays out of sight.
    (Path(paths["purelib"]) / "borrowed.pth").write_text("\n".join(site.getsitepackages()), encoding="utf-8")
    where = subprocess.check_output([python, "-c", "import loragraft; print(loragraft.__file__)"], cwd=home, text=True)
    if home.resolve() not in Path(where.strip()).resolve().parents:
        sys.exit(f"{requirement}: loragraft was imported from {where.strip()}")
    subprocess.run([scripts / "loragraft", "demo", "--out", "sheet"], cwd=home, check=True)
    if not list((home / "sheet").glob("*.png")):
        sys.exit(f"{requirement}: the demo wrote no picture")
    print(f"The demo runs from {requirement}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        subprocess.run([sys.executable, "-m", "build", "--quiet", "--outdir", folder, ROOT], check=True)
        check(str(next(folder.glob("*.whl"))), folder / "from-wheel")
        check(f"git+{ROOT.as_uri()}", folder / "from-git")
