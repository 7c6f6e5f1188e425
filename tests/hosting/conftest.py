import pytest

from tests.support.files import linears, write_lokr, write_lora
from tests.support.models import tiny_flux


@pytest.fixture
def model():
    return tiny_flux()


@pytest.fixture
def lora(model, tmp_path):
    write_lora(tmp_path / "lora.safetensors", model, linears(model, "attn"))
    return tmp_path / "lora.safetensors"


@pytest.fixture
def lokr(model, tmp_path):
    write_lokr(tmp_path / "lokr.safetensors", model, linears(model, "blocks"), seed=1)
    return tmp_path / "lokr.safetensors"
