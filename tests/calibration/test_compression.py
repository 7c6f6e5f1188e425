"""What calibration buys at a model's output, and the 8-bit factors."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from loragraft.deltas import Dense, Kronecker, LowRank
from loragraft.deltas.packed import PackedLowRank
from loragraft.hosting import compression
from loragraft.layers.discovery import discover
from loragraft.settings import Settings
from tests.calibration.support import attach, calibrate, correlated, seeded, statistic
from tests.support.files import write_lokr
from tests.support.models import changes, error, quantize

WIDTH, RANK = 128, 16


def layer():
    return seeded(lambda: nn.Sequential(nn.Linear(WIDTH, 256)))


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def hosted(model, path, **settings):
    """The report's row, the hosted change, and the graft."""
    graft = attach(model, mode="svd", rank=RANK, capture=False, **settings)
    calibrate(graft, model, correlated(2048, WIDTH).view(64, -1, WIDTH))
    reports = []
    (change,) = changes(model, ["0"], lambda: reports.append(graft.apply({path: 1.0}))).values()
    return reports[0].layers[0], change, graft


def test_each_step_beats_the_last_on_unseen_inputs_in_the_same_memory(tmp_path):
    path, unseen = tmp_path / "lokr.safetensors", correlated(512, WIDTH, seed=1)[0]
    delta = write_lokr(path, layer(), ["0"], size=0.2)["0"]
    cases = [{"calibration": "rms", "route": "fold"}, {"route": "fold"}, {}]
    rows, found, _ = zip(*(hosted(quantize(layer()), path, **case) for case in cases), strict=True)
    rms, folded, packed = (error(unseen @ change.T, unseen @ delta.T) ** 2 for change in found)
    assert packed < 0.8 * folded and folded < 0.5 * rms
    assert [(row.route, row.rank, row.weighting) for row in rows] == [
        ("fold", RANK, "rms"),
        ("fold", RANK, "covariance"),
        ("branch", 2 * RANK - 1, "covariance"),
    ]
    assert [row.packed for row in rows] == [False, False, True]
    assert rows[2].bytes <= 2 * RANK * (WIDTH + 256)


@pytest.mark.parametrize("calibration", ["off", "rms", "covariance"])
@pytest.mark.parametrize("rank", [24, 128])
def test_retained_is_what_is_retained(tmp_path, calibration, rank):
    delta = noise(256, rank) @ noise(rank, WIDTH, seed=1) / 100
    save_file({"0.diff": delta}, tmp_path / "diff.safetensors")
    row, change, graft = hosted(layer(), tmp_path / "diff.safetensors", calibration=calibration)
    root = torch.eye(WIDTH)
    if calibration != "off":
        weighting = statistic(graft, "0").weighting(calibration)
        root = torch.cat([weighting.root.diag(), *([] if weighting.basis is None else [weighting.basis])], 1)
    assert not row.exact and 1 - row.retained == pytest.approx(error(change @ root, delta @ root) ** 2, rel=0.05)


def test_factors_that_lose_nothing_in_16_bits_are_not_packed(tmp_path):
    delta = noise(256, RANK) @ noise(RANK, WIDTH, seed=1) / 100
    save_file({"0.diff": delta}, tmp_path / "diff.safetensors")
    row, change, _ = hosted(layer(), tmp_path / "diff.safetensors")
    assert row.exact and row.rank == RANK and error(change, delta) < 1e-4


def test_auto_does_not_pack_into_something_slower_than_the_exact_terms():
    model, ranks = layer(), []
    graft = attach(model, capture=False)
    calibration, (target,) = calibrate(graft, model, correlated(256, WIDTH)), graft.model.layers
    term = Kronecker(noise(4, 4), noise(64, 32))
    for mode in ("auto", "svd"):
        job = compression.CompressionJob(target, (term,), (), target.weight, RANK, lambda term: True, 0)
        ((_, result),) = compression.compress([job], calibration, Settings(mode=mode))
        ranks.append(result.terms[0].max_rank)
    assert ranks == [RANK, 2 * RANK - 1]


def test_terms_that_stay_exact_count_towards_retained():
    model = layer()
    (target,) = discover(model).layers
    rest, kept = Dense(noise(256, WIDTH)), LowRank(noise(256, 2, seed=1), noise(2, WIDTH, seed=2))
    job = compression.CompressionJob(target, (rest,), (kept,), target.weight, RANK, lambda term: True, 0)
    ((_, result),) = compression.compress([job], None, Settings())
    expected = error(result.terms[0].dense() + kept.dense(), rest.dense() + kept.dense()) ** 2
    assert 1 - result.retained == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e4])
def test_packed_factors_are_one_matrix_in_every_form(dtype, size):
    factors = LowRank(noise(40, 12), noise(12, 4096, seed=1) * torch.logspace(0, -6, 12)[:, None] * size, scale=0.5)
    packed, x = PackedLowRank.of(factors), noise(5, 4096, seed=2) * 5000
    dense = packed.dense()
    assert error(dense, factors.dense()) < 0.015
    assert error(packed.transposed().dense().T, dense) < 1e-6 and error(packed.as_low_rank().dense(), dense) < 1e-6
    assert error(packed.select(slice(3, 9)).dense(), dense[3:9]) < 1e-6
    held = packed.to(dtype=dtype)
    assert torch.equal(held.gains.float(), packed.gains)
    assert error(held.product(x.to(dtype)).float() * held.scale, x @ dense.T) < 3 * torch.finfo(dtype).eps + 1e-6
