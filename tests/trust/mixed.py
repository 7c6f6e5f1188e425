"""A model with a different quantizer in every block, and adapters for all of it."""

import torch
from torch import nn

from tests.support.layers import KINDS, float_linear
from tests.support.oracles import write

WIDTH = 128
SEVERAL = ("float32", "sdnq-uint4", "sdnq-svd-hadamard", "gguf-q4", "bnb-nf4", "torchao-int8", "fp8-cast", "unknown")


class Block(nn.Module):
    def __init__(self, kind, seed):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.layer, _ = KINDS[kind](float_linear(WIDTH, WIDTH, seed=seed))
        self.layer_dtype = KINDS[kind].dtype

    def forward(self, x):
        return x + self.layer(self.norm(x).to(self.layer_dtype)).float()


class Mixed(nn.Module):
    def __init__(self, kinds=SEVERAL, seed=0):
        super().__init__()
        self.blocks = nn.ModuleList(Block(kind, seed + index) for index, kind in enumerate(kinds))
        self.requires_grad_(False).eval()

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@torch.no_grad()
def run(model, seed=0, device="cpu"):
    return model(torch.randn(1, 40, WIDTH, generator=torch.Generator().manual_seed(seed)).to(device)).cpu()


def adapters(folder, families, blocks):
    """By family, the path of a file that lycoris-lora or PEFT wrote. "norm" changes the norms."""

    def twin(family):
        def block():
            return {"norm": nn.LayerNorm(WIDTH)} if family == "norm" else {"layer": float_linear(WIDTH, WIDTH)}

        return nn.ModuleDict({"blocks": nn.ModuleList(nn.ModuleDict(block()) for _ in range(blocks))})

    return {family: write(family, folder, twin(family)).path for family in families}
