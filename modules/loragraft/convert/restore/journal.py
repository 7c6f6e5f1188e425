"""The layers that an unfinished restore has done, kept beside its output so that the next run goes on from there."""

from __future__ import annotations

import hashlib
import re
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from loragraft.convert.lora_file import LayerFactors, full_name, stored_dtype
from loragraft.deltas import Site
from loragraft.errors import AdapterError
from loragraft.files.atomic import is_temporary, write_atomically
from loragraft.files.header import read_header
from loragraft.files.tensors import TensorReader
from loragraft.layers.discovery import LayerSite

FORMAT, VERSION = "restore-layer", 1
_LAYER_FILE = re.compile(r"[0-9a-f]{32}\.layer")


class ResumeJournal:
    """The folder in which a `Restoration` saves each finished layer, and from which a later one resumes.

    Each layer is a safetensors file, under a suffix that no WebUI lists as a LoRA.
    `run` stands for the reference and the calibration. A layer made from others, at another rank or for other codes is
    not taken up. SDNQ's own SVD is random, so a model that is quantized on load has other codes every time.
    """

    def __init__(self, output: Path, run: str) -> None:
        self.folder = output.with_name(f"{output.name}.partial")
        self._run = run

    def load(self, site: LayerSite, rank: int, sample: Tensor) -> LayerFactors | None:
        """None for a layer that is still to do, which includes one whose file is damaged or of another version."""
        try:
            header = read_header(self._path(site, rank))
            fields, tensors = header.metadata, TensorReader(header).read(header.entries)
            up, down = tensors["up"], tensors["down"]
            fits = (len(up), down.shape[1]) == site.size and up.shape[1] == len(down) and up.dtype == stored_dtype(site)
            if not fits or (fields["loragraft.format"], fields["loragraft.version"]) != (FORMAT, str(VERSION)):
                return None
            if not torch.allclose(tensors["sample"], sample, rtol=1e-3):
                return None
            retained = float(fields["retained"])
            return LayerFactors(site, up, down, None, fields["exact"] == "True", retained, fields["weighting"] or None)
        except (AdapterError, LookupError, ValueError, RuntimeError):
            return None

    def save(self, layer: LayerFactors, rank: int, sample: Tensor) -> None:
        self.folder.mkdir(exist_ok=True)
        fields = {"layer": full_name(layer.site), "exact": str(layer.exact), "retained": repr(layer.retained)}
        fields |= {"weighting": layer.weighting or "", "loragraft.format": FORMAT, "loragraft.version": str(VERSION)}
        tensors = {"up": layer.up.contiguous(), "down": layer.down.contiguous(), "sample": sample}
        write_atomically(self._path(layer.site, rank), tensors, fields)

    def forget(self, site: LayerSite, rank: int) -> None:
        with suppress(OSError):
            self._path(site, rank).unlink(missing_ok=True)
            self.folder.rmdir()

    def clear(self) -> None:
        """Remove every run's layers, and nothing else that may have been put there."""
        with suppress(OSError):
            for file in self.folder.iterdir():
                if _LAYER_FILE.fullmatch(file.name) or is_temporary(file):
                    file.unlink()
            self.folder.rmdir()

    def _path(self, site: Site, rank: int) -> Path:
        name = hashlib.sha256(ascii((self._run, full_name(site), rank)).encode()).hexdigest()[:32]
        return self.folder / f"{name}.layer"


def sample_of(weight: Tensor) -> Tensor:
    """A few entries of a quantized weight, by which the journal knows it again."""
    return weight.diagonal()[:256].cpu().clone(memory_format=torch.contiguous_format)
