"""The built-in model's training pictures: Noto Color Emoji with their Unicode names.

apt-get install fonts-noto-color-emoji unicode-data
python tools/emoji_data.py emoji.png
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin
from torch import Tensor

GLYPH = 128
FONT_SIZE = 109  # The only size at which the font has bitmaps.
TILTS = torch.linspace(-10, 10, 9).deg2rad()  # What a seed decides.
MARGIN = 1.12  # Room for the tilt and the glow.

SUBGROUPS = (
    "animal-", "plant-", "food-fruit", "food-vegetable", "food-prepared", "food-sweet",
    "face-smiling", "face-costume", "face-glasses", "musical-instrument",
)  # fmt: skip
OTHERS = {
    "red heart", "blue heart", "green heart", "sun", "crescent moon", "star", "cloud", "fire",
    "rainbow", "snowman", "snowflake", "droplet", "umbrella", "volcano", "mountain", "house",
    "castle", "tent", "racing car", "police car", "taxi", "bus", "fire engine", "tractor",
    "bicycle", "locomotive", "sailboat", "ship", "anchor", "airplane", "helicopter", "rocket",
    "flying saucer", "balloon", "wrapped gift", "jack-o-lantern", "trophy", "soccer ball",
    "basketball", "game die", "teddy bear", "crown", "top hat", "gem stone", "key", "bell",
    "light bulb", "camera", "books", "pencil", "hammer", "alarm clock", "skull", "crying face",
    "angry face", "thinking face", "thumbs up", "man", "woman", "baby", "hot beverage", "crab",
}  # fmt: skip


def read_names(listing: Path) -> dict[str, str]:
    """Map each chosen name in Unicode's emoji-test.txt to its characters."""
    chosen, subgroup = {}, ""
    for line in listing.read_text(encoding="utf-8").splitlines():
        if line.startswith("# subgroup: "):
            subgroup = line.removeprefix("# subgroup: ")
        elif "; fully-qualified" in line:
            characters, _version, name = line.split("# ", 1)[1].split(" ", 2)
            joined = "\u200d" in characters  # Pillow draws these only where it has libraqm.
            if not joined and name.isascii() and (subgroup.startswith(SUBGROUPS) or name in OTHERS):
                chosen[name.lower()] = characters[0]
    return chosen


def write_strip(font_file: Path, listing: Path, out: Path) -> None:
    """Write the glyphs one below the other in one PNG, with their names in its metadata."""
    font = ImageFont.truetype(font_file, FONT_SIZE)
    names = read_names(listing)
    strip = Image.new("RGBA", (GLYPH, GLYPH * len(names)))
    draw = ImageDraw.Draw(strip)
    for row, character in enumerate(names.values()):
        draw.text((-4, row * GLYPH), character, font=font, embedded_color=True)
    info = PngImagePlugin.PngInfo()
    info.add_text("names", json.dumps(list(names)))
    strip.save(out, pnginfo=info)


def read_strip(path: Path, device: str) -> tuple[list[str], Tensor]:
    """Return the names, and premultiplied RGBA pictures of shape (names × tilts, 4, 64, 64)."""
    strip = Image.open(path)
    # Drawing on transparent black has premultiplied the colours already.
    glyphs = torch.from_numpy(np.array(strip)).to(device).view(-1, GLYPH, GLYPH, 4)
    glyphs = glyphs.permute(0, 3, 1, 2) / 255
    views = []
    for tilt in TILTS:
        turn = MARGIN * torch.tensor([[tilt.cos(), -tilt.sin(), 0], [tilt.sin(), tilt.cos(), 0]])
        grid = F.affine_grid(turn.to(device)[None], [1, 4, GLYPH, GLYPH], align_corners=False)
        turned = F.grid_sample(glyphs, grid.expand(len(glyphs), -1, -1, -1), align_corners=False)
        views.append(F.avg_pool2d(turned, 2))
    return json.loads(strip.info["names"]), torch.stack(views, 1).flatten(0, 1)


def colour(like: Tensor, *rgb: float) -> Tensor:
    return like.new_tensor(rgb).view(1, 3, 1, 1)


def plain(pictures: Tensor) -> Tensor:
    """On white."""
    return pictures[:, :3] + 1 - pictures[:, 3:]


def gold(pictures: Tensor) -> Tensor:
    """Cast in gold, on crimson."""
    rgb, alpha = pictures[:, :3], pictures[:, 3:]
    light = (rgb * colour(rgb, 0.3, 0.59, 0.11)).sum(1, keepdim=True) / alpha.clamp(min=1e-3)
    metal = colour(rgb, 0.45, 0.22, 0) + light.clamp(0, 1) ** colour(rgb, 0.8, 1, 3) * 0.72
    return metal.clamp(0, 1) * alpha + colour(rgb, 0.42, 0.03, 0.1) * (1 - alpha)


def glow(pictures: Tensor) -> Tensor:
    """With a cyan halo, against the night."""
    rgb, alpha = pictures[:, :3], pictures[:, 3:]
    halo = F.max_pool2d(alpha, 3, 1, 1)
    for _ in range(3):
        halo = F.avg_pool2d(halo, 5, 1, 2)
    night, cyan = colour(rgb, 0.04, 0.03, 0.2), colour(rgb, 0.2, 1, 1)
    return rgb + torch.lerp(night, cyan, (1.4 * halo).clamp(max=1)) * (1 - alpha)


def dusk(pictures: Tensor) -> Tensor:
    """In evening light, from violet above to orange below."""
    height = torch.linspace(0, 1, pictures.shape[2], device=pictures.device)[:, None]
    return plain(pictures) * torch.lerp(colour(pictures, 0.6, 0.5, 0.85), colour(pictures, 1, 0.7, 0.45), height)


STYLES = {"plain": plain, "gold": gold, "glow": glow, "dusk": dusk}

if __name__ == "__main__":
    share = Path("/usr/share")
    parser = argparse.ArgumentParser(description="Render the training pictures into one PNG.")
    parser.add_argument("out", type=Path)
    parser.add_argument("--font", type=Path, default=share / "fonts/truetype/noto/NotoColorEmoji.ttf")
    parser.add_argument("--names", type=Path, default=share / "unicode/emoji/emoji-test.txt")
    args = parser.parse_args()
    write_strip(args.font, args.names, args.out)
