"""A training loop that is bounded by seconds and replays its step as one CUDA graph."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn


def orthogonalise(x: Tensor) -> Tensor:
    """Push the singular values of a batch of matrices towards 1 (Muon's Newton-Schulz steps)."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


class Muon(torch.optim.Optimizer):
    """Muon, batched over weights of one shape, with convolutions and a learning rate on the device."""

    def __init__(self, weights: list[nn.Parameter], lr: Tensor) -> None:
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape].append(weight)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            weights = group["params"]
            gradients = torch.stack([weight.grad for weight in weights]).flatten(2)
            if "momentum" not in group:
                group["momentum"] = torch.zeros_like(gradients)
            update = orthogonalise(gradients.lerp(group["momentum"].lerp_(gradients, 0.05), 0.95))
            update *= max(1, update.shape[1] / update.shape[2]) ** 0.5
            stacked = torch.stack(weights)
            stacked -= group["lr"] * (update.reshape(stacked.shape) + 0.03 * stacked)
            torch._foreach_copy_(weights, stacked.unbind())


def adam(parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
    rate = torch.tensor(lr, device=parameters[0].device)
    return torch.optim.AdamW(parameters, rate, (0.9, 0.99), fused=True, capturable=rate.is_cuda)


def muon_and_adam(modules: Iterable[nn.Module], lr: float) -> list[torch.optim.Optimizer]:
    """Muon for the hidden matrices; AdamW for embeddings, vectors and the narrow outer layers."""
    hidden, rest = [], []
    for module in modules:
        for name, parameter in module.named_parameters():
            is_hidden = parameter.ndim > 1 and min(parameter.shape[:2]) >= 16
            is_table = "token_embedding" in name or name.startswith("shared")
            if parameter.requires_grad:
                (hidden if is_hidden and not is_table else rest).append(parameter)
    return [Muon(hidden, torch.tensor(lr, device=hidden[0].device)), adam(rest, 2e-3)]


def graphed(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Record `step` once: a model this small is otherwise bound by kernel launches."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        loss = step()

    def replay() -> Tensor:
        graph.replay()
        return loss

    return replay


def fit(
    loss_of_batch: Callable[[], Tensor], optimisers: list[torch.optim.Optimizer], seconds: float, graph: bool
) -> None:
    """Minimise the loss for `seconds`, with a short warm-up and a linear decay to zero."""
    groups = [group for optimiser in optimisers for group in optimiser.param_groups]
    parameters = [parameter for group in groups for parameter in group["params"]]
    peaks = {group["lr"]: group["lr"].item() for group in groups}
    device = parameters[0].device.type

    def set_rates(share: float) -> None:
        for rate, peak in peaks.items():
            rate.fill_(peak * share)

    def step() -> Tensor:
        for optimiser in optimisers:
            optimiser.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda", cache_enabled=False):
            loss = loss_of_batch()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        for optimiser in optimisers:
            optimiser.step()
        return loss.detach()

    set_rates(0.01)
    run = graphed(step) if graph else step
    start, steps, reports, loss = time.monotonic(), 0, 0, float("nan")
    while (progress := (time.monotonic() - start) / seconds) < 1:
        set_rates(min(0.01 + progress / 0.03, 1, (1 - progress) / 0.8))
        loss = run().item()
        steps += 1
        if progress * 10 >= reports:
            reports += 1
            print(f"{progress:4.0%}  step {steps}  loss {loss:.5f}", flush=True)
    print(f"done  step {steps}  loss {loss:.5f}", flush=True)
