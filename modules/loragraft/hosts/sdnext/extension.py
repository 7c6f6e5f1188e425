"""Plugs loragraft into the WebUI's callbacks, or stands down if the WebUI is not built as we expect.

It imports only what Forge and A1111 have too, so that there it gets as far as saying so.
"""

from __future__ import annotations

import logging

from modules import script_callbacks


def register() -> None:
    """Called as scripts load, when the WebUI's `lora` network is not registered yet."""
    script_callbacks.on_before_ui(_start)


def _start() -> None:
    try:  # importing is part of the check: these modules name what they need of the WebUI
        from loragraft.hosts.sdnext import api, builtin, notices, parameters, preferences, tab
        from loragraft.hosts.sdnext.conversions import Conversions
        from loragraft.hosts.sdnext.network import Network
        from loragraft.hosts.sdnext.tasks import Tasks
        from modules import extra_networks

        network = Network(builtin.find())
        network.session.detach_on_unload()
    except (ImportError, AttributeError, TypeError) as error:
        logging.getLogger("sd").warning(  # SD.Next's own logger; elsewhere, one that prints
            f"loragraft: standing down, as this WebUI is no SD.Next that it knows: {error}. The WebUI's own LoRA "
            "support stays in charge. In SD.Next, update loragraft; in Forge or A1111, remove it."
        )
        return
    tasks = Tasks(network)
    notices.relay_library_log()
    preferences.add_to_pasting()
    preferences.add_grid_axes()
    extra_networks.register_extra_network(network)
    script_callbacks.on_ui_settings(preferences.add_to_panel)
    script_callbacks.on_ui_tabs(lambda: [(tab.build(tasks, Conversions(network)), "loragraft", "loragraft")])
    script_callbacks.on_app_started(lambda _demo, _app: api.add_routes(network, tasks))
    script_callbacks.on_model_loaded(lambda _pipe: network.session.adopt_loaded_model(preferences.read()))
    script_callbacks.on_after_process(lambda _p: network.end_schedules())  # the one call that an interrupt spares
    script_callbacks.on_infotext_pasted(lambda _, fields: parameters.complete(fields, network.session))
