"""`.pt`, `.pth`, `.ckpt` and `.bin` files, through torch's restricted unpickler and nothing else."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

import torch

from loragraft.files.header import MAX_TENSORS, Header, TensorInfo, check_limits, damaged, refusal

_WRAPPERS = ("state_dict", "module", "model", "lora")
_MAX_DEPTH = 4
_MAX_INFLATION = 4
_MAX_PROGRAM_BYTES = 8 << 20


def list_pickle(header: Header) -> None:
    tensors, header.others = load_pickle(header, "meta")
    header.pickled = True
    for key, tensor in sorted(tensors.items()):
        dtype, size = str(tensor.dtype).removeprefix("torch."), tensor.numel() * tensor.itemsize
        header.entries.append(TensorInfo(key, dtype, tuple(tensor.shape), size=size))
    # A view can repeat one stored number any number of times.
    claimed = sum(entry.size for entry in header.entries)
    if claimed > _MAX_INFLATION * header.stamp.size:
        raise damaged(header.path, f"damaged: it claims {claimed:,} bytes of tensors")


def load_pickle(header: Header, device: str) -> tuple[dict[str, torch.Tensor], list[str]]:
    """The tensors by key, and the keys that hold something else."""
    try:
        _check_archive(header)
        with warnings.catch_warnings(), header.path.open("rb") as file:
            warnings.simplefilter("ignore")  # about pickle protocols, which are not the user's
            content = torch.load(file, map_location=device, weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"would run code ({named[1]})" if named else "is damaged or holds more than tensors"
        if "not in the zipfile format" in str(error):
            cause = f"is not in the zip format, the only one that torch {torch.__version__} reads safely"
        raise refusal(header.path, f"a pickle that {cause}; it was not loaded: download it as safetensors") from error
    except Exception as error:  # a damaged pickle can fail in any way at all
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise damaged(header.path, f"a pickle that is cut short or damaged ({cause})") from error
    if not isinstance(content, Mapping):
        raise refusal(header.path, f"holds a {type(content).__name__}, not named tensors")
    tensors, others = _collect(header, content)
    empty = [key for key, tensor in tensors.items() if tensor.is_meta and device != "meta"]
    if empty:
        cause = f"{empty[0]!r} has no values, as it was saved from the meta device; save the loaded adapter again"
        raise refusal(header.path, cause)
    return tensors, others


def _check_archive(header: Header) -> None:
    """torch.save does not compress, so an archive that inflates a lot was made to fill memory."""
    if not zipfile.is_zipfile(header.path):
        return
    with zipfile.ZipFile(header.path) as archive:
        members = archive.infolist()
    if sum(member.file_size for member in members) > _MAX_INFLATION * header.stamp.size:
        raise ValueError(f"it unpacks to more than {_MAX_INFLATION} times its size")
    if any(m.filename.endswith("data.pkl") and m.file_size > _MAX_PROGRAM_BYTES for m in members):
        raise ValueError(f"its index is larger than {_MAX_PROGRAM_BYTES:,} bytes")


def _collect(header: Header, content: Mapping[Any, Any]) -> tuple[dict[str, torch.Tensor], list[str]]:
    tensors: dict[str, torch.Tensor] = {}
    others: list[str] = []
    pending = [("", content, 0)]
    seen = 0
    while pending and seen <= MAX_TENSORS:
        prefix, mapping, depth = pending.pop()
        seen += len(mapping)
        for name, value in mapping.items():
            key = f"{prefix}{name if isinstance(name, str | int) else type(name).__name__}"
            if isinstance(value, Mapping) and depth < _MAX_DEPTH:
                unwrap = not prefix and name in _WRAPPERS
                pending.append(("" if unwrap else f"{key}.", value, depth + 1))
            elif key not in tensors and (tensor := _as_tensor(key, value)) is not None:
                tensors[key] = tensor
            else:
                others.append(key)
    check_limits(header, seen, max(map(len, [*tensors, *others]), default=0))
    return tensors, others


def _as_tensor(key: str, value: object) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        plain = value.layout == torch.strided and not value.is_nested
        return value.detach() if plain else None
    if isinstance(value, int | float) and key.endswith(("alpha", "scale", "scalar", "on_input")):
        return torch.tensor(max(min(value, 1e300), -1e300), dtype=torch.float64, device="cpu")
    return None
