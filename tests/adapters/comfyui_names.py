"""Run by ComfyUI's own Python, in its folder: writes each model's class, weights and map of LoRA keys as JSON.

Arguments: a JSON file of {name: [ComfyUI's supported model, its config]}, and the file to write.
"""

import json
import sys
from pathlib import Path


def main(wanted, out):
    sys.path.insert(0, str(Path.cwd()))
    from comfy.cli_args import args

    args.cpu = True
    import comfy.lora
    import comfy.supported_models
    import torch

    found = {}
    for name, (kind, config) in json.loads(Path(wanted).read_text()).items():
        settings = getattr(comfy.supported_models, kind)
        settings = settings(settings.unet_config | config)
        settings.set_inference_dtype(torch.float32, None)
        device = "cpu" if kind == "ACEStep15" else "meta"  # its constructor reads a tensor
        model = settings.get_model({}, device=torch.device(device))
        denoiser, keys = model.diffusion_model, {}
        for key, target in comfy.lora.model_lora_keys_unet(model, {}).items():
            weight, rows, *swap = (target, None) if isinstance(target, str) else target
            keys[key] = weight.removeprefix("diffusion_model."), rows and rows[1:], bool(swap)
        weights = {key: value.shape for key, value in denoiser.named_parameters()}
        found[name] = {"class": type(denoiser).__name__, "weights": weights, "keys": keys}
    Path(out).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
