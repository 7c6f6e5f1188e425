from pathlib import Path
from types import SimpleNamespace

from modules import paths

checkpoints_list = {}


def list_models():
    checkpoints_list.clear()
    for folder in sorted(Path(paths.models_path, "Diffusers").iterdir()):
        name = f"Diffusers/{folder.name}"
        checkpoints_list[name] = SimpleNamespace(name=name, filename=str(folder), path=str(folder), hash=None)


list_models()
