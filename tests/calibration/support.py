"""Small models, correlated inputs, and ways to read a calibration."""

import gc
import weakref

import torch
from torch import nn

import loragraft
from loragraft.calibration.capture.schedule import FORWARDS


def seeded(build, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return build().eval().requires_grad_(False)


def mlp(seed=0, width=96):
    return seeded(lambda: nn.Sequential(nn.Linear(width, 128), nn.GELU(), nn.Linear(128, width)), seed)


class Denoiser(nn.Module):
    """Projections that share an input, a layer that sees one token a step, and one that never runs."""

    def __init__(self, width=96):
        super().__init__()
        self.modulation, self.q, self.k, self.out, self.unused = (nn.Linear(width, width) for _ in range(5))

    def forward(self, x, timestep=None):
        shift = self.modulation(x.mean(1))[:, None]
        return self.out(self.q(x) * self.k(x).sigmoid() + shift)


class Pipeline:
    def __init__(self, **components):
        vars(self).update(components)


def correlated(rows, width=96, seed=0, directions=8):
    """(1, rows, width): a few strong directions, the same for every seed, over uneven noise."""
    mixing = torch.randn(directions, width, generator=torch.Generator().manual_seed(999))
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(rows, width, generator=generator) * torch.linspace(0.1, 0.6, width)
    return (torch.randn(rows, directions, generator=generator) @ mixing + noise)[None]


def attach(model, folder=None, **settings):
    return loragraft.attach(model, loragraft.Settings(data_dir=folder, **settings))


def generate(model, forwards=FORWARDS, rows=40, start=0):
    for step in range(start, start + forwards):
        model(correlated(rows, seed=step))


def finishes_and_frees_its_sums(graft, model, rows=40):
    """Whether a whole automatic capture does, without a garbage collection."""
    accumulator = weakref.ref(graft.calibrator._session.capture._accumulator)
    gc.disable()
    try:
        generate(model, rows=rows)
        return graft.calibrator.current() is not None and accumulator() is None
    finally:
        gc.enable()


def calibrate(graft, model, *inputs):
    with graft.calibrating():
        for x in inputs:
            model(x)
    return graft.calibrator.current()


def statistic(graft, key):
    layer = next(layer for layer in graft.model.layers if layer.key == key)
    return graft.calibrator.current().of(layer)


def second_moment(found):
    basis = found.basis()
    low_rank = basis @ basis.T
    return low_rank + torch.diag(found.rms.square() - low_rank.diagonal())


def true_moment(*inputs):
    rows = torch.cat([x.flatten(0, -2) for x in inputs]).double()
    return rows.T @ rows / len(rows)


def is_hooked(model):
    return any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())


def formula_model():
    """What the "svd" samples in tests/formats are calibrations of, and on what. Only the SVD depends on an RNG."""
    from sdnq import sdnq_post_load_quant

    model = nn.Sequential(nn.utils.skip_init(nn.Linear, 128, 128)).requires_grad_(False)
    model[0].weight.copy_((torch.arange(128.0 * 128).square() % 251).view(128, 128) / 256 - 0.5)
    model[0].bias.copy_(torch.arange(128.0) / 128)
    options = {"weights_dtype": "uint4", "use_svd": True, "svd_rank": 8, "add_skip_keys": False}
    quantized = seeded(lambda: sdnq_post_load_quant(model, **options))
    return quantized, torch.arange(40.0)[:, None] * torch.arange(1.0, 129) % 7 - 2
