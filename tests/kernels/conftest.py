"""Without a GPU these tests run the same kernels in Triton's interpreter."""

import importlib.util

import numpy as np
import pytest
import torch

from loragraft.kernels import devices


@pytest.fixture
def kernels(monkeypatch):
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    if not torch.cuda.is_available():
        monkeypatch.setattr(devices, "has_matrix_units", lambda device: device.type == "cpu")
        mend_interpreter(monkeypatch)
    devices.runs_kernels.cache_clear()
    yield
    devices.runs_kernels.cache_clear()


def mend_interpreter(monkeypatch):
    """In Triton 3.6 it multiplies bfloat16's bits as integers, truncates to it, and can't loop under NumPy 2.4.

    In 3.9 it refuses a mask that was broadcast from a scalar, which it holds as integers.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, load, patch_tensor = builder.cast_impl, builder.create_masked_load, interpreter._patch_lang_tensor

    def wide(value):
        if value.dtype.scalar == tl.bfloat16:
            return (value.data.astype(np.uint32) << 16).view(np.float32)
        return value.data

    def create_dot(self, a, b, total, *options):
        return handle(np.matmul(wide(a), wide(b), dtype=total.data.dtype) + total.data, total.dtype.scalar)

    def cast_impl(self, value, to):
        if to.scalar == tl.bfloat16:
            return handle(torch.tensor(value.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        if value.dtype.scalar == tl.bfloat16 and to.scalar == tl.float32:
            return handle(wide(value), tl.float32)
        return cast(self, value, to)

    def create_masked_load(self, pointers, mask, *options):
        return load(self, pointers, handle(mask.data.astype(bool), tl.int1), *options)

    def patch_lang_tensor(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(builder, "create_dot", create_dot)
    monkeypatch.setattr(builder, "create_masked_load", create_masked_load)
    monkeypatch.setattr(builder, "cast_impl", cast_impl)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_lang_tensor)
