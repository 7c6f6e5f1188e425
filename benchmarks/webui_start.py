"""What the extension adds to a WebUI's start: CPU time in its script and in each of its callbacks.

    [SDNEXT_DIR=~/sdnext] python -m benchmarks.webui_start

Without SDNEXT_DIR it runs on the tests' stand-in. This file is also the extension that does the timing.
"""

import os
import re
import runpy
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

EVENTS = ("on_before_ui", "on_ui_settings", "on_ui_tabs", "on_app_started", "on_model_loaded")


def time_the_extension(script: str) -> None:
    """In the WebUI's process."""
    from modules.logger import log

    from modules import script_callbacks

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            started = time.thread_time()
            result = function(*arguments)
            log.info(f"timed {name} {time.thread_time() - started:.4f}")
            return result

        return run

    def timing(event: str, add: Callable[..., None]) -> Callable[..., None]:
        return lambda callback: add(timed(event, callback) if "loragraft" in callback.__module__ else callback)

    for event in EVENTS:
        setattr(script_callbacks, event, timing(event, getattr(script_callbacks, event)))
    timed("script", runpy.run_path)(script)


def main() -> None:
    from tests.webui.harness import ROOT, WebUI

    os.environ["TIMED_SCRIPT"] = str(ROOT / "scripts" / "loragraft_extension.py")
    with tempfile.TemporaryDirectory() as data:
        webui = WebUI(Path(data), real="SDNEXT_DIR" in os.environ)
        shutil.copy(__file__, webui.data / "extensions" / "probe" / "scripts")
        try:
            webui.start(loragraft_capture=True)
        finally:
            webui.stop()
        seconds = {name: float(value) for name, value in re.findall(r"timed (\w+) ([\d.]+)", webui.log())}
    loading = seconds.pop("on_model_loaded")
    for name, value in [*seconds.items(), ("start, in all", sum(seconds.values())), ("first model load", loading)]:
        print(f"{name:18}{value:7.3f} s")


if __name__ == "__main__":
    main()
else:
    time_the_extension(os.environ["TIMED_SCRIPT"])
