"""The repository as a pack of custom nodes."""

import shutil
import subprocess
import sys

import loragraft
from tests.comfyui.harness import ROOT


def test_a_clone_named_as_the_package_does_not_shadow_it(tmp_path):
    clone = tmp_path / "loragraft"
    shutil.copytree(ROOT / "modules", clone / "modules", ignore=shutil.ignore_patterns("demo"))
    shutil.copy(ROOT / "__init__.py", clone)
    code = "import loragraft.settings; print(loragraft.Use.__module__, loragraft.__file__)"
    printed = subprocess.check_output([sys.executable, "-E", "-c", code], cwd=tmp_path, text=True)
    assert printed.strip() == f"loragraft.settings {clone / 'modules' / 'loragraft' / '__init__.py'}"


def test_the_version_is_spelled_out_for_comfyui_which_reads_a_dynamic_one_as_1():
    assert f'version = "{loragraft.__version__}"' in (ROOT / "pyproject.toml").read_text().splitlines()
