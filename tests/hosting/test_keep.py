"""`mode="auto"` is exact, or keeps `Settings.keep`, or says that it couldn't."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import loragraft
from loragraft import Settings, Use
from loragraft.graft import ShellGraft
from loragraft.host import DiffusersHost
from loragraft.hosting import download, planner
from loragraft.layers.sdnq.fold import SDNQFold
from loragraft.layers.sdnq.layer import SDNQLayer
from loragraft.routes.branch import Branch
from tests.kernels.conftest import kernels  # noqa: F401 (a fixture)
from tests.support import oracles
from tests.support.files import write_lokr
from tests.support.layers import KINDS, float_linear
from tests.support.models import changes, error

WIDTH, RANK = 256, 16


def holding(kind="sdnq-uint4", count=1):
    return nn.Sequential(*(KINDS[kind](float_linear(WIDTH, WIDTH, seed=seed))[0] for seed in range(count)))


def attach(model, **options):
    return loragraft.attach(model, Settings(**{"capture": False, "rank": RANK} | options))


def write_diff(path, decay, count=1):
    """Diffs whose singular values fall by `decay` each, so that rank r keeps about 1 - decay²ʳ."""
    generator, diffs = torch.Generator().manual_seed(0), {}
    for index in range(count):
        left, right = torch.linalg.qr(torch.randn(2, WIDTH, WIDTH, generator=generator)).Q
        diffs[str(index)] = left * decay ** torch.arange(WIDTH) @ right
    save_file({f"{name}.diff": diff for name, diff in diffs.items()}, path)
    return diffs


def hosted(model, path, diffs, use=1.0, **options):
    """The report, once each row's `retained` is checked against what its layer then computes."""
    graft, reports = attach(model, **options), []
    found = changes(model, diffs, lambda: reports.append(graft.apply({path: use})))
    graft.detach()
    for row in reports[0].layers:
        assert 1 - error(found[row.name], diffs[row.name]) ** 2 == pytest.approx(row.retained, abs=2e-3)
    return reports[0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.safetensors"


@pytest.fixture
def large_diffs(monkeypatch):
    monkeypatch.setattr(planner, "DENSE_BYTES", 0)


def fold_first(monkeypatch, limit, beside):
    """SDNQ's layers get routes like Nunchaku's: a fold of `limit` ranks, and perhaps a branch in reserve."""

    class LimitedFold(SDNQFold):
        in_reserve = False

        def max_rank(self, layer):
            return limit

        def cost(self, layer, terms):
            return super().cost(layer, terms) if sum(term.max_rank for term in terms) <= limit else None

    monkeypatch.setattr(SDNQLayer, "routes", (LimitedFold(), *[Branch(in_reserve=True)] * beside))


@pytest.mark.parametrize("kind", ["float32", "sdnq-uint4", "sdnq-int8-matmul", "gguf-q4", "fp8-cast"])
@pytest.mark.parametrize("family", ["lokr-whole", "loha", "dora-lokr", "boft", "full"])
def test_the_default_is_exact_even_at_a_low_rank(tmp_path, kind, family):
    twin = oracles.tree({"0": float_linear(WIDTH, WIDTH)})
    model = holding(kind)
    report = attach(model, rank=2).apply({oracles.write(family, tmp_path, twin).path: 1.0})
    assert [(row.exact, row.retained) for row in report.layers] == [(True, 1)] and not report.warnings


@pytest.mark.parametrize("options", [{"mode": "svd"}, {"route": "fold"}])
def test_an_svd_or_a_fold_that_is_asked_for_ignores_keep(path, options):
    model = holding()
    report = hosted(model, path, write_lokr(path, model, ["0"], size=1), **options)
    assert report.layers[0].rank == RANK and report.layers[0].retained < 0.5 and not report.warnings


@pytest.mark.parametrize(("keep", "rank"), [(0, 16), (0.7, 16), (0.9, 32), (0.99, 64)])
def test_a_large_diff_gets_the_rank_that_keep_needs(large_diffs, path, keep, rank):
    report = hosted(holding(count=2), path, write_diff(path, 0.96, 2), keep=keep)
    assert [row.rank for row in report.layers] == [rank] * 2 and not report.warnings
    assert all(row.retained >= keep for row in report.layers)


@pytest.mark.parametrize(("use", "rank"), [(1.0, 4 * RANK), (Use(max_rank=20), 20), (Use(max_rank=8), 8)])
def test_a_large_diff_stops_at_the_bound_and_says_so(large_diffs, path, use, rank):
    report = hosted(holding(), path, write_diff(path, 0.99), use)
    (row,), (warning,) = report.layers, report.warnings
    assert row.rank == rank
    assert f"less than 95% of their change, down to {int(100 * row.retained)}% at rank {rank} in 0" in warning
    assert "a.safetensors" in warning and 'mode="exact"' in warning


def test_a_diff_that_is_no_larger_than_the_factors_it_would_need_stays_exact(large_diffs, path):
    assert hosted(holding(), path, write_diff(path, 0.99), rank=32).layers[0].exact


def test_the_whole_file_decides_whether_its_diffs_are_held(monkeypatch, path):
    monkeypatch.setattr(planner, "DENSE_BYTES", 3 * WIDTH * WIDTH)
    exact = [hosted(holding(count=n), path, write_diff(path, 0.9, n)).adapters[0].exact for n in (1, 2)]
    assert exact == [True, False]


@pytest.mark.parametrize(("decay", "route", "exact"), [(0.9, "fold", False), (0.96, "branch", True)])
def test_a_layer_folds_if_that_keeps_enough_and_else_runs_exactly_beside(monkeypatch, path, decay, route, exact):
    fold_first(monkeypatch, 100, beside=True)
    report = hosted(holding(), path, write_diff(path, decay))
    assert (report.layers[0].route, report.layers[0].exact, report.warnings) == (route, exact, [])


@pytest.mark.parametrize(
    ("decay", "card", "rank", "warnings"), [(0.96, None, 64, 0), (0.99, None, 100, 1), (0.99, 250_000, 64, 1)]
)
def test_a_layer_that_can_only_fold_gets_a_higher_rank(monkeypatch, path, decay, card, rank, warnings):
    fold_first(monkeypatch, 100, beside=False)
    monkeypatch.setattr(planner, "card_memory", lambda device: card)
    report = hosted(holding(), path, write_diff(path, decay))
    assert (report.layers[0].route, report.layers[0].rank) == ("fold", rank)
    assert ["can only fold" in warning for warning in report.warnings] == [True] * warnings


def test_a_stack_that_overfills_a_fold_warns_of_each_adapter(monkeypatch, tmp_path):
    fold_first(monkeypatch, 64, beside=False)
    model, paths = holding(), [tmp_path / f"{name}.safetensors" for name in "ab"]
    for each in paths:
        write_diff(each, 0.97)
    graft = attach(model)
    assert not graft.apply({paths[0]: 1.0}).warnings
    assert [warning[:3] for warning in graft.apply(dict.fromkeys(paths, 1.0)).warnings] == ["'a.", "'b."]


def test_a_new_keep_holds_from_the_next_request(large_diffs, path):
    model = holding()
    write_diff(path, 0.96)
    graft = attach(model, keep=0.5)
    first = graft.apply({path: 1.0})
    graft.settings = Settings(capture=False, rank=RANK, keep=0.9)
    assert (first.layers[0].rank, graft.apply({path: 1.0}).layers[0].rank) == (16, 32)


def test_old_parameters_are_told_apart_by_whether_they_compress_alike(monkeypatch, path):
    model = holding()
    write_lokr(path, model, ["0"])
    graft = ShellGraft(DiffusersHost(model), Settings(capture=False))

    def alike(**options):
        return graft.compresses_as_released({path: 1.0}, Settings(rank=RANK, **options))

    assert alike(mode="svd") and alike(route="fold") and not alike(keep=0)
    fold_first(monkeypatch, 100, beside=True)
    assert alike(keep=0) and not alike()


@pytest.mark.parametrize("options", [{"keep": 95}, {"keep": "1"}, {"keep": float("nan")}, {"accelerate": "no"}])
def test_bad_settings_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Settings(**options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_factors_that_threads_bring_to_the_host_are_the_solvers(path, monkeypatch, dtype):
    model = nn.Sequential(*(float_linear(1024, 1024, seed=seed) for seed in range(40))).to("cuda", dtype)
    write_lokr(path, model, map(str, range(40)))
    monkeypatch.setattr(download, "SLAB_BYTES", 1 << 20)
    x, outputs = torch.randn(9, 1024, device="cuda", dtype=dtype), []
    for to_host in (download.Downloader.to_host, lambda self, tensor: tensor.cpu()):
        monkeypatch.setattr(download.Downloader, "to_host", to_host)
        attach(model, mode="svd", rank=100).apply({path: 1.0})
        outputs.append(torch.stack([layer(x) for layer in model]))
    assert torch.equal(*outputs)
