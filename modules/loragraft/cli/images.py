"""Writing what `generate` drew."""

from __future__ import annotations

import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def save(image: Any, path: Path | None, parameters: str) -> Path:
    """As a PNG with its parameters; without `path`, to the next free image-N.png."""
    from PIL.PngImagePlugin import PngInfo

    info, encoded = PngInfo(), io.BytesIO()
    info.add_text("parameters", parameters)
    image.save(encoded, "PNG", pnginfo=info)
    unnamed = (numbered(Path("image.png"), number) for number in itertools.count(1))
    path = path or next(each for each in unnamed if not each.exists())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded.getvalue())
    return path


def numbered(path: Path, number: int) -> Path:
    return path.with_stem(f"{path.stem}-{number}")


def grid(rows: Sequence[Sequence[Any]], headings: Sequence[str]) -> Any:
    """Images of one size, under a heading for each column."""
    from PIL import Image, ImageDraw, ImageFont

    width, height = rows[0][0].size
    line = max(14, width // 16)
    sheet = Image.new("RGB", (width * len(headings), line + height * len(rows)), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(line * 3 // 4)
    for column, heading in enumerate(headings):
        draw.text((column * width + width // 2, line // 2), heading, "black", font, anchor="mm")
        for index, row in enumerate(rows):
            sheet.paste(row[column], (column * width, line + index * height))
    return sheet
