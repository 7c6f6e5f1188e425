"""The machine's main memory, in which prepared adapters rest beside an offloaded model."""

from __future__ import annotations

import ctypes
import platform

import psutil


def available_bytes() -> int:
    """What programs can still take without swapping."""
    return psutil.virtual_memory().available


def return_freed_memory() -> None:
    """Hand the memory of dropped adapters back to the system.

    glibc puts tensors of up to 32 MB on its heaps, and by itself returns only what lies above the last block in use.
    A quarter to a third of a file then stays resident. Windows and macOS return such blocks as they are freed.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
