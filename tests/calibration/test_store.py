"""Finding, resuming and merging calibrations, and what happens when the disk or the file is at fault."""

import errno
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import loragraft
from loragraft.calibration import file
from tests.calibration.support import (
    Pipeline,
    attach,
    calibrate,
    correlated,
    generate,
    is_hooked,
    mlp,
    second_moment,
    seeded,
    statistic,
    true_moment,
)
from tests.support.files import write_lora
from tests.support.models import error, quantize, tiny_flux


def stored(folder, **settings):
    model = mlp()
    graft = attach(model, folder, **settings)
    generate(model)
    return graft.calibrator.status().path


def fingerprint(model):
    return attach(model, capture=False).calibrator.fingerprint


def test_the_fingerprint_follows_contents_and_not_circumstances(tmp_path):
    from accelerate import cpu_offload

    expected = fingerprint(mlp())
    tuned, adapted = mlp(), mlp()
    tuned[2].weight.mul_(1.002)
    write_lora(tmp_path / "a.safetensors", adapted, ["0"])
    graft = attach(adapted, calibration="off")
    graft.apply({tmp_path / "a.safetensors": 1.0})
    assert len({expected, fingerprint(mlp(1)), fingerprint(tuned)}) == 3
    assert graft.calibrator.fingerprint == expected
    assert fingerprint(mlp().bfloat16()) == expected
    assert fingerprint(cpu_offload(mlp(), "cpu")) == expected
    assert fingerprint(torch.compile(mlp())) == expected
    assert fingerprint(Pipeline(unet=mlp(), text_encoder=mlp(5), vae=mlp(6))) == expected


def test_the_fingerprint_survives_sdnq_drawing_its_svd_anew():
    first, second = (quantize(tiny_flux(None), use_svd=True, svd_rank=8) for _ in range(2))
    assert not torch.equal(first.transformer_blocks[0].attn.to_q.weight, second.transformer_blocks[0].attn.to_q.weight)
    assert fingerprint(first) == fingerprint(second) != fingerprint(tiny_flux(seed=1, use_svd=True, svd_rank=8))


def test_a_meta_model_is_left_alone(tmp_path):
    model = mlp().to("meta")
    graft = attach(model, tmp_path)
    assert not is_hooked(model) and graft.calibrator.current() is None
    with pytest.raises(ValueError, match="meta"), graft.calibrating():
        pass


def test_a_swapped_text_encoder_does_not_get_the_old_ones_statistics():
    pipeline = Pipeline(unet=mlp(), text_encoder=mlp(1))
    graft = attach(pipeline)
    with graft.calibrating():
        pipeline.unet(pipeline.text_encoder(correlated(64)))
    other = Pipeline(unet=mlp(), text_encoder=mlp(2))
    swapped = attach(other)
    assert statistic(graft, "text_encoder.0") and statistic(swapped, "unet.0")
    assert statistic(swapped, "text_encoder.0") is None


def test_settings_start_and_stop_the_capture(tmp_path):
    model = mlp()
    graft = attach(model, tmp_path, capture=False)
    for change, watched in (({}, False), ({"capture": True}, True), ({"calibration": "off"}, False)):
        graft.settings = replace(graft.settings, **change)
        assert is_hooked(model) == watched
    graft.settings = loragraft.Settings(data_dir=stored(tmp_path / "other").parent)
    assert not is_hooked(model) and graft.calibrator.status().state == "stored"


def test_restart_keeps_the_old_one_in_use_and_delete_removes_it(tmp_path):
    path, model = stored(tmp_path), mlp()
    calibrator = attach(model, tmp_path).calibrator
    old = calibrator.current().id
    calibrator.restart()
    generate(model, 47, start=100)
    assert (calibrator.status().state, calibrator.current().id) == ("capturing", old)
    generate(model, 1)
    assert old != calibrator.current().id == file.read(path).id and not is_hooked(model)
    calibrator.delete()
    assert calibrator.current() is None and is_hooked(model) and not list(tmp_path.iterdir())


def test_an_rms_file_works_while_a_new_capture_adds_the_sketch(tmp_path):
    stored(tmp_path, calibration="rms")
    model = mlp()
    assert attach(model, tmp_path, calibration="rms").calibrator.current().kind == "rms" and not is_hooked(model)
    graft = attach(model, tmp_path)
    assert statistic(graft, "0").weighting("covariance").source == "rms" and is_hooked(model)
    generate(model)
    assert statistic(graft, "0").weighting("covariance").source == "covariance" and not is_hooked(model)


@pytest.mark.parametrize(("ending", "kept"), [("detach", 20), ("kill", 16)])
def test_an_interrupted_capture_resumes(tmp_path, ending, kept):
    first = mlp()
    graft = attach(first, tmp_path / "live")
    generate(first, 20)
    if ending == "detach":
        graft.detach()
    shutil.copytree(tmp_path / "live", tmp_path / "left")
    model = mlp()
    graft = attach(model, tmp_path / "left")
    assert graft.calibrator.current() is None and graft.calibrator.status().forwards == kept
    generate(model, 48 - kept, start=kept)
    found = statistic(graft, "0")
    assert found.tokens == 48 * 40 and len(list((tmp_path / "left").iterdir())) == 1
    assert error(second_moment(found), true_moment(*(correlated(40, seed=seed) for seed in range(48)))) < 0.01


def test_an_interrupted_block_stores_nothing_and_the_next_resumes_it():
    model = mlp()
    graft = attach(model, capture=False)
    with pytest.raises(KeyboardInterrupt), graft.calibrating():
        model(correlated(50))
        raise KeyboardInterrupt
    assert graft.calibrator.current() is None and not is_hooked(model)
    calibrate(graft, model, correlated(70))
    assert statistic(graft, "0").tokens == 120
    calibrate(graft, model, correlated(70))
    assert statistic(graft, "0").tokens == 70


def test_a_block_without_a_forward_keeps_the_stored_one(tmp_path, caplog):
    path, model = stored(tmp_path), mlp()
    assert calibrate(attach(model, tmp_path), model).id == file.read(path).id
    assert "nothing is stored" in caplog.text


def test_merging_equals_capturing_both(tmp_path):
    inputs, model = [correlated(300), correlated(100, seed=1, directions=3).flip(-1) * 2], mlp()
    parts = [calibrate(attach(model, tmp_path / str(n)), model, x) for n, x in enumerate(inputs)]
    graft = attach(model, tmp_path / "0")
    graft.calibrator.merge([parts[1], parts[1]])
    merged = statistic(graft, "0")
    calibrate(graft, model, *inputs)
    both, moment = statistic(graft, "0"), true_moment(*inputs)
    assert (merged.tokens, merged.samples) == (both.tokens, both.samples) and error(merged.rms, both.rms) < 1e-6
    # It has been rounded to 8 bits twice, not once.
    assert error(second_moment(merged), moment) < 2 * error(second_moment(both), moment) < 0.02
    other = mlp(1)
    with pytest.raises(ValueError, match="this checkpoint"):
        attach(other).calibrator.merge(parts)


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped"])
def test_a_torn_file_is_reported_once_and_replaced(tmp_path, caplog, damage):
    path = stored(tmp_path)
    good = path.read_bytes()
    path.write_bytes({"empty": b"", "cut": good[:-100], "flipped": good[:-1] + bytes([good[-1] ^ 1])}[damage])
    model = mlp()
    graft = attach(model, tmp_path)
    assert graft.apply({}).calibration is None and path.name in graft.calibrator.status().problem
    generate(model)
    assert len(caplog.records) == 1 and file.read(path).id == graft.calibrator.current().id


def test_a_newer_file_is_kept_and_ours_goes_beside_it(tmp_path, caplog):
    path = stored(tmp_path)
    with safe_open(path, "pt") as opened:
        metadata = opened.metadata()
    save_file({name: value.clone() for name, value in load_file(path).items()}, path, metadata | {"version": "3"})
    newer = path.read_bytes()
    assert stored(tmp_path) != path and path.read_bytes() == newer
    model = mlp()
    assert attach(model, tmp_path).calibrator.current() is not None and not is_hooked(model)
    assert len(caplog.records) == 1 and "newer version" in caplog.text


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_refuses_loses_neither_the_old_file_nor_the_new_capture(tmp_path, caplog, monkeypatch, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    path, model = stored(tmp_path), mlp()
    old, calibrator = path.read_bytes(), attach(model, tmp_path).calibrator
    monkeypatch.setattr(*((os, "fsync") if code == errno.ENOSPC else (Path, "mkdir")), refuse)
    calibrator.restart()
    generate(model, start=100)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == old
    assert calibrator.current().id != file.read(path).id and not is_hooked(model)
    assert len(caplog.records) == 1 and os.strerror(code) in calibrator.status().problem


def test_a_data_folder_that_is_a_file(tmp_path, caplog):
    (tmp_path / "file").write_text("x")
    model = mlp()
    graft = attach(model, tmp_path / "file")
    generate(model)
    assert graft.calibrator.current() is not None and len(caplog.records) == 1


def test_a_kill_during_a_write_leaves_the_old_file(tmp_path):
    path = stored(tmp_path)
    old = path.read_bytes()
    program = (
        "import os, sys, pathlib, dataclasses; from loragraft.calibration import file;"
        "path = pathlib.Path(sys.argv[1]); os.fsync = lambda fd: (os.ftruncate(fd, 99), os._exit(9));"
        "file.write(dataclasses.replace(file.read(path), forwards=1), path)"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(loragraft.__file__).parents[1])}
    assert subprocess.run([sys.executable, "-c", program, path], env=environment, check=False).returncode == 9
    (left,) = tmp_path.glob("*.tmp")
    assert path.read_bytes() == old
    os.utime(left, (0, 0))
    attach(mlp(), tmp_path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("fault", [MemoryError(), RuntimeError("unable to mmap: Cannot allocate memory (12)")])
def test_a_passing_lack_of_memory_neither_condemns_nor_replaces_the_file(tmp_path, monkeypatch, fault):
    def refuse(*_):
        raise fault

    path, model = stored(tmp_path), mlp()
    good = path.read_bytes()
    with monkeypatch.context() as scarce:
        scarce.setattr(file, "safe_open", refuse)
        graft = attach(model, tmp_path)
        generate(model, start=100)
        assert graft.apply({}).calibration is None and "can't be read now" in graft.calibrator.status().problem
    assert graft.apply({}).calibration == file.read(path).id and graft.calibrator.status().problem is None
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == good


@pytest.mark.parametrize("kind", ["rms", "covariance"])
def test_a_manual_capture_that_finished_meanwhile_stays(tmp_path, kind):
    slow, other = mlp(), mlp()
    graft = attach(slow, tmp_path, calibration=kind)
    generate(slow, 30)
    manual = calibrate(attach(other, tmp_path, calibration=kind, capture=False), other, correlated(200)).id
    generate(slow, 18)
    assert file.read(graft.calibrator.status().path).id == manual


def test_a_restart_outlasts_the_model(tmp_path):
    path = stored(tmp_path)
    old, graft = file.read(path).id, attach(mlp(), tmp_path)
    graft.calibrator.restart()
    graft.detach()
    attach(model := mlp(), tmp_path)
    generate(model, start=100)
    assert file.read(path).id != old and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("asks", [True, False])
def test_two_hosts_sharing_a_folder_agree_on_the_first_to_finish(tmp_path, asks):
    slow = mlp()
    graft = attach(slow, tmp_path)
    generate(slow, 30, start=100)
    first = file.read(stored(tmp_path)).id
    if not asks:
        generate(slow, 18, start=200)
    assert graft.calibrator.current().id == first and not is_hooked(slow)
    assert [file.read(path).id for path in tmp_path.iterdir()] == [first]


def test_flux_fits_the_file_and_the_gpu(tmp_path):
    """Sizes per channel are measured on one layer; the channels are FLUX.1-dev's, with T5-XXL's and CLIP-L's."""
    from loragraft.calibration.capture.buffers import DEVICE_BYTES
    from loragraft.calibration.capture.sketch import sums_length

    model = seeded(lambda: nn.Linear(3072, 1))
    graft = attach(model, tmp_path)
    calibrate(graft, model, correlated(80, 3072))
    shared = 19 * (8 * 3072 + 2 * 12288) + 38 * (2 * 3072 + 15360) + 64 + 4096 + 2 * 256 + 768 + 5 * 3072
    unshared = shared + (19 * 4 + 38 * 3) * 3072 + 24 * (6 * 4096 + 10240) + 12 * (5 * 768 + 3072)
    assert graft.calibrator.status().bytes / 3072 * unshared <= 250e6
    assert 4 * sums_length(shared - 76 * 3072, True) <= DEVICE_BYTES <= 450e6  # modulation is summed on the host
