"""The prefixes that trainers put before a module's path, and what they say about the component."""

import re
from collections.abc import Iterator
from typing import NamedTuple

ANY = ""
DENOISER = "<denoiser>"
CLIP_L = "<clip_l>"
CLIP_G = "<clip_g>"
T5 = "<t5>"
LANGUAGE_MODEL = "<language model>"
CONDITIONER = "<llm_adapter>"

# prefix: (the component, by kind or by its name in a pipeline; the writer). The first that fits
# is taken off, then the search starts again. Those that end in `_` also fit with a dot there.
_PREFIXES = {
    "base_model.model.": (ANY, "PEFT"),
    "base_model_model_": (ANY, "PEFT"),
    "_orig_mod_": (ANY, ""),
    "lycoris_": (ANY, "LyCORIS"),
    "_": (ANY, ""),
    **{
        f"{start}_{name}_": (component, writer)
        for start in ("lora", "oft")
        for name, component, writer in (
            ("unet", DENOISER, "kohya"),
            ("transformer", DENOISER, "OneTrainer"),
            ("prior_unet", DENOISER, "OneTrainer"),
            ("prior_te", "text_encoder", "OneTrainer"),
            ("te", "text_encoder", "kohya"),
            ("te1", "text_encoder", "kohya"),
            ("te2", "text_encoder_2", "kohya"),
            ("te3", "text_encoder_3", "kohya"),
            ("te4", "text_encoder_4", "kohya"),
        )
    },
    "llm_adapter_": (CONDITIONER, ""),
    "lora_llm_adapter_": (CONDITIONER, "kohya"),
    "model.diffusion_model.": (DENOISER, "ComfyUI"),
    "diffusion_model_": (DENOISER, "ComfyUI"),
    "conditional_transformer.": (DENOISER, ""),
    "pipe.dit.": (DENOISER, "DiffSynth"),
    "net.": (DENOISER, ""),
    "text_encoders.clip_l.": (CLIP_L, "ComfyUI"),
    "text_encoders.clip_g.": (CLIP_G, "ComfyUI"),
    "clip_l.": (CLIP_L, "OMI"),
    "clip_g.": (CLIP_G, "OMI"),
    "t5.": (T5, "OMI"),
    "llama.": (LANGUAGE_MODEL, "OMI"),
}
_PREFIX = re.compile("|".join(f"({re.sub('_$', '[._]', re.escape(p)) if p != '_' else p})" for p in _PREFIXES))
_MEANINGS = list(_PREFIXES.values())
_COMFY_ENCODER = re.compile(r"text_encoders\.([^.]+)\.")
_COMFY_LEVEL = "transformer."
_COMPONENT = re.compile(r"(transformer(?:_2)?(?!_blocks)|unet|text_encoder(?:_\d)?)([._])")
# The levels that transformers' classes put around the same layers, and those of PEFT and of containers.
_WRAPPERS = re.compile(r"(?:text_model_|model_|language_model_){0,4}")
_HOLDERS = re.compile(r"(?:base_model_model_)?(?:transformer_(?!blocks))?")
_OLD_PROCESSOR = re.compile(r"[._](?:processor[._])?(to_[qkv]|to_out|add_[qkv]_proj)_lora$")
_MAX_PREFIXES = 6


class ParsedName(NamedTuple):
    """One way to split a key's module name into a component (or a kind of one) and the path within it.

    A prefix may also be a real layer's name, so `bind` tries each way on the model.
    """

    component: str
    path: str
    writer: str = ""


def parsed_names(module: str, components: tuple[str, ...] = ()) -> Iterator[ParsedName]:
    """Each way to read `module`, from the name as it stands to the name without any prefix.

    `components` are the live model's, whose names may be prefixes too.
    """
    parsed: ParsedName | None = ParsedName(ANY, _respell(module))
    for _ in range(_MAX_PREFIXES):
        if parsed is None:
            return
        yield parsed
        parsed = _strip(parsed, components)


def plainest(module: str) -> ParsedName:
    """The reading without any prefix, for when there is no model to try the others on."""
    *_, last = parsed_names(module)
    return last


def unwrapped(flat: str, in_model: bool = False) -> str:
    """A holder is dropped only from a model's names: in a key it is a prefix, and says which component is meant."""
    return _WRAPPERS.sub("", _HOLDERS.sub("", flat, count=1) if in_model else flat, count=1)


def is_text(component: str) -> bool:
    return component in (CLIP_L, CLIP_G, T5, LANGUAGE_MODEL) or "text_encoder" in component


def _strip(parsed: ParsedName, components: tuple[str, ...]) -> ParsedName | None:
    found = _prefix(parsed, components)
    if found is None:
        return None
    length, component, writer = found
    return ParsedName(component or parsed.component, parsed.path[length:], parsed.writer or writer)


def _prefix(parsed: ParsedName, components: tuple[str, ...]) -> tuple[int, str, str] | None:
    path = parsed.path
    if match := _PREFIX.match(path):
        return match.end(), *_MEANINGS[(match.lastindex or 0) - 1]
    if is_text(parsed.component):
        return (len(_COMFY_LEVEL), ANY, "") if path.startswith(_COMFY_LEVEL) else None
    if match := _COMFY_ENCODER.match(path):
        return match.end(), T5 if "t5" in match[1] else LANGUAGE_MODEL, "ComfyUI"
    # In a dotted path an underscore is part of a name: `transformer_blocks.0` has no prefix.
    joint = "." if "." in path or parsed.component else "_"
    match = _COMPONENT.match(path)
    names = [match[1]] if match and match[2] == joint else []
    names += [name for name in components if name and path.startswith(name + joint)]
    if not names:
        return None
    name = max(names, key=len)
    return len(name) + 1, name, "diffusers"


def _respell(module: str) -> str:
    module = module.removesuffix(".weight").replace("._orig_mod.", ".")
    match = _OLD_PROCESSOR.search(module) if module.endswith("_lora") else None
    if match is None:
        return module
    parent, layer = module[: match.start()], match[1]
    if parent.endswith("self_attn"):  # CLIP
        layer = f"{layer.removeprefix('to_')}_proj"
    elif layer == "to_out":
        layer = "to_out.0"
    return f"{parent}.{layer}"
