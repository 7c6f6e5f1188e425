"""`<lora:name:strength>` tags in a prompt, and the files that they name."""

from __future__ import annotations

import difflib
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from loragraft import AdapterError

TAG = re.compile(r"<lora:([^<>]*)>", re.IGNORECASE)
SUFFIXES = (".safetensors", ".pt", ".ckpt", ".bin")


def split(prompt: str) -> tuple[str, dict[str, float]]:
    """The prompt without its tags, and the strength of each name. A repeated name's strengths add up."""
    strengths: dict[str, float] = {}
    for tag in TAG.finditer(prompt):
        name, _, text = (part.strip() for part in tag[1].partition(":"))
        try:
            strength = float(text or 1)
        except ValueError:
            strength = math.nan
        if not name or not math.isfinite(strength):
            raise ValueError(f"{tag[0]!r} is not <lora:name> or <lora:name:strength> with a finite number")
        strengths[name] = strengths.get(name, 0.0) + strength
    text = " ".join(TAG.sub(" ", prompt).split())
    if "<lora:" in text.lower():
        raise ValueError(f"a <lora: tag is not closed in {text!r}")
    return text, strengths


def request(strengths: dict[str, float], folders: Sequence[Path]) -> dict[Path, float]:
    """What to pass to `apply`. A name is looked up among the folders' adapters, in order; it is never a path."""
    for folder in folders:
        if not folder.is_dir():
            raise NotADirectoryError(f"{str(folder)!r}: no such folder")
    listings = [(folder, sorted(_adapters(folder))) for folder in folders if strengths]
    found: dict[Path, float] = {}
    for name, strength in strengths.items():
        path = _find(name, listings)
        found[path] = found.get(path, 0.0) + strength
    return found


def _find(name: str, listings: Sequence[tuple[Path, list[Path]]]) -> Path:
    wanted = name.replace("\\", "/")
    for folder, paths in listings:
        matches = [path for path in paths if wanted in (_bare(path).as_posix(), path.as_posix())]
        matches = matches or [path for path in paths if wanted in (_bare(path).name, path.name)]
        if len(matches) > 1:
            raise AdapterError(f"{name!r} could be {' or '.join(repr(path.as_posix()) for path in matches)}")
        if matches:
            return folder / matches[0]
    where = " or ".join(repr(str(folder)) for folder, _ in listings) or "any folder; give --lora-dir"
    close = difflib.get_close_matches(name, [_bare(path).name for _, paths in listings for path in paths], 1)
    raise AdapterError(f"no adapter {name!r} in {where}" + "".join(f"; did you mean {each!r}?" for each in close))


def _adapters(folder: Path) -> Iterator[Path]:
    """Adapter files and PEFT folders, relative to `folder`."""
    seen = set()
    for root, subfolders, files in os.walk(folder, followlinks=True):
        subfolders.sort()
        here = Path(root)
        if here.resolve() in seen:  # a link back to a parent
            subfolders.clear()
            continue
        seen.add(here.resolve())
        if "adapter_config.json" in files and here != folder:
            yield here.relative_to(folder)
        yield from (here.relative_to(folder) / file for file in files if file.lower().endswith(SUFFIXES))


def _bare(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in SUFFIXES else path
