from pathlib import Path

from modules.shared import cmd_opts

models_path = str(Path(cmd_opts.data_dir, "models"))
extensions_dir = Path(cmd_opts.data_dir, "extensions")
