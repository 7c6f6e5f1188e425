"""Telling the user. Messages quote strangers' files, so each is made one harmless line first."""

from __future__ import annotations

import logging

import gradio as gr
from modules.logger import log

LONGEST = 900  # the WebUI's log panel cuts at 1,024
LOOKALIKES = str.maketrans({'"': "'", "\\": "/", "<": "‹", ">": "›"})
"""SD.Next quotes the values of an image's parameters loosely, and puts the whole string into its page as HTML."""


def one_line(text: object) -> str:
    """Text that can neither start a log line, steer a terminal, nor break out of an image's parameters."""
    printable = "".join(character if character.isprintable() else " " for character in str(text))
    line = printable.translate(LOOKALIKES)
    return line if len(line) <= LONGEST else line[: LONGEST - 1] + "…"


def inform(text: object) -> None:
    log.info(f"loragraft: {one_line(text)}")


def warn(text: object) -> None:
    """Log, and show a toast if the request came from a browser."""
    line = f"loragraft: {one_line(text)}"
    log.warning(line)
    if hasattr(gr.context.thread_data, "blocks"):  # elsewhere gradio would print it a second time
        gr.Warning(line)


def relay_library_log() -> None:
    """What the library logs, such as unused keys or a calibration that can't be stored, reaches the user too."""
    library = logging.getLogger("loragraft")
    library.setLevel(logging.INFO)
    library.addFilter(_relay)  # not a handler: SD.Next replaces every logger's handlers once it has started


def _relay(record: logging.LogRecord) -> bool:
    (warn if record.levelno >= logging.WARNING else inform)(record.getMessage())
    return False
