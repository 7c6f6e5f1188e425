from pathlib import Path

from modules import paths

unet_dict = {}


def refresh_unet_list():
    unet_dict.clear()
    unet_dict.update({file.stem: str(file) for file in Path(paths.models_path, "UNET").rglob("*.safetensors")})
