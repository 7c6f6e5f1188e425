"""Telling the user. Messages quote strangers' files, so each is made one harmless line first.

gradio's toasts are not used: the Modern theme hides their container. javascript/ draws messages under the prompt.
"""

from __future__ import annotations

import logging
from collections import deque

from modules.logger import log

LONGEST = 900  # the WebUI's log panel cuts at 1,024
LOOKALIKES = str.maketrans({'"': "'", "\\": "/", "<": "‹", ">": "›"})
"""SD.Next quotes the values of an image's parameters loosely, and puts the whole string into its page as HTML."""

posted: deque[str] = deque(maxlen=8)
"""Warnings that belong to no image, such as one about pasted parameters. The next generation or paste clears them."""


def one_line(text: object) -> str:
    """Text that can neither start a log line, steer a terminal, nor break out of an image's parameters."""
    printable = "".join(character if character.isprintable() else " " for character in str(text))
    line = printable.translate(LOOKALIKES)
    return line if len(line) <= LONGEST else line[: LONGEST - 1] + "…"


def inform(text: object) -> None:
    log.info(f"loragraft: {one_line(text)}")


def warn(text: object) -> None:
    """For the log alone: the caller's result takes the same words to the page."""
    log.warning(f"loragraft: {one_line(text)}")


def post(text: str) -> None:
    """Log a warning, and show it under the prompt."""
    warn(text)
    if text not in posted:
        posted.append(text)


def relay_library_log() -> None:
    """What the library logs, such as a calibration that can't be stored, reaches the user too."""
    library = logging.getLogger("loragraft")
    library.setLevel(logging.INFO)
    library.addFilter(_relay)  # not a handler: SD.Next replaces every logger's handlers once it has started


def _relay(record: logging.LogRecord) -> bool:
    (post if record.levelno >= logging.WARNING else inform)(record.getMessage())
    return False
