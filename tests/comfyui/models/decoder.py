"""The built-in model's VAE for ComfyUI's decoding node. ComfyUI's own VAE class needs an attention that it lacks."""

import json

from comfy.latent_formats import Flux
from safetensors.torch import load_file
from torch.nn import functional


class Decoder:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        tensors = load_file(folder / "diffusion_pytorch_model.safetensors")
        self.tensors = {key.removeprefix("decoder."): tensor.float() for key, tensor in tensors.items()}

    def decode(self, latent):
        x = Flux().process_in(latent.cpu().float()) / self.config["scaling_factor"] + self.config["shift_factor"]
        x = self._resnets("mid_block", self._conv("conv_in", x))
        for block in range(4):
            x = self._resnets(f"up_blocks.{block}", x)
            if block < 3:
                x = self._conv(f"up_blocks.{block}.upsamplers.0.conv", functional.interpolate(x, scale_factor=2))
        x = self._conv("conv_out", self._activate("conv_norm_out", x))
        return (x / 2 + 0.5).clamp(0, 1).movedim(1, -1)

    def _resnets(self, block, x):
        for name in (f"{block}.resnets.0", f"{block}.resnets.1"):
            y = self._conv(f"{name}.conv1", self._activate(f"{name}.norm1", x))
            y = self._conv(f"{name}.conv2", self._activate(f"{name}.norm2", y))
            x = y + (x if x.shape == y.shape else self._conv(f"{name}.conv_shortcut", x))
        return x

    def _conv(self, name, x):
        return functional.conv2d(x, self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"], padding="same")

    def _activate(self, name, x):
        weight, bias = self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"]
        return functional.silu(functional.group_norm(x, self.config["norm_num_groups"], weight, bias, 1e-6))
