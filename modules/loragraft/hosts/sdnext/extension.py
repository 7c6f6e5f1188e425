"""Plugs loragraft into the WebUI's callbacks, or stands down if the WebUI is not built as we expect."""

from __future__ import annotations

from loragraft.hosts.sdnext import notices
from modules import script_callbacks


def register() -> None:
    """Called as scripts load, when the WebUI's `lora` network is not registered yet."""
    script_callbacks.on_before_ui(_start)


def _start() -> None:
    try:  # importing is part of the check: these modules name what they need of the WebUI
        from loragraft.hosts.sdnext import api, builtin, parameters, preferences, tab
        from loragraft.hosts.sdnext.jobs import Jobs
        from loragraft.hosts.sdnext.network import Network
        from modules import extra_networks

        network = Network(builtin.find())
        network.session.detach_on_unload()
    except (ImportError, AttributeError, TypeError) as error:
        notices.warn(
            f"standing down, as this WebUI differs from those it knows: {error}. "
            "The WebUI's own LoRA support stays in charge. Look for an update of loragraft."
        )
        return
    jobs = Jobs(network)
    notices.relay_library_log()
    preferences.add_to_pasting()
    preferences.add_grid_axes()
    extra_networks.register_extra_network(network)
    script_callbacks.on_ui_settings(preferences.add_to_panel)
    script_callbacks.on_ui_tabs(lambda: [(tab.build(jobs), "loragraft", "loragraft")])
    script_callbacks.on_app_started(lambda _demo, _app: api.add_routes(network, jobs))
    script_callbacks.on_model_loaded(lambda _pipe: network.attach_to_loaded_model())
    script_callbacks.on_after_process(lambda _p: network.end_schedules())  # the one call that an interrupt spares
    script_callbacks.on_infotext_pasted(lambda _, fields: parameters.complete(fields, network.session.calibration_id))
