import importlib.util
import os

import pytest
import torch

# Both are read on import, by packages that the tests load later.
os.environ.setdefault("SDNQ_USE_TORCH_COMPILE", "0")
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
elif importlib.util.find_spec("triton"):
    import triton

    # SDNQ's own int8 kernel needs one, and counts on its compiled dequantizer (off in tests) to set it.
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def own_data_folder(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's calibration."""
    monkeypatch.setenv("LORAGRAFT_DATA_DIR", str(tmp_path_factory.mktemp("data")))
