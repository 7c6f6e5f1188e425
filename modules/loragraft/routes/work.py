"""What routes assume when they estimate their work from shapes. The constants suit a consumer card."""

from __future__ import annotations

import re

BYTE = 60
"""The multiply-adds that the card does in the time that it moves a byte."""
TOKENS = 4096
"""What a layer is taken to see, unless its name says that it reads one vector per image."""

_ONE_TOKEN = re.compile(
    r"(^|\.)(norm\w*\.linear|\w*_mod\.\w+|\w*modulation\w*|time\w*_(embed\w*|proj)|t_embedder)(\.|$)", re.IGNORECASE
)


def expected_tokens(name: str) -> int:
    return 1 if _ONE_TOKEN.search(name) else TOKENS
