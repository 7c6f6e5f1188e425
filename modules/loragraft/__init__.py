"""Any adapter on any quantized layer, without touching its codes."""

import logging
import os
from typing import TYPE_CHECKING, Any

from loragraft.errors import AdapterError, printable
from loragraft.host import DiffusersHost
from loragraft.report import Report
from loragraft.settings import Settings, Use

if TYPE_CHECKING:
    from loragraft.graft import Graft

__version__ = "0.1.0"
__all__ = ["AdapterError", "Graft", "Report", "Settings", "Use", "attach"]


def __getattr__(name: str) -> Any:
    """`Graft` is imported when it is first named, so that `import loragraft` doesn't load torch."""
    if name != "Graft":
        raise AttributeError(f"module 'loragraft' has no attribute {name!r}")
    from loragraft.graft import Graft

    return Graft


def _keep_as_text(record: logging.LogRecord) -> bool:
    """Every module logs to this one logger, and many of their messages quote a file."""
    record.msg, record.args = printable(record.getMessage()), ()
    return True


logging.getLogger("loragraft").addFilter(_keep_as_text)


def attach(
    model: Any, settings: Settings | None = None, *, checkpoint: str | os.PathLike[str] | None = None
) -> "Graft":
    """Prepare a diffusers pipeline or any `torch.nn.Module` to host adapters.

    An earlier graft on the same denoiser is detached first.
    `checkpoint` is the file that Nunchaku's FLUX v1 class was loaded from, as it hides its weights.
    """
    from loragraft.graft import Graft

    return Graft(DiffusersHost(model, checkpoint), settings or Settings())
