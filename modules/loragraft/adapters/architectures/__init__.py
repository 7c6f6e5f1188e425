"""What each model family calls its layers, originally and in diffusers. Imports no torch."""

import re
from collections.abc import Iterable, Sequence

from loragraft.adapters.architectures.ace_step import ACE_STEP
from loragraft.adapters.architectures.auraflow import AURAFLOW
from loragraft.adapters.architectures.cascade import STABLE_CASCADE
from loragraft.adapters.architectures.cogvideo import COGVIDEOX
from loragraft.adapters.architectures.cosmos import COSMOS
from loragraft.adapters.architectures.ddpm import DDPM
from loragraft.adapters.architectures.flux1 import BRIA, CHROMA, FLUX1, LONGCAT, OVIS
from loragraft.adapters.architectures.flux2 import FLUX2
from loragraft.adapters.architectures.flux3 import FLUX3
from loragraft.adapters.architectures.hunyuan import HUNYUAN_IMAGE, HUNYUAN_VIDEO, HUNYUAN_VIDEO_15
from loragraft.adapters.architectures.hunyuan_dit import HUNYUAN_DIT
from loragraft.adapters.architectures.joy import JOY_IMAGE
from loragraft.adapters.architectures.krea2 import KREA2
from loragraft.adapters.architectures.ltx import LTX, LTX2, LTX2_CONNECTORS
from loragraft.adapters.architectures.lumina import IDEOGRAM4, LUMINA2, Z_IMAGE
from loragraft.adapters.architectures.minimax import MINIMAX_H3
from loragraft.adapters.architectures.mochi import MOCHI
from loragraft.adapters.architectures.omnigen import OMNIGEN
from loragraft.adapters.architectures.pixart import PIXART, SANA
from loragraft.adapters.architectures.qwen import QWEN_IMAGE
from loragraft.adapters.architectures.sd3 import SD3
from loragraft.adapters.architectures.table import Architecture
from loragraft.adapters.architectures.unet import UNET
from loragraft.adapters.architectures.untranslated import UNTRANSLATED
from loragraft.adapters.architectures.wan import WAN

# Where two share a sign or a class, the one with a sign of its own comes first.
ARCHITECTURES = (
    STABLE_CASCADE,
    DDPM,
    UNET,
    *UNTRANSLATED,
    AURAFLOW,
    JOY_IMAGE,
    HUNYUAN_IMAGE,
    HUNYUAN_VIDEO_15,
    FLUX3,
    FLUX2,
    HUNYUAN_VIDEO,
    CHROMA,
    OVIS,
    KREA2,
    MINIMAX_H3,
    QWEN_IMAGE,
    LONGCAT,
    SD3,
    FLUX1,
    BRIA,
    IDEOGRAM4,
    LUMINA2,
    Z_IMAGE,
    COSMOS,
    MOCHI,
    LTX2,
    LTX,
    LTX2_CONNECTORS,
    COGVIDEOX,
    SANA,
    PIXART,
    HUNYUAN_DIT,
    OMNIGEN,
    ACE_STEP,
    WAN,
)


def recognise(layers: Iterable[tuple[str, Sequence[int]]], class_name: str = "") -> tuple[Architecture, str] | None:
    """The architecture, and the model's name, of a file or a model with these (flat name, weight shape).

    A known class decides. The layers only choose within it, as ComfyUI has one class for several models.
    """
    of_class = [architecture for architecture in ARCHITECTURES if re.search(architecture.classes, class_name)]
    text = "\n".join(f"{name} {'x'.join(map(str, shape[:2]))}" for name, shape in layers)
    for weak in (False, True):
        for architecture in of_class or ARCHITECTURES:
            for pattern, model in (architecture.hints if weak else architecture.signs).items():
                # A leading newline gives the search a literal to skip ahead to.
                if re.search(f"\n(?:{pattern})", f"\n{text}", re.MULTILINE):
                    return architecture, model
    return (of_class[-1], of_class[-1].name) if of_class else None
