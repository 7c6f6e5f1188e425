"""The dispatcher: inspects signatures, calls with an empty list when there is no tag, swallows exceptions."""

import inspect
import re

from modules.logger import log

from modules import shared

TAG = re.compile(r"<lora:([^>]+)>")
extra_network_registry = {}


class ExtraNetworkParams:
    def __init__(self, items):
        self.items = items
        self.named = dict(item.split("=") for item in items if item.count("=") == 1)
        self.positional = [item for item in items if item.count("=") != 1]


def register_extra_network(network):
    extra_network_registry[network.name] = network


def split_tags(prompt):
    return TAG.sub("", prompt), [ExtraNetworkParams(tag.split(":")) for tag in TAG.findall(prompt)]


def activate_filtered(p, tags):
    exclude = [] if shared.opts.lora_apply_te else ["text_encoder", "text_encoder_2", "text_encoder_3"]
    for network in extra_network_registry.values():
        takes_filters = {"include", "exclude"} <= set(inspect.signature(network.activate).parameters)
        try:
            network.activate(p, tags, step=0, **({"include": [], "exclude": exclude} if takes_filters else {}))
        except Exception:
            log.exception("Activating network")


def deactivate(p):
    for network in extra_network_registry.values():
        network.deactivate(p, force=shared.opts.lora_force_reload)
