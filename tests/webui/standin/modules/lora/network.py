import hashlib
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open


class NetworkOnDisk:
    def __init__(self, name, filename):
        self.name, self.filename, self.shorthash = name, filename, ""
        try:
            with safe_open(filename, "pt") as file:
                self.metadata = file.metadata() or {}
        except SafetensorError:
            self.metadata = {}

    def read_hash(self):
        self.shorthash = hashlib.sha256(Path(self.filename).read_bytes()).hexdigest()[:8]


@dataclass
class Network:
    name: str
    network_on_disk: NetworkOnDisk
