"""Prompts to calibrate on. Neighbours differ in subject, medium, light and length, so any first few are varied too."""

from __future__ import annotations

from pathlib import Path

PROMPTS = (
    "close-up portrait photo of an old fisherman with a grey beard, overcast daylight, 85mm lens",
    "a watercolour of a mountain village in autumn, loose brushwork on white paper",
    "a red apple",
    "anime girl with silver hair on a rooftop at night, neon city behind her, cel shading",
    'a vintage travel poster with the words "VISIT THE MOON" in bold letters, flat colours',
    "a tabby cat asleep on a sunlit windowsill, shallow depth of field",
    "isometric 3D render of a tiny robot factory, pastel plastic, soft studio light",
    "A crowded street market in the rain at dusk. A woman in a yellow coat buys oranges from a stall on the left, "
    "two children share an umbrella on the right, and lanterns are reflected in the wet cobblestones.",
    "black and white ink drawing of a dragon coiled around a tower, dense cross-hatching",
    "aerial view of a coral reef and a white beach, turquoise water, noon",
    "a bowl of ramen with egg and spring onions, food photography from above",
    "oil painting of a knight on horseback in a dark forest, chiaroscuro, cracked varnish",
    "minimal vector logo of a fox, white background",
    "full-length fashion photo of a young Black man in a green suit, plain grey backdrop",
    "a vast spaceship passing a ringed planet, cinematic concept art, lens flare",
    "modern living room with a linen sofa, plants and tall windows, architectural photography",
    "pixel art of a wizard in a dungeon, 16-bit",
    "macro photo of a bee on a purple flower, dew, black background",
    "a child's crayon drawing of a house, a sun and a smiling dog",
    "a sports car drifting on a desert road, motion blur, dust, golden hour",
    "abstract swirls of blue and gold marble",
    "three friends laughing at a kitchen table, candid flash photo on 1990s film",
    "a gothic cathedral in fog, snow falling, muted colours",
    "comic book page: a masked hero leaps between skyscrapers, speech bubbles, halftone dots",
    "a pair of hands shaping clay on a potter's wheel",
    "ukiyo-e woodblock print of cranes over a stormy sea",
    "product shot of a glass perfume bottle on black silk, rim light",
    "a herd of elephants crossing the savanna under storm clouds, telephoto",
    "labelled technical diagram of a bicycle, thin lines on blueprint paper",
    "a knitted toy owl in a miniature mushroom forest, stop-motion set",
    "an elderly Indian woman in a bright sari dancing at a festival, coloured powder in the air",
    "abandoned hospital corridor lit by one flickering lamp, grainy horror still",
)


def read_prompts(path: Path) -> list[str]:
    """One to a line; blank lines are passed over. UTF-8, or UTF-16 with the mark that Windows editors write."""
    content = path.read_bytes()
    try:
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{str(path)!r} is not Unicode text; save it as UTF-8") from error
    if not (prompts := [line.strip() for line in text.splitlines() if line.strip()]):
        raise ValueError(f"{str(path)!r} holds no prompt")
    return prompts
