"""A stand-in for SD.Next: its module names, start-up order, HTTP API and quirks, around a real pipeline.

It takes the same command line as the real launch.py, so that one harness starts either.
"""

import importlib.util
import logging
import sys
import threading

import scripts.xyz.xyz_grid_classes  # noqa: F401  (a built-in script: loaded before extensions)
from modules.api.api import Api
from modules.logger import log
from modules.lora import extra_networks_lora, lora_load

from modules import extra_networks, paths, script_callbacks, sd_models, shared, ui


def load_scripts():
    """Run each extension's scripts by path; they stay out of sys.modules."""
    for script in sorted(paths.extensions_dir.glob("*/scripts/*.py")):
        sys.path.insert(0, str(script.parent.parent))
        spec = importlib.util.spec_from_file_location(script.name, script)
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
        sys.path.pop(0)


def main():
    lora_load.list_available_networks()
    load_scripts()
    extra_networks.register_extra_network(extra_networks_lora.ExtraNetworkLora())
    script_callbacks.fire("before_ui")
    script_callbacks.fire("ui_settings")
    demo = ui.create_ui().queue(concurrency_count=8)
    app, url, _ = demo.launch(
        server_name=shared.cmd_opts.server_name,
        server_port=shared.cmd_opts.port,
        auth=tuple(shared.cmd_opts.auth.split(":")),
        allowed_paths=[str(path.resolve()) for path in paths.extensions_dir.iterdir()],
        prevent_thread_lock=True,
        show_api=False,
        quiet=True,
    )
    shared.api = Api(app)
    script_callbacks.fire("app_started", demo, app)
    if shared.opts.sd_checkpoint_autoload:
        sd_models.reload_model_weights()
    for name in list(logging.root.manager.loggerDict):
        logging.getLogger(name).handlers = log.handlers
    log.info(f"Startup time: ready at {url}")
    threading.Event().wait()


if __name__ == "__main__":
    main()
