"""What each model family calls its layers, originally and in diffusers. Imports no torch."""

import re
from collections.abc import Iterable, Sequence

from loragraft.adapters.architectures.anima import ANIMA
from loragraft.adapters.architectures.ernie import ERNIE_IMAGE
from loragraft.adapters.architectures.flux1 import CHROMA, FLUX1
from loragraft.adapters.architectures.flux2 import FLUX2
from loragraft.adapters.architectures.flux3 import FLUX3
from loragraft.adapters.architectures.krea2 import KREA2
from loragraft.adapters.architectures.lumina import IDEOGRAM4, LUMINA2, Z_IMAGE
from loragraft.adapters.architectures.minimax import MINIMAX_H3
from loragraft.adapters.architectures.qwen import QWEN_IMAGE
from loragraft.adapters.architectures.sd3 import SD3
from loragraft.adapters.architectures.table import Architecture
from loragraft.adapters.architectures.unet import UNET
from loragraft.adapters.architectures.wan import WAN

# Where two share a sign, the one with a sign of its own comes first.
ARCHITECTURES = (
    UNET,
    FLUX3,
    FLUX2,
    CHROMA,
    KREA2,
    MINIMAX_H3,
    QWEN_IMAGE,
    SD3,
    FLUX1,
    IDEOGRAM4,
    LUMINA2,
    Z_IMAGE,
    ANIMA,
    WAN,
    ERNIE_IMAGE,
)


def recognise(layers: Iterable[tuple[str, Sequence[int]]]) -> tuple[Architecture, str] | None:
    """The architecture, and the model's name, that these (flat name, weight shape) point to."""
    text = "\n".join(f"{name} {'x'.join(map(str, shape[:2]))}" for name, shape in layers)
    for weak in (False, True):
        for architecture in ARCHITECTURES:
            for pattern, model in (architecture.hints if weak else architecture.signs).items():
                # A leading newline gives the search a literal to skip ahead to.
                if re.search(f"\n(?:{pattern})", f"\n{text}", re.MULTILINE):
                    return architecture, model
    return None
