"""Layers that fetch and cast their own weights, in one format of each kind."""

from types import SimpleNamespace

import torch
from comfy.model_management import raise_if_interrupted as run_every_op
from torch import nn
from torch.nn import functional


class CastWeightBiasOp:
    comfy_cast_weights = True
    weight_function = bias_function = ()


class QuantizedTensor(torch.Tensor):
    """int8 codes and a scale for each row. Like the real class, it claims the dtype that it decodes to."""

    layout_cls = "int8"

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self._qdata, self._scale = codes, scale

    @classmethod
    def of(cls, weight):
        scale = weight.abs().amax(1, keepdim=True) / 127
        return cls((weight / scale).round().to(torch.int8), scale)

    def dequantize(self):
        return self._qdata * self._scale

    def __tensor_flatten__(self):
        return ["_qdata", "_scale"], None

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function in (torch.ops.aten.detach.default, torch.ops.aten.to.dtype_layout):
            return cls(args[0]._qdata, args[0]._scale)
        raise NotImplementedError(f"{function} on quantized codes")


class GGMLTensor(torch.Tensor):
    """GGUF's Q8_0 blocks. Its `shape` is the weight's, its copies are itself, and it carries ComfyUI's patches."""

    patches = ()

    @classmethod
    def of(cls, weight):
        values = weight.view(-1, 32)
        scale = (values.abs().amax(1, keepdim=True) / 127).half()
        blocks = torch.cat([scale.view(torch.uint8), (values / scale).round().to(torch.int8).view(torch.uint8)], 1)
        tensor = blocks.view(len(weight), -1).as_subclass(cls)
        tensor.tensor_type, tensor.tensor_shape = SimpleNamespace(name="Q8_0"), weight.shape
        return tensor

    @property
    def shape(self):
        return self.tensor_shape

    def clone(self):
        return self

    def detach(self):
        return self


def decoded(tensor):
    if isinstance(tensor, GGMLTensor):
        blocks = tensor.as_subclass(torch.Tensor).view(-1, 34)
        weight = (blocks[:, 2:].view(torch.int8) * blocks[:, :2].view(torch.float16)).float().view(tensor.shape)
        return applied(tensor.patches, weight)
    return tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor.to(torch.float32, copy=True)


def applied(functions, tensor):
    for function in functions:
        tensor = function(tensor)
    return tensor


def fetched(module):
    bias = None if module.bias is None else applied(module.bias_function, decoded(module.bias))
    return applied(module.weight_function, decoded(module.weight)), bias


def cast_bias_weight(module, input, offloadable):
    """A loan, whose bias lies in a buffer that is reused once it has been returned."""
    assert offloadable and not isinstance(module.weight, GGMLTensor)
    return *fetched(module), "loan"


def uncast_bias_weight(module, weight, bias, loan):
    bias.fill_(torch.nan)


class Linear(nn.Linear, CastWeightBiasOp):
    def __init__(self, weight, bias):
        super().__init__(weight.shape[1], weight.shape[0], device="meta")
        self.weight, self.bias = nn.Parameter(weight, False), nn.Parameter(bias, False)

    def get_weight(self, tensor, dtype):
        return decoded(tensor).to(dtype)

    def cast_bias_weight(self, input):
        assert isinstance(self.weight, GGMLTensor)
        return fetched(self)

    def forward(self, input):
        run_every_op()
        return functional.linear(input, *fetched(self))


class RMSNorm(nn.Module, CastWeightBiasOp):
    """It has no forward: several of ComfyUI's models read a norm's weight, and never call the norm."""

    def __init__(self, weight):
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight, False), None


def linear_input_act(linear, x, input_act):
    x = functional.gelu(x, approximate="tanh")
    return functional.linear(x, *fetched(linear)) if isinstance(linear.weight, QuantizedTensor) else linear(x)
