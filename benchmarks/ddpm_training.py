"""Fine-tune google/ddpm-cifar10-32 on its own pictures, recoloured. Each result takes a few minutes of one CPU core.

    LYCORIS_KERNEL_BACKEND=torch python -m benchmarks.ddpm_training trained lokr-0.01 lora-64 full

`lokr-CAP` is a LoKr whose norm stays within that share of each weight's, and `lora-RANK` a LoRA. Both are trained by
lycoris-lora, on every linear and convolution of the blocks. `full` trains every parameter, and writes a model's folder.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from lycoris import LycorisNetwork, create_lycoris
from torch import Tensor, nn

from benchmarks import ddpm
from tools.lokr import add_lokr, save_adapter, save_lokr

TRAINING_SEED = 2_000_000  # neither calibration's nor one that is measured
PICTURES, BATCH = 24, 4
TINTS = {"sepia": (1.25, 0.95, 0.55), "blue": (0.5, 0.85, 1.4)}


def tinted(pictures: Tensor, style: str) -> Tensor:
    light = (pictures * torch.tensor([0.3, 0.59, 0.11]).view(3, 1, 1)).sum(1, keepdim=True)
    return (light * torch.tensor(TINTS[style]).view(3, 1, 1)).clamp(0, 1)


def fit(unet: nn.Module, trained: nn.Module, lr: float, pictures: Tensor, steps: int) -> None:
    """Minimise the model's own loss over the parameters of `trained`."""
    ddim = ddpm.scheduler()
    optimiser = torch.optim.Adam(trained.parameters(), lr, fused=True)
    decay = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    for _ in range(steps):
        clean = pictures[torch.randint(len(pictures), (BATCH,))] * 2 - 1
        noise = torch.randn_like(clean)
        # One timestep from each quarter of the range, which steadies so small a batch.
        timesteps = ((torch.arange(BATCH) + torch.rand(BATCH)) * ddim.config.num_train_timesteps / BATCH).long()
        optimiser.zero_grad()
        F.mse_loss(unet(ddim.add_noise(clean, noise, timesteps), timesteps).sample, noise).backward()
        optimiser.step()
        decay.step()


def block_layers(unet: nn.Module) -> list[str]:
    return [name for name, m in unet.named_modules() if isinstance(m, nn.Linear | nn.Conv2d) and "block" in name]


def train_lokr(pictures: Tensor, steps: int, cap: float, path: Path) -> None:
    unet = ddpm.load()
    network = add_lokr(unet, block_layers(unet), factor=4, cap=cap)
    fit(unet, network, cap / 16, pictures, steps)
    save_lokr(network, path)


def train_lora(pictures: Tensor, steps: int, rank: int, path: Path) -> None:
    unet = ddpm.load()
    LycorisNetwork.apply_preset({"target_module": [], "target_name": block_layers(unet)})
    network = create_lycoris(unet, 1.0, rank, rank, algo="lora", conv_dim=rank, conv_alpha=rank)
    network.apply_to()
    fit(unet, network, 5e-4, pictures, steps)
    save_adapter(network.state_dict(), path)


def train_full(pictures: Tensor, steps: int, folder: Path) -> None:
    unet = ddpm.load().requires_grad_()
    fit(unet, unet, 5e-5, pictures, steps)
    unet.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, metavar="DIR")
    parser.add_argument("kinds", nargs="+", metavar="KIND", help="lokr-CAP, lora-RANK or full")
    parser.add_argument("--style", choices=TINTS, default="sepia")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    pictures = tinted(ddpm.draw(ddpm.load(), PICTURES, TRAINING_SEED), args.style)
    for kind in args.kinds:
        torch.manual_seed(0)
        path = args.out / f"{args.style}-{kind}.safetensors"
        match kind.split("-"):
            case ["lokr", cap]:
                train_lokr(pictures, args.steps, float(cap), path)
            case ["lora", rank]:
                train_lora(pictures, args.steps, int(rank), path)
            case ["full"]:
                train_full(pictures, args.steps, path := path.with_suffix(""))
            case _:
                parser.error(f"{kind!r} is none of lokr-CAP, lora-RANK and full")
        print(path, flush=True)


if __name__ == "__main__":
    main()
