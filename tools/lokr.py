"""A trainable LoKr made by lycoris-lora, with an optional cap on how far it changes each weight."""

from pathlib import Path

import torch
from lycoris import LycorisNetwork, create_lycoris
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils import parametrize


class NormCap(nn.Module):
    """Scales a LoKr's second factor down to where ‖w1 ⊗ w2‖, which is ‖w1‖·‖w2‖, is at most `limit`.

    As a parametrization it is seen by the gradient, which then turns the change instead of pushing against the cap.
    """

    def __init__(self, w1: nn.Parameter, limit: float) -> None:
        super().__init__()
        self.w1_norm, self.limit = w1.norm, limit

    def forward(self, w2: Tensor) -> Tensor:
        return w2 * (self.limit / (self.w1_norm() * w2.norm()).clamp(min=self.limit))


def add_lokr(model: nn.Module, targets: list[str], factor: int, cap: float | None = None) -> LycorisNetwork:
    """A full-matrix LoKr on the named layers. On each, its norm stays within the share `cap` of the weight's."""
    LycorisNetwork.apply_preset({"target_module": [], "target_name": targets})
    network = create_lycoris(model, 1.0, 10000, 10000, algo="lokr", factor=factor, full_matrix=True)
    network.apply_to()
    network.to(next(model.parameters()).device)
    if cap is not None:
        for layer in network.loras:
            limit = cap * layer.org_module[0].weight.norm().item()
            parametrize.register_parametrization(layer, "lokr_w2", NormCap(layer.lokr_w1, limit))
    return network


def save_adapter(tensors: dict[str, Tensor], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    halves = {key: value.detach().to("cpu", torch.float16).contiguous() for key, value in tensors.items()}
    save_file(halves, path, {"format": "pt"})


def save_lokr(network: LycorisNetwork, path: Path) -> None:
    """With the cap multiplied in, so that the file is an ordinary LoKr."""
    for layer in network.loras:
        if parametrize.is_parametrized(layer):
            parametrize.remove_parametrizations(layer, "lokr_w2")
    save_adapter(network.state_dict(), path)
