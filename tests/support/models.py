"""Small real models, and ways to see that they are unchanged."""

import torch

from loragraft.layers.subclasses import plain_tensors


def quantize(model, weights_dtype="uint4", **options):
    """With the real SDNQ, in place."""
    from sdnq import sdnq_post_load_quant

    return sdnq_post_load_quant(model, weights_dtype=weights_dtype, **options)


def tiny_flux(weights_dtype="uint4", seed=0, dtype=torch.float32, config=None, **options):
    """FLUX.1 at width 128, with two blocks of each kind. `weights_dtype=None` leaves it float."""
    from diffusers import FluxTransformer2DModel

    sizes = {
        "num_layers": 2,
        "num_single_layers": 2,
        "num_attention_heads": 4,
        "attention_head_dim": 32,
        "in_channels": 16,
        "joint_attention_dim": 64,
        "pooled_projection_dim": 32,
        "axes_dims_rope": (8, 12, 12),
    }
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = FluxTransformer2DModel(**sizes | (config or {})).eval().requires_grad_(False)
        torch.nn.Module.to(model, dtype)  # diffusers' own `to` warns on every call
        return model if weights_dtype is None else quantize(model, weights_dtype, **options)


@torch.no_grad()
def run_flux(model, seed=0, channels=16, device="cpu", dtype=torch.float32, timestep=0.5):
    """One step on 36 image tokens and 8 text tokens."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape):
        return torch.randn(*shape, generator=generator).to(device, dtype)

    grid = torch.cartesian_prod(torch.zeros(1), torch.arange(6.0), torch.arange(6.0))
    guided = getattr(model, "_orig_mod", model).config.guidance_embeds
    return model(
        hidden_states=noise(1, 36, channels),
        encoder_hidden_states=noise(1, 8, 64),
        pooled_projections=noise(1, 32),
        timestep=torch.tensor([timestep], device=device),
        guidance=torch.tensor([3.5], device=device) if guided else None,
        img_ids=grid.to(device),
        txt_ids=torch.zeros(8, 3, device=device),
    ).sample


def error(found, expected):
    """Relative, in the Frobenius norm."""
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def snapshot(model):
    """Every stored tensor's bytes, and every attribute and hook of every module."""
    tensors = {
        (name, index): tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        for name, held in model.state_dict().items()
        for index, tensor in enumerate(plain_tensors(held))
    }
    modules = {
        name: (type(module), sorted(vars(module)), len(module._forward_hooks), len(module._forward_pre_hooks))
        for name, module in model.named_modules()
    }
    return tensors, modules


@torch.no_grad()
def changes(model, names, act):
    """What `act` adds to each named linear, as a dense matrix read off its forward."""
    layers = {name: model.get_submodule(name) for name in names}

    def probe():
        return {name: layer(torch.eye(layer.in_features)).T for name, layer in layers.items()}

    before = probe()
    act()
    return {name: after - before[name] for name, after in probe().items()}
