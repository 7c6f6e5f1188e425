"""The extension's files, and its options. The options are public: what is pinned here must keep working."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import loragraft
from loragraft.hosts.sdnext.options import OPTIONS, validate
from tests.webui.harness import ROOT


def test_the_options_are_pinned():
    assert {option.key: (option.default, option.choices) for option in OPTIONS} == {
        "loragraft_enabled": (True, ("True", "False")),
        "loragraft_mode": ("auto", ("auto", "exact", "svd")),
        "loragraft_route": ("auto", ("auto", "fold", "branch")),
        "loragraft_rank": (256, None),
        "loragraft_keep": (0.95, None),
        "loragraft_accelerate": (False, ("True", "False")),
        "loragraft_calibration": ("covariance", ("covariance", "rms", "off")),
        "loragraft_capture": (True, ("True", "False")),
    }


@pytest.mark.parametrize(
    ("name", "given", "value", "warned"),
    [
        ("rank", "64", 64, False),
        ("rank", 64.0, 64, False),
        ("rank", -5, 1, True),
        ("rank", float("inf"), 2048, True),
        ("rank", float("nan"), 256, True),
        ("keep", "0.90", 0.9, False),
        ("keep", 1, 1.0, False),
        ("keep", 95, 1.0, True),
        ("keep", "most", 0.95, True),
        ("mode", " SVD", "svd", False),
        ("route", None, "auto", True),
        ("capture", "false", False, False),
        ("capture", 0, False, False),
        ("capture", "perhaps", True, True),
    ],
)
def test_values_are_validated(tmp_path, name, given, value, warned):
    choices = validate({f"loragraft_{name}": given}, tmp_path)
    assert (getattr(choices.settings, name), bool(choices.warnings)) == (value, warned)


@settings(derandomize=True, deadline=None, database=None)
@given(st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.lists(st.text())))
def test_no_value_breaks_a_request(value):
    assert 1 <= validate({option.key: value for option in OPTIONS}, ROOT).settings.rank <= 2048


def test_the_manifest_agrees_with_the_package():
    manifest = json.loads((ROOT / "extension.json").read_text(encoding="utf-8"))
    assert (manifest["name"], manifest["version"]) == ("loragraft", loragraft.__version__)


def test_it_stands_down_with_one_message_in_forge_or_a1111(tmp_path):
    """They have `script_callbacks`, and none of SD.Next's own modules."""
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules" / "script_callbacks.py").write_text("def on_before_ui(callback): callback()")
    script = f"import runpy; runpy.run_path({str(ROOT / 'scripts' / 'loragraft_extension.py')!r})"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 0 and line.startswith("loragraft: standing down") and "Forge" in line


def test_the_installer_only_checks():
    assert subprocess.run([sys.executable, "install.py"], cwd=ROOT).returncode == 0
    bare = subprocess.run([sys.executable, "-I", "-S", "install.py"], cwd=ROOT, capture_output=True, text=True)
    assert bare.returncode == 1 and "needs torch" in bare.stderr
