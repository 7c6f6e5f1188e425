"""Run by the WebUI when it installs or updates the extension.

It installs nothing: all that loragraft needs is part of the WebUI, whose versions are not ours to change.
"""

import sys
from importlib.util import find_spec

missing = [package for package in ("torch", "safetensors", "numpy", "psutil") if find_spec(package) is None]
if missing:
    sys.exit(f"loragraft needs {', '.join(missing)}, which the WebUI's own installer provides: run that first.")
