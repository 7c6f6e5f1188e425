"""`.pt`, `.pth`, `.ckpt` and `.bin` files, through torch's restricted unpickler and nothing else."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping

import torch

from loragraft.files.header import Header, damaged, refusal
from loragraft.files.state_dicts import collect, listing, refuse_without_values

_MAX_INFLATION = 4
_MAX_PROGRAM_BYTES = 8 << 20


def list_pickle(header: Header) -> None:
    tensors, header.others = load_pickle(header, "meta")
    header.pickled = True
    header.entries = listing(tensors)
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
    tensors, others = collect(header, content)
    if device != "meta":
        refuse_without_values(header, tensors)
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
