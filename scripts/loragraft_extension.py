"""The WebUI's entry point. The package is loaded by path because the WebUI has a `modules` package of its own."""

import importlib.util
import sys
from pathlib import Path

if "loragraft" not in sys.modules:
    source = Path(__file__).resolve().parents[1] / "modules" / "loragraft" / "__init__.py"
    spec = importlib.util.spec_from_file_location("loragraft", source)
    assert spec is not None and spec.loader is not None
    sys.modules["loragraft"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["loragraft"])

importlib.import_module("loragraft.hosts.sdnext.extension").register()
