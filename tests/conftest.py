import os

import pytest
import torch

# Both are read on import, by packages that the tests load later.
os.environ.setdefault("SDNQ_USE_TORCH_COMPILE", "0")
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def own_data_folder(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's calibration."""
    monkeypatch.setenv("LORAGRAFT_DATA_DIR", str(tmp_path_factory.mktemp("data")))
