from pathlib import Path
from types import SimpleNamespace

from modules import paths

checkpoints_list = {
    f"Diffusers/{folder.name}": SimpleNamespace(filename=str(folder), path=str(folder), hash=None)
    for folder in sorted(Path(paths.models_path, "Diffusers").iterdir())
}
