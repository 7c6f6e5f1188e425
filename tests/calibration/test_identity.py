"""Which stored calibration, and which restoring LoRA, belongs to which model."""

import copy
import shutil
from pathlib import Path

import pytest
import torch

import loragraft
from loragraft.calibration import file
from loragraft.calibration.store import StoredCalibration, delete_stored, list_stored
from loragraft.graft import ShellGraft
from loragraft.host import Host
from tests.calibration.support import attach, calibrate, correlated, formula_model, generate, is_hooked, mlp, statistic
from tests.support.models import error, quantize, run_flux, tiny_flux

V1_SVD = Path(__file__).parents[1] / "formats" / "calibration-v1-svd.safetensors"


def with_svd(weights_dtype="uint4", tuned=0.0):
    """Quantized on load, so with other codes each time. `tuned` is the relative change of its attention's weights."""
    model = tiny_flux(None)
    for name, weight in model.named_parameters():
        if "attn" in name and weight.ndim == 2:
            weight += tuned * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(1))
    return copy.deepcopy(model), quantize(model, weights_dtype, use_svd=True)


@pytest.fixture(autouse=True)
def seeded_draws():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def test_relatives_with_svd_keep_a_calibration_each_and_every_load_finds_its_own(tmp_path):
    relatives, ids = [("uint2", 0.0), ("uint4", 0.0), ("int8", 0.0), ("uint4", 0.03)], []
    for relative in relatives:
        graft = attach(model := with_svd(*relative)[1], tmp_path, capture=False)
        assert graft.calibrator.current() is None
        with graft.calibrating():
            run_flux(model)
        ids.append(graft.calibrator.current().id)
    models = [with_svd(*relative)[1] for relative in relatives]
    assert [attach(model, tmp_path).calibrator.current().id for model in models] == ids
    assert len(list_stored(tmp_path)) == 4


def test_an_ip_adapter_leaves_the_calibration_in_use(tmp_path):
    from diffusers import UNet2DConditionModel

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    unet = UNet2DConditionModel(block_out_channels=[32], cross_attention_dim=32, layers_per_block=1, **blocks)
    graft = attach(unet, tmp_path, capture=False)
    with graft.calibrating(), torch.no_grad():
        unet(torch.randn(1, 4, 8, 8), 1, torch.randn(1, 4, 32))
    before, layers = graft.apply({}).calibration, len(graft.model.layers)
    projection = {"proj.weight": (128, 16), "proj.bias": (128,), "norm.weight": (32,), "norm.bias": (32,)}
    keys = [f"{index}.to_{leaf}_ip.weight" for index in range(1, len(unet.attn_processors), 2) for leaf in "kv"]
    image_proj = {name: torch.randn(shape) for name, shape in projection.items()}
    unet._load_ip_adapter_weights([{"image_proj": image_proj, "ip_adapter": {key: torch.eye(32) for key in keys}}])
    assert graft.apply({}).calibration == before is not None and len(graft.model.layers) > layers


@pytest.mark.parametrize("infix", ["", ".v1"])
def test_a_version_1_file_for_svd_is_used_under_its_id_and_never_written(tmp_path, infix):
    sample = file.read(V1_SVD)
    old = shutil.copy(V1_SVD, tmp_path / f"{sample.checkpoint}{infix}.safetensors")
    model, x = formula_model()
    graft = attach(model, tmp_path)
    assert graft.apply({}).calibration == sample.id and not is_hooked(model)
    assert error(statistic(graft, "0").rms, x.square().mean(0).sqrt()) < 1e-6
    with graft.calibrator.calibrating(add=True):
        model(x)
    assert statistic(attach(formula_model()[0], tmp_path), "0").tokens == 80
    assert old.read_bytes() == V1_SVD.read_bytes()
    graft.calibrator.delete()
    assert not list(tmp_path.iterdir())


def test_a_version_1_file_can_be_merged_and_a_version_1_capture_resumes(tmp_path):
    sample = file.read(V1_SVD)
    graft = attach(formula_model()[0], tmp_path / "merged")
    graft.calibrator.merge([sample])
    assert statistic(attach(formula_model()[0], tmp_path / "merged"), "0").tokens == 40
    shutil.copy(V1_SVD, partial := tmp_path / f"{sample.checkpoint}.v1.manual.partial")
    model, x = formula_model()
    calibrate(graft := attach(model, tmp_path), model, x)
    assert statistic(graft, "0").tokens == 80 and not partial.exists()


def test_a_restoring_lora_on_other_codes_is_said(tmp_path):
    path = tmp_path / "restore.safetensors"
    first, second, third = map(tiny_flux, ("uint2", "uint2", "uint3"))
    attach(first, capture=False).restore(tiny_flux(None), path, rank=4)
    assert not attach(second, capture=False).apply({path: 1.0}).warnings
    other = attach(third, capture=False)
    for report in (other.inspect(path), other.apply({path: 1.0}), other.export(tmp_path / "exported.safetensors")):
        assert "'restore.safetensors': it undoes the quantization error of another checkpoint" in report.warnings[0]


def test_restore_replaces_its_own_file_unasked_and_not_a_relatives(tmp_path):
    path = tmp_path / "restore.safetensors"
    for _ in range(2):
        reference, model = with_svd()
        graft = attach(model, capture=False)
        graft.restore(reference, path, rank=4)
    assert not graft.apply({path: 1.0}).warnings
    for reference, relative in (with_svd("uint2"), with_svd(tuned=0.03)):
        with pytest.raises(FileExistsError):
            attach(relative, capture=False).restore(reference, path, rank=4)


def test_the_folder_is_listed_by_the_names_that_hosts_gave(tmp_path):
    class Named(Host):
        checkpoint_name = "first"

    first, second = mlp(), mlp(1)
    graft = ShellGraft(Named({"": first}), loragraft.Settings(data_dir=tmp_path))
    generate(first)
    with pytest.raises(KeyboardInterrupt), (stopped := attach(second, tmp_path, capture=False)).calibrating():
        second(correlated(40))
        raise KeyboardInterrupt
    status, unfinished = graft.calibration_status(), stopped.calibrator.status()
    listed = {each.fingerprint: each for each in list_stored(tmp_path)}
    assert listed[status.fingerprint] == StoredCalibration(status.fingerprint, "first", status.bytes, True)
    assert not listed[unfinished.fingerprint].finished and unfinished.stopped_forwards == 1
    delete_stored(tmp_path, status.fingerprint)
    graft.refresh_calibration()
    assert graft.calibration_status().id is None and is_hooked(first) and len(list_stored(tmp_path)) == 1
