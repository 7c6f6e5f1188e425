"""Restore on Nunchaku's fused, cut and reordered layers. They are stand-ins that run an emulation of its kernels."""

import copy

import pytest
import torch

import loragraft
from tests.nunchaku import flavours, flux_v1, stand_ins
from tests.nunchaku.test_flavours import checkpoint_of, make
from tests.support.models import error


@pytest.mark.parametrize("flavour", ["flux v1", "flux v2", "qwen", "z-image"])
@torch.no_grad()
def test_each_error_reaches_its_rows_and_columns(flavour, out, tmp_path):
    architecture, source, model = make(flavour)
    original = copy.deepcopy(source)
    graft = loragraft.attach(model, loragraft.Settings(capture=False), checkpoint=checkpoint_of(model, tmp_path))
    # The stand-ins hold their float model almost exactly, so the original is given an error to find.
    generator = torch.Generator().manual_seed(0)
    for name in {part.name for layer in graft.model.layers if layer.quantized for part in layer.parts}:
        weight = original.get_submodule(name).weight
        up, down = (torch.randn(size, 2, generator=generator) for size in weight.shape)
        weight += 0.2 * weight.std() * up @ down.T
    with graft.calibrating():
        flavours.run(architecture, model)
    target = flavours.run(architecture, original)
    before = error(flavours.run(architecture, model), target)
    graft.restore(original, out, rank=16)
    graft.apply({out: 1})
    assert error(flavours.run(architecture, model), target) < 0.25 * before


def test_flux_v1_without_its_file_is_refused(out):
    source = flavours.float_model("flux")
    model = flux_v1.around(stand_ins.flux_v2(source))
    with pytest.raises(loragraft.AdapterError, match="can't be restored"):
        loragraft.attach(model, loragraft.Settings(capture=False)).restore(source, out)
    assert not list(out.parent.iterdir())
