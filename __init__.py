"""ComfyUI's entry point, for a clone of this repository in `custom_nodes`. The package is loaded by path."""

import importlib.util
import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent / "modules" / "loragraft"

# In a folder named `loragraft`, Python may import this file under the package's name. It then makes way.
if __name__ == "loragraft" or "loragraft" not in sys.modules:
    _spec = importlib.util.spec_from_file_location("loragraft", _PACKAGE / "__init__.py")
    assert _spec is not None and _spec.loader is not None
    sys.modules["loragraft"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["loragraft"])

if "folder_paths" in sys.modules:  # only ComfyUI has it; pytest imports this file too
    from loragraft.hosts.comfyui.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS, WEB_DIRECTORY

    __all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "WEB_DIRECTORY"]
