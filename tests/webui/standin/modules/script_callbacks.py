from collections import defaultdict

from modules.logger import log

callbacks = defaultdict(list)


def fire(event, *args):
    results = []
    for callback in callbacks[event][:: -1 if event == "before_ui" else 1]:
        try:
            results.append(callback(*args))
        except Exception:
            log.exception(f"Callback: {event}")
    return results


on_before_ui = callbacks["before_ui"].append
on_ui_settings = callbacks["ui_settings"].append
on_ui_tabs = callbacks["ui_tabs"].append
on_app_started = callbacks["app_started"].append
on_model_loaded = callbacks["model_loaded"].append
on_after_process = callbacks["after_process"].append
on_infotext_pasted = callbacks["infotext_pasted"].append
