"""Adapters on the Hugging Face hub, named "hf://owner/repo[@revision][/file]"."""

import glob
import os
import re
from functools import cache
from pathlib import Path, PurePosixPath

from loragraft.errors import AdapterError
from loragraft.files.header import PEFT_FILES
from loragraft.files.suffixes import ADAPTER_SUFFIXES

SCHEME = "hf://"
_ADDRESS = re.compile(r"(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>[^/]+))?(/(?P<file>.*))?")


def local_path(source: str) -> Path:
    """The path that a caller means by `source`. One on the hub is downloaded into the hub's cache."""
    if not source.startswith(SCHEME):
        return Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises on a file named "~a")
    if not _download(source).exists():  # the cache was cleared since
        _download.cache_clear()
    return _download(source)


@cache
def _download(source: str) -> Path:
    """Cached, so that a change of strength doesn't wait for the network."""
    address = _ADDRESS.fullmatch(source.removeprefix(SCHEME))
    if address is None:
        raise AdapterError(f"{source}: write {SCHEME}owner/repo, or {SCHEME}owner/repo/file")
    repo, revision = address["repo"], address["revision"]
    try:
        from huggingface_hub import snapshot_download

        file = PurePosixPath(address["file"] or _only_adapter(source, _list_files(repo, revision)))
        wanted = [glob.escape(str(each)) for each in (file, file.parent / "adapter_config.json")]
        path = Path(snapshot_download(repo, revision=revision, allow_patterns=wanted), file)
    except ImportError as error:
        raise AdapterError(f"{source}: downloading needs the package huggingface_hub; install it") from error
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise AdapterError(f"{source}: can't be downloaded ({cause}); check the name, and `hf auth login`") from error
    if not path.is_file():
        raise AdapterError(f"{source}: the repository has no such file; check the name")
    return path


def _list_files(repo: str, revision: str | None) -> list[str]:
    from huggingface_hub import constants, list_repo_files, snapshot_download

    if not constants.HF_HUB_OFFLINE:
        return list(list_repo_files(repo, revision=revision))
    folder = Path(snapshot_download(repo, revision=revision, allow_patterns=[]))
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*")]


def _only_adapter(source: str, files: list[str]) -> str:
    """The file under one of PEFT's and diffusers' usual names, or else the only one that could be an adapter."""
    usual = [name for name in PEFT_FILES if name in files][:1]
    safetensors = [name for name in files if name.lower().endswith(".safetensors")]
    found = usual or safetensors or [name for name in files if name.lower().endswith(ADAPTER_SUFFIXES)]
    if not found:
        raise AdapterError(f"{source}: the repository has no adapter file; check the name")
    if len(found) > 1:
        example = f"{source.rstrip('/')}/{min(found)}"
        raise AdapterError(f"{source}: the repository has {len(found)} such files; name one, as in {example}")
    return found[0]
