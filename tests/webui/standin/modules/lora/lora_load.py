from pathlib import Path

from modules.lora.network import NetworkOnDisk

from modules import shared

available_networks = {}
available_network_aliases = {}


def list_available_networks():
    available_networks.clear()
    available_network_aliases.clear()
    for path in sorted(Path(shared.cmd_opts.lora_dir).rglob("*.safetensors")):
        entry = NetworkOnDisk(path.stem.replace(".", "_"), str(path))
        available_networks[entry.name] = entry
        relative = path.relative_to(shared.cmd_opts.lora_dir).with_suffix("").as_posix()
        available_network_aliases.update(dict.fromkeys((entry.name, path.stem, relative), entry))


def gather_networks(names):
    if not set(names) <= set(available_network_aliases):
        list_available_networks()
    return [available_network_aliases.get(name) for name in names]
