from pathlib import Path

base = Path()
models_dir = ""


def get_output_directory():
    return str(base / "output")


def get_folder_paths(kind):
    return [str(base / "models" / kind), str(base / "output" / kind)]


def get_filename_list(kind):
    folders = map(Path, get_folder_paths(kind))
    return sorted(str(path.relative_to(folder)) for folder in folders for path in folder.rglob("*.safetensors"))


def get_full_path(kind, name):
    return next((str(path) for folder in get_folder_paths(kind) if (path := Path(folder, name)).is_file()), None)


def get_save_image_path(prefix, output):
    stem = Path(output, prefix).resolve()
    if not stem.is_relative_to(Path(output).resolve()):
        raise Exception("that is outside the output folder")
    stem.parent.mkdir(parents=True, exist_ok=True)
    return str(stem.parent), stem.name, 1 + len(list(stem.parent.glob(f"{stem.name}_*"))), "", prefix
