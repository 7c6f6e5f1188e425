"""The calibration file: versioned safetensors, checked when read."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from loragraft.calibration.statistics import COLUMNS, Calibration, Statistic
from loragraft.files.atomic import write_atomically

FORMAT, VERSION = "loragraft-calibration", 2
MAX_COUNT = 2**53


class CalibrationError(ValueError):
    """A calibration file that can't be used. The message names the file and the cause."""


class ForeignFileError(CalibrationError):
    """The file may be perfectly good: it is from a newer version, or we may not read it."""


class PassingReadError(CalibrationError):
    """The file may be perfectly good, and a later try may read it: there was no memory for it now."""


def write(calibration: Calibration, path: Path, labels: Mapping[str, str] | None = None) -> None:
    """Whatever happens, `path` is afterwards the whole old file or the whole new one. Raises OSError.

    `labels` go into the header, to tell which model it is for.
    """
    tensors = {}
    for index, (_, statistic) in enumerate(calibration.groups):
        for name, tensor in (("rms", statistic.rms), ("codes", statistic.codes), ("scales", statistic.scales)):
            if tensor is not None:
                tensors[f"{index}.{name}"] = tensor.contiguous()
    groups = [{"layers": keys, "tokens": each.tokens, "samples": each.samples} for keys, each in calibration.groups]
    metadata = {name: str(getattr(calibration, name)) for name in ("id", "checkpoint", "forwards", "task", "position")}
    metadata |= {"format": FORMAT, "version": str(VERSION), "groups": json.dumps(groups)}
    metadata |= {"adapters": json.dumps(sorted(calibration.adapters)), "provisional": str(calibration.provisional)}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, tensors, {**(labels or {}), **metadata})


def read(path: Path) -> Calibration:
    """The file is neither open nor mapped afterwards."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise CalibrationError(f"{path} is not a calibration file")
            if int(metadata["version"]) > VERSION:
                raise ForeignFileError(f"{path} was written by a newer version of loragraft")
            names = set(file.keys())

            def take(name: str) -> Tensor | None:
                return file.get_tensor(name).clone() if name in names else None

            calibration = _parsed(metadata, take)
    except CalibrationError:
        raise
    except OSError as error:
        raise ForeignFileError(f"{path} can't be read: {error}") from error
    except (SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise CalibrationError(f"{path} is damaged: {error}") from error
    except (MemoryError, RuntimeError) as error:  # torch says so when it can't allocate or map
        raise PassingReadError(f"{path} can't be read now: {str(error) or 'out of memory'}") from error
    return calibration


def _parsed(metadata: dict[str, str], take: Callable[[str], Tensor | None]) -> Calibration:
    statistics = {}
    for index, group in enumerate(json.loads(metadata["groups"])):
        tensors = (take(f"{index}.{name}") for name in ("rms", "codes", "scales"))
        statistic = _checked(group["tokens"], group["samples"], *tensors)
        statistics.update(dict.fromkeys(map(str, group["layers"]), statistic))
    forwards, position = int(metadata["forwards"]), int(metadata["position"])
    if not statistics or not 0 <= forwards < MAX_COUNT or not 0 <= position < MAX_COUNT:
        raise ValueError("its counts are impossible")
    # Version 1 didn't record what was on. Its files stay final, as they were.
    adapters = frozenset(map(str, json.loads(metadata.get("adapters", "[]"))))
    provisional = metadata.get("provisional") == "True"
    task = metadata["task"]
    calibration = Calibration(metadata["checkpoint"], statistics, forwards, task, position, adapters, provisional)
    if calibration.id != metadata["id"]:
        raise ValueError("its contents don't match its id")
    return calibration


def _checked(tokens: int, samples: int, rms: Tensor | None, codes: Tensor | None, scales: Tensor | None) -> Statistic:
    if not all(type(count) is int and 0 < count < MAX_COUNT for count in (tokens, samples)):
        raise ValueError("a token count is impossible")
    if rms is None or not _is_magnitudes(rms, 1e20):
        raise ValueError("a layer's RMS is missing or not finite")
    if codes is None and scales is None:
        return Statistic(tokens, samples, rms)
    if codes is None or scales is None or not _is_magnitudes(scales, 1) or len(scales) > COLUMNS:
        raise ValueError("a layer's sketch is incomplete or not finite")
    if codes.dtype != torch.int8 or codes.shape != (len(rms), len(scales)):
        raise ValueError("a layer's sketch has the wrong shape")
    return Statistic(tokens, samples, rms, codes, scales)


def _is_magnitudes(vector: Tensor, limit: float) -> bool:
    if vector.dtype != torch.float32 or vector.ndim != 1 or not len(vector):
        return False
    return bool(((vector >= 0) & (vector <= limit)).all())
