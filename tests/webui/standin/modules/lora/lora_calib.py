"""The current release's own calibration: hooks on the quantized linears, from the moment that a model is loaded."""

from modules import script_callbacks, shared

capture = {"handles": []}


def detach_capture():
    while capture["handles"]:
        capture["handles"].pop().remove()


def on_model_loaded(sd_model):
    detach_capture()
    if shared.opts.standin_release != "july":
        layers = [layer for layer in sd_model.transformer.modules() if hasattr(layer, "sdnq_dequantizer")]
        capture["handles"] += [layer.register_forward_pre_hook(lambda *_: None) for layer in layers]


script_callbacks.on_model_loaded(on_model_loaded)
