"""A LoRA written for a named reader. tests/webui loads such files in the real SD.Next."""

import pytest
from safetensors import safe_open

import loragraft
from tests.support.files import linears, write_lora
from tests.support.models import error, run_flux


@pytest.fixture
def graft(model, tmp_path):
    graft = loragraft.attach(model, loragraft.Settings(capture=False))
    write_lora(tmp_path / "in.safetensors", model, linears(model, "attn"), size=0.2)
    graft.apply({tmp_path / "in.safetensors": 0.5})
    return graft


def test_a_file_for_sdnext_has_its_spelling_and_the_same_effect(model, graft, out):
    expected = run_flux(model)
    graft.export(out, reader="sdnext")
    with safe_open(out, "pt") as file:
        assert "lora_transformer_transformer_blocks_0_attn_to_out_0.lora_down.weight" in file.keys()  # noqa: SIM118
    report = graft.apply({out: 1.0})
    assert not report.skipped and not report.warnings
    assert error(run_flux(model), expected) < 1e-5
    graft.apply({})
    assert error(run_flux(model), expected) > 1e-3


def test_an_unknown_reader_is_refused_before_anything_is_written(graft, out):
    with pytest.raises(ValueError, match="one of diffusers, comfyui, sdnext, kohya, not 'forge'"):
        graft.export(out, reader="forge")
    assert not out.parent.exists()
