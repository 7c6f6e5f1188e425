"""A labelled sheet of pictures: a column for each prompt, and a row for each method."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

CELL, GAP, LABELS, LINE = 96, 4, 280, 28
PAPER, INK, FAINT = "#f2f2f2", "#111111", "#555555"


@dataclass(frozen=True)
class Row:
    """`pictures` has shape (prompts, 3, height, width), from 0 to 1."""

    label: str
    note: str
    pictures: Tensor


def sheet(prompts: Sequence[str], sections: Sequence[tuple[str, Sequence[Row]]]) -> Image.Image:
    """Each section is a heading and its rows."""
    step = CELL + GAP
    height = LINE + sum(LINE + step * len(rows) for _, rows in sections)
    image = Image.new("RGB", (LABELS + step * len(prompts), height), PAPER)
    draw, large, small = ImageDraw.Draw(image), ImageFont.load_default(16), ImageFont.load_default(13)
    for column, prompt in enumerate(prompts):
        draw.text((LABELS + column * step + CELL // 2, LINE // 2 + GAP), prompt, FAINT, small, anchor="mm")
    top = LINE
    for heading, rows in sections:
        draw.rectangle((0, top, image.width, top + LINE - GAP), INK)
        draw.text((2 * GAP, top + (LINE - GAP) // 2), heading, PAPER, large, anchor="lm")
        top += LINE
        for row in rows:
            draw.text((2 * GAP, top + CELL // 2 - GAP), row.label, INK, large, anchor="ls")
            draw.text((2 * GAP, top + CELL // 2 + GAP), row.note, FAINT, small, anchor="la")
            for column, picture in enumerate(row.pictures):
                image.paste(_cell(picture), (LABELS + column * step, top))
            top += step
    return image


def _cell(picture: Tensor) -> Image.Image:
    pixels = (picture * 255).round().byte().permute(1, 2, 0).numpy()
    return Image.fromarray(pixels).resize((CELL, CELL), Image.Resampling.LANCZOS)
