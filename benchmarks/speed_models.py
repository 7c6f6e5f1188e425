"""Models of real sizes with random weights, adapter files for them, and the peers that host them."""

import copy
from dataclasses import dataclass
from pathlib import Path

import diffusers
import peft
import sdnq
import torch
from safetensors.torch import load_file, save_file

DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Bench:
    """Where to run. `tiny` shrinks every model, to try the benchmark itself on a CPU."""

    device: str
    tiny: bool = False

    def noise(self, *shape: int, size: float = 1.0) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=DTYPE) * size

    def unquantized(self, kind: type, **config: object) -> torch.nn.Module:
        with torch.device(self.device):
            model = kind(**config)
        return torch.nn.Module.to(model, DTYPE).requires_grad_(False).eval()

    def quantized(self, kind: type, **config: object) -> torch.nn.Module:
        return sdnq.sdnq_post_load_quant(self.unquantized(kind, **config), weights_dtype="uint4")

    def short_flux(self) -> torch.nn.Module:
        """One double and two single blocks of FLUX.1, not quantized."""
        config = {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 2 if self.tiny else 24}
        return self.unquantized(diffusers.FluxTransformer2DModel, **config)

    def flux(self, double: int, single: int) -> torch.nn.Module:
        """FLUX.1 at uint4 with so many blocks, most of them with the same codes."""
        model = sdnq.sdnq_post_load_quant(self.short_flux(), weights_dtype="uint4")
        return lengthened(model, *((2, 3) if self.tiny else (double, single)))

    def flux_inputs(self, image: int, text: int) -> dict:
        image, text = (32, 8) if self.tiny else (image, text)
        return {
            "hidden_states": self.noise(1, image, 64),
            "encoder_hidden_states": self.noise(1, text, 4096),
            "pooled_projections": self.noise(1, 768),
            "timestep": torch.full((1,), 0.5, device=self.device),
            "img_ids": self.noise(image, 3),
            "txt_ids": self.noise(text, 3),
        }

    def sdxl(self) -> torch.nn.Module:
        """SDXL's UNet, with four blocks in place of ten in its deepest transformers, and no pooled embedding."""
        return self.unquantized(
            diffusers.UNet2DConditionModel,
            block_out_channels=(32, 32, 128) if self.tiny else (320, 640, 1280),
            transformer_layers_per_block=1 if self.tiny else (1, 2, 4),
            attention_head_dim=2 if self.tiny else (5, 10, 20),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=2048,
            use_linear_projection=True,
        )

    def sdxl_inputs(self) -> dict:
        side = 8 if self.tiny else 128
        return {
            "sample": self.noise(2, 4, side, side),
            "timestep": torch.full((2,), 500.0, device=self.device),
            "encoder_hidden_states": self.noise(2, 77, 2048),
        }

    def factors(self, family: str, size: int, rows: int, columns: int) -> dict[str, torch.Tensor]:
        """One layer's tensors. `size` is the rank, or a LoKr's factor."""
        up, down = (rows, size), (size, columns)
        shapes = {
            "lora": {"lora_A.weight": down, "lora_B.weight": up},
            "dora": {"lora_A.weight": down, "lora_B.weight": up},
            "lokr": {"lokr_w1": (size, size), "lokr_w2": (rows // size, columns // size)},
            "loha": {"hada_w1_a": up, "hada_w1_b": down, "hada_w2_a": up, "hada_w2_b": down},
        }[family]
        tensors = {key: self.noise(*shape, size=0.03 if family == "loha" else 0.005) for key, shape in shapes.items()}
        if family == "dora":
            # torch's initialisation gives rows of norm 1/√3.
            tensors["lora_magnitude_vector"] = 3**-0.5 + self.noise(rows, size=0.005)
        return tensors

    def write_adapter(self, path: Path, model: torch.nn.Module, family: str, size: int) -> Path:
        tensors = {
            f"{name}.{key}": tensor
            for name, layer in targets(model).items()
            for key, tensor in self.factors(family, size, layer.out_features, layer.in_features).items()
        }
        save_file(tensors, path)
        return path


def targets(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Every linear in a transformer block, modulation included."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if hasattr(layer, "in_features") and "transformer_blocks" in name
    }


def twin(model: torch.nn.Module, own_parameters: bool = False) -> torch.nn.Module:
    """A copy with modules of its own and the same memory, so that variants can take turns.

    With `own_parameters`, casting or quantizing it leaves the model alone.
    """
    shared = {id(tensor): tensor for tensor in model.parameters()}
    if own_parameters:
        shared = {key: torch.nn.Parameter(tensor.data, requires_grad=False) for key, tensor in shared.items()}
    return copy.deepcopy(model, shared)


def lengthened(flux: torch.nn.Module, double: int, single: int) -> torch.nn.Module:
    for blocks, count in ((flux.transformer_blocks, double), (flux.single_transformer_blocks, single)):
        blocks.extend([twin(blocks[-1]) for _ in range(count - len(blocks))])
    return flux


def with_channel(model: torch.nn.Module, path: Path) -> torch.nn.Module:
    """SD.Next's way: the LoRA's factors join SDNQ's own SVD factors. A layer that SDNQ left in float gets none."""
    tensors = load_file(path, device=str(model.device))
    for name, layer in targets(model).items():
        if not hasattr(layer, "sdnq_dequantizer"):
            continue
        up, down = tensors[f"{name}.lora_B.weight"], tensors[f"{name}.lora_A.weight"]
        matmul = layer.sdnq_dequantizer.use_quantized_matmul
        if matmul:
            up, down = up.T, down.T
        if layer.svd_up is not None:
            up, down = torch.cat([layer.svd_up, up], 0 if matmul else 1), torch.cat([layer.svd_down, down], int(matmul))
        pair = sdnq.quant_utils.prepare_svd_for_matmul(up, down, matmul)
        layer.svd_up, layer.svd_down = (torch.nn.Parameter(factor, requires_grad=False) for factor in pair)
    return model


def with_peft(model: torch.nn.Module, rank: int, count: int) -> torch.nn.Module:
    names, wanted = [f"adapter{index}" for index in range(count)], list(targets(model))
    for name in names:
        config = peft.LoraConfig(r=rank, target_modules=wanted, init_lora_weights=False)
        with torch.device(model.device):
            peft.inject_adapter_in_model(config, model, name)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_adapter(names)
            layer.lora_A.to(DTYPE)
            layer.lora_B.to(DTYPE)
    return model.requires_grad_(False).eval()
