"""Models whose adapters use the model's own names. They are listed so that no other model's table is used on them."""

from loragraft.adapters.architectures.table import Architecture

# name: its classes, and the sign of its files where they have one
_MODELS = {
    "Allegro": ("^AllegroTransformer", ""),
    "CogView": (r"^CogView\w+Transformer", ""),
    "ERNIE-Image": ("^ErnieImage(Transformer|Model)", r"layers_\d+_(self_attention_to_|mlp_linear_fc2 )"),
    "GLM-Image": ("^GlmImageTransformer", ""),
    "HiDream": ("^HiDreamImageTransformer", r"(double|single)_stream_blocks_\d+_block_"),
    "Kandinsky 3": ("^Kandinsky3UNet", ""),
    "Kandinsky 5": ("^Kandinsky5(Transformer|$)", r"(visual|text)_transformer_blocks_\d+_"),
    "Latte": ("^LatteTransformer", r"temporal_transformer_blocks_\d+_"),
    "Lumina-Next": ("^LuminaNextDiT", ""),
    "Motif-Video": ("^MotifVideoTransformer", ""),
    "Nucleus-Image": ("^NucleusMoEImageTransformer", ""),
    "PRX": ("^PRXTransformer", r"blocks_\d+_attention_(img_qkv|txt_kv)_proj "),
}

UNTRANSLATED = tuple(
    Architecture(name, classes, signs={sign: name} if sign else {}) for name, (classes, sign) in _MODELS.items()
)
