import pytest

from tests.support.models import tiny_flux


@pytest.fixture
def model():
    return tiny_flux()


@pytest.fixture
def out(tmp_path):
    """In a folder of its own, so that anything left behind shows."""
    return tmp_path / "out" / "ein Stil 風.safetensors"
