import pytest

from tests.adapters.helpers import reseed
from tests.support.models import tiny_flux


@pytest.fixture(autouse=True)
def same_noise():
    reseed()


@pytest.fixture(scope="package")
def flux():
    """Shared, so tests leave it as they found it."""
    return tiny_flux()
