import contextlib
import json
import math

import torch
from safetensors.torch import save_file

import loragraft
from tests.support.models import changes, error

_generator = torch.Generator().manual_seed(0)


def noise(*shape):
    return torch.randn(shape, generator=_generator)


def reseed():
    _generator.manual_seed(0)


def seeded(make):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make()


@contextlib.contextmanager
def attach(model, mode="exact", **settings):
    graft = loragraft.attach(model, loragraft.Settings(mode=mode, capture=False, calibration="off", **settings))
    try:
        yield graft
    finally:
        graft.detach()


def pair(module, rows=128, cols=128, rank=4, names=("lora_A.weight", "lora_B.weight")):
    """A LoRA's two tensors by key, and their product."""
    down, up = noise(rank, cols) / cols**0.5, noise(rows, rank) * 0.1
    return {f"{module}.{names[0]}": down, f"{module}.{names[1]}": up}, up @ down


def save(folder, tensors, name="adapter.safetensors", **metadata):
    path = folder / name
    save_file({key: torch.as_tensor(value).contiguous().clone() for key, value in tensors.items()}, path, metadata)
    return path


def assert_changes(model, request, expected, skipped=(), root=None):
    """Applying `request` changes each named linear's forward by its matrix. Returns the report."""
    reports = []
    with attach(root or model) as graft:
        found = changes(model, expected, lambda: reports.append(graft.apply(request)))
    assert {each.key for each in reports[0].skipped} == set(skipped)
    for name, delta in expected.items():
        assert error(found[name], delta) < 1e-3 if delta.any() else not found[name].any(), name
    return reports[0]


def raw_file(folder, listing, data=b"", name="raw.safetensors"):
    header = json.dumps(listing).encode()
    path = folder / name
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    return path


def hollow_file(folder, shapes):
    """A file of these shapes whose values, all zero, take no room on the disk."""
    listing, end = {}, 0
    for key, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        listing[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    path = raw_file(folder, listing)
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + end)
    return path


KOHYA = ("lora_down.weight", "lora_up.weight")


def pipeline(**components):
    return type("Pipeline", (), {"__init__": lambda self: vars(self).update(components)})()


def clip(projection=False, width=32):
    import transformers

    config = transformers.CLIPTextConfig(
        hidden_size=width, intermediate_size=2 * width, num_hidden_layers=1, num_attention_heads=2, vocab_size=50
    )
    model_class = transformers.CLIPTextModelWithProjection if projection else transformers.CLIPTextModel
    return seeded(lambda: model_class(config).eval())


def t5():
    import transformers

    config = transformers.T5Config(d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2, vocab_size=50)
    return seeded(lambda: transformers.T5EncoderModel(config).eval())


def named(model, ending):
    """The path of the first module that ends so, whatever wrappers this version of transformers has."""
    return next(name for name, _ in model.named_modules() if name.endswith(ending))


def on_meta(class_name, **config):
    """One of diffusers' models at any size, without weights."""
    import diffusers

    with torch.device("meta"):
        return getattr(diffusers, class_name)(**config)


def lora_shapes(weights, prefix="diffusion_model."):
    """The shapes of a rank-1 LoRA for each weight's shape, by module."""
    shapes = {}
    for module, (rows, *rest) in weights.items():
        shapes |= {f"{prefix}{module}.lora_A.weight": (1, *rest), f"{prefix}{module}.lora_B.weight": (rows, 1)}
    return shapes
