"""Every kind of layer, made from a float `nn.Linear` by the real quantizer.

A builder returns the layer and its dense weight. That weight never comes from loragraft: it is the format's own
decoding, or what the layer's forward gives for the identity. Widths must be multiples of 128 (HIGGS: 256).
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn

from tests.support import stand_ins

F8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Kind:
    """kind: what loragraft calls it. dtype: its input's. routes: those that it has on a CPU.

    rounds: the dtype that it rounds its output to, if not `dtype`. noisy: it quantizes its input.
    """

    kind: str
    build: Callable
    dtype: torch.dtype = torch.float32
    routes: tuple[str, ...] = ("branch",)
    rounds: torch.dtype | None = None
    noisy: bool = False

    def __call__(self, linear):
        with torch.no_grad(), torch.random.fork_rng():
            torch.manual_seed(0)
            module, weight = self.build(copy.deepcopy(linear).to(self.dtype).requires_grad_(False))
        return module.eval(), weight.detach().double()


def float_linear(width=256, height=128, bias=True, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        linear = nn.Linear(width, height, bias=bias).requires_grad_(False)
    if bias:  # one that no kind's storage rounds
        linear.bias.copy_(linear.bias.to(torch.float8_e5m2).to(F8))
    return linear


def quantize_as(model, name):
    """In place, every linear whose widths fit. Returns the dense weights by module path."""
    weights = {}
    for path, module in list(model.named_modules()):
        multiple = 256 if name == "higgs" else 128
        if type(module) is nn.Linear and module.in_features % multiple == module.out_features % 128 == 0:
            layer, weights[path] = KINDS[name](module)
            model.set_submodule(path, layer)
    return weights


def read_off(module, dtype=torch.float32):
    """The weight as the forward uses it. Under 32 rows at a time, SDNQ leaves its input unquantized."""
    bias, module.bias = module.bias, None
    weight = torch.cat([module(rows) for rows in torch.eye(module.in_features, dtype=dtype).split(31)]).T
    module.bias = bias
    return weight


def _frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


def plain(linear):
    return linear, linear.weight


def sdnq(linear, **options):
    from sdnq import SDNQConfig, sdnq_post_load_quant

    config = SDNQConfig(add_skip_keys=False, **options)
    layer = sdnq_post_load_quant(nn.Sequential(linear), quantization_config=config)[0]
    return layer, read_off(layer, layer.sdnq_dequantizer.result_dtype)


def gguf(linear, name):
    import gguf
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    quant_type = gguf.GGMLQuantizationType[name]
    codes = gguf.quantize(linear.weight.float().numpy(), quant_type)
    layer = GGUFLinear(linear.in_features, linear.out_features, compute_dtype=linear.weight.dtype)
    layer.weight, layer.bias = GGUFParameter(torch.from_numpy(codes), quant_type=quant_type), linear.bias
    return layer, torch.from_numpy(gguf.dequantize(codes, quant_type))


def bnb_4bit(linear, quant_type="nf4", nested=True):
    from bitsandbytes.nn import Linear4bit, Params4bit

    layer = Linear4bit(linear.in_features, linear.out_features, compute_dtype=linear.weight.dtype)
    layer.weight = Params4bit(linear.weight.data, quant_type=quant_type, compress_statistics=nested, module=layer)
    layer.bias = linear.bias
    layer.support_avx512bf16_for_cpu = False  # or the machine would decide whether it computes in bfloat16
    return layer.to("cpu"), read_off(layer, linear.weight.dtype)


def bnb_int8(linear):
    from bitsandbytes.nn import Int8Params, Linear8bitLt

    layer = Linear8bitLt(linear.in_features, linear.out_features, has_fp16_weights=False)
    layer.weight, layer.bias = Int8Params(linear.weight.data, requires_grad=False), linear.bias
    return layer.to("cpu"), read_off(copy.deepcopy(layer), linear.weight.dtype)  # a forward moves its scales


def torchao(linear, config):
    from torchao import quantization

    configs = {
        "int8": quantization.Int8WeightOnlyConfig,
        "int8 dynamic": quantization.Int8DynamicActivationInt8WeightConfig,
        "fp8": quantization.Float8WeightOnlyConfig,
        "int4": lambda: quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
    }
    dtype, exact = linear.weight.dtype, copy.deepcopy(linear)
    quantization.quantize_(linear, configs[config]())
    if config == "int8 dynamic":  # its own forward rounds even the identity
        return linear, torchao(exact, "int8")[1]
    return linear, read_off(linear, dtype)


def quanto(linear, weights="qint8", frozen=True):
    from optimum import quanto

    model = nn.Sequential(linear)
    dtype = linear.weight.dtype
    quanto.quantize(model, weights=weights)
    if frozen:
        quanto.freeze(model)
    return model[0].requires_grad_(False), read_off(model[0], dtype)


def fp8_cast(linear, storage=F8):
    from diffusers.hooks import apply_layerwise_casting

    weight = linear.weight.to(storage)
    apply_layerwise_casting(linear, storage, linear.weight.dtype)
    return linear, weight


def _fp8_codes(weight, rows, cols):
    """Codes, one scale for each rows × cols block, and what they stand for."""
    blocks = weight.float().unflatten(1, (-1, cols)).unflatten(0, (-1, rows))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(F8)
    return codes.reshape(weight.shape), scales[:, 0, :, 0], (codes.float() * scales).reshape(weight.shape)


def fp8_bfl(linear):
    from diffusers.quantizers.bfl.utils import BFLFP8RLinear

    layer = BFLFP8RLinear(linear.in_features, linear.out_features, compute_dtype=linear.weight.dtype)
    codes, scales, weight = _fp8_codes(linear.weight, 1, linear.in_features)
    layer.weight, layer.weight_scale, layer.bias = _frozen(codes), scales[:, 0], linear.bias
    return layer, weight


def fp8_transformers(linear, block=(32, 64)):
    layer = stand_ins.finegrained_fp8().FP8Linear(linear.in_features, linear.out_features, block)
    codes, scales, weight = _fp8_codes(linear.weight, *block or linear.weight.shape)
    layer.weight, layer.bias = _frozen(codes), linear.bias
    layer.weight_scale_inv = _frozen(scales if block else scales[0, 0])
    return layer, weight


def fp8_comfy(linear, scaled=True):
    layer = stand_ins.SelfCastingLinear(linear.in_features, linear.out_features)
    codes, scales, weight = _fp8_codes(linear.weight, *linear.weight.shape)
    layer.weight, layer.bias = _frozen(codes if scaled else linear.weight.to(F8)), linear.bias
    layer.scale_weight = _frozen(scales[0, 0]) if scaled else None
    return layer, weight if scaled else layer.weight


def higgs(linear):
    layer = stand_ins.higgs().HiggsLinear(linear.in_features, linear.out_features, 4, dtype=linear.weight.dtype)
    layer.bias = linear.bias  # which its forward never adds
    return layer, stand_ins.fill_higgs(layer, linear.weight)


def unknown(linear):
    layer = stand_ins.HomeMadeLinear(linear)
    return layer, layer.codes.T.double() * layer.step.double()


def nvfp4_bfl(linear):
    """A real class that loragraft has no line for."""
    from diffusers.quantizers.bfl.utils import BFLNVFP4Linear

    layer = BFLNVFP4Linear(linear.in_features, linear.out_features, compute_dtype=linear.weight.dtype)
    layer.weight, layer.bias = _frozen((linear.weight[:, ::2] * 1e5).long().byte()), linear.bias
    layer.weight_scale = (torch.rand(layer.weight_scale.shape) + 0.5).to(F8)
    layer.weight_scale_2, layer.input_scale = torch.tensor(0.012), torch.tensor(1.0)
    return layer, read_off(layer, linear.weight.dtype)


def gptqmodel(linear, name, eora=False):
    pytest.importorskip("gptqmodel", reason="GPTQModel is tested in an environment of its own")
    from gptqmodel.adapter.adapter import Lora

    sizes = {"in_features": linear.in_features, "out_features": linear.out_features, "bias": linear.bias is not None}
    layer = stand_ins.gptqmodel_class(name)(bits=4, group_size=64, sym=False, desc_act=False, **sizes)
    groups = linear.weight.float().unflatten(1, (-1, 64))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scales = ((high - low) / 15).bfloat16().float()  # exact in both 16-bit types
    zeros = (-low / scales).round()
    weight = (((groups / scales + zeros).round().clamp(0, 15) - zeros) * scales).flatten(1)
    rounded = copy.deepcopy(linear).float()
    rounded.weight.copy_(weight)
    pack = getattr(layer, "pack_original", layer.pack)  # GPTQ's `pack` compiles an extension first
    pack(rounded, scales[..., 0], zeros[..., 0], torch.arange(linear.in_features, dtype=torch.int32) // 64)
    layer.optimized = True  # or it compiles its dequantizer
    layer.post_init()
    if eora:
        left, values, right = torch.linalg.svd(linear.weight.float() - weight, full_matrices=False)
        down, up = right[:32].T.half(), (left[:, :32] * values[:32]).T.half()
        layer.adapter = Lora(32, lora_A=down, lora_B=up)
        weight = weight + (down.float() @ up.float()).T
    return layer, weight


def nunchaku(linear, precision):
    from tests.nunchaku import build

    layer = build.awq(linear) if precision == "awq" else build.w4a4(linear, precision)
    return layer, build.dense_weight(layer)


def _sdnq(dtype=torch.float32, **options):
    noisy = options.get("use_quantized_matmul", False)
    return Kind("sdnq", partial(sdnq, **options), dtype, ("branch", "fold"), noisy=noisy)


BF16, F16 = torch.bfloat16, torch.float16
KINDS = {
    "float32": Kind("float", plain),
    "bfloat16": Kind("float", plain, BF16),
    "sdnq-uint4": _sdnq(weights_dtype="uint4"),
    "sdnq-uint4-bf16": _sdnq(BF16, weights_dtype="uint4"),
    "sdnq-svd-hadamard": _sdnq(weights_dtype="uint4", use_svd=True, use_hadamard=True),
    "sdnq-codebook": _sdnq(weights_dtype="uint3", use_codebook=True, scale_dtype="uint8"),
    "sdnq-int8-matmul": _sdnq(weights_dtype="int8", use_quantized_matmul=True),
    "gguf-q4": Kind("gguf", partial(gguf, name="Q4_0")),
    "gguf-q8-bf16": Kind("gguf", partial(gguf, name="Q8_0"), BF16),
    "bnb-nf4": Kind("bnb-4bit", bnb_4bit),
    "bnb-fp4-bf16": Kind("bnb-4bit", partial(bnb_4bit, quant_type="fp4", nested=False), BF16),
    "bnb-int8": Kind("bnb-int8", bnb_int8, noisy=True),
    "torchao-int8": Kind("torchao", partial(torchao, config="int8")),
    "torchao-int8-dynamic": Kind("torchao", partial(torchao, config="int8 dynamic"), noisy=True),
    "torchao-fp8": Kind("torchao", partial(torchao, config="fp8")),
    "torchao-int4": Kind("torchao", partial(torchao, config="int4")),
    "quanto-int8": Kind("quanto", quanto),
    "quanto-fp8-unfrozen": Kind("quanto", partial(quanto, weights="qfloat8", frozen=False)),
    "fp8-cast": Kind("fp8-cast", fp8_cast),
    "fp8-cast-e5m2-bf16": Kind("fp8-cast", partial(fp8_cast, storage=torch.float8_e5m2), BF16),
    "fp8-self-cast": Kind("fp8-cast", partial(fp8_comfy, scaled=False)),
    "fp8-row-scales": Kind("fp8-scaled", fp8_bfl),
    "fp8-block-scales": Kind("fp8-scaled", fp8_transformers),
    "fp8-one-scale": Kind("fp8-scaled", fp8_comfy),
    "higgs": Kind("higgs", higgs, F16),
    "unknown": Kind("unknown", unknown),
    "unknown-nvfp4": Kind("unknown", nvfp4_bfl),
    "nunchaku-int4": Kind("nunchaku-w4a4", partial(nunchaku, precision="int4"), BF16, ("branch", "fold"), noisy=True),
    "nunchaku-nvfp4": Kind("nunchaku-w4a4", partial(nunchaku, precision="nvfp4"), BF16, ("branch", "fold"), noisy=True),
    "nunchaku-awq": Kind("nunchaku-awq", partial(nunchaku, precision="awq"), BF16),
    "gptqmodel-gptq": Kind("gptq", partial(gptqmodel, name="TorchLinear")),
    "gptqmodel-gptq-eora": Kind("gptq", partial(gptqmodel, name="TorchLinear", eora=True)),
    "gptqmodel-awq": Kind("awq", partial(gptqmodel, name="AwqTorchLinear"), rounds=F16),
    "gptqmodel-awq-eora-bf16": Kind("awq", partial(gptqmodel, name="AwqTorchLinear", eora=True), BF16),
    "gptqmodel-awq-gemm": Kind("awq", partial(gptqmodel, name="AwqGEMMLinear"), F16),
}
