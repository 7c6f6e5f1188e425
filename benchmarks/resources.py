"""The shared memory and register spills of the kernels on GPUs that are not at hand. It needs Triton, and no GPU.

    python benchmarks/resources.py [sm_86 gfx1100 ...]

loragraft's own launches are compiled for each target, with the tiles that it would choose there, and are not run.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from loragraft.calibration.capture import sketch
from loragraft.kernels import launch
from loragraft.kernels.codes import FLOATS, GGUF_FORMATS, INTEGERS, LEVELS, StoredWeight
from loragraft.kernels.packing import KRONECKER_TILE, TermKind

TARGETS = {
    "sm_86": GPUTarget("cuda", 86, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
    "gfx1100": GPUTarget("hip", "gfx1100", 32),
    "gfx1201": GPUTarget("hip", "gfx1201", 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
SIZE, GROUP, DTYPE = 512, 64, torch.bfloat16
half = partial(torch.empty, dtype=DTYPE)


def stored(format: str = INTEGERS, bits: int = 4, svd: int = 0, **fields: Any) -> StoredWeight:
    codes, scales = torch.empty(SIZE * SIZE * bits // 8, dtype=torch.uint8), torch.empty(SIZE * SIZE // GROUP)
    if format in GGUF_FORMATS:
        return StoredWeight(format, SIZE, SIZE, codes)
    own = (half(SIZE, svd), half(svd, SIZE)) if svd else (None, None)
    return StoredWeight(format, SIZE, SIZE, codes, scales, scales if format == INTEGERS else None, *own, **fields)


def weight(rank: int = 0, *kinds: TermKind, hadamard: int = 32, **codes: Any) -> None:
    low_rank = (half(SIZE, rank), half(rank, SIZE), torch.empty(rank)) if rank else (None,) * 3
    packed = (half(SIZE), torch.empty(SIZE, dtype=torch.int32), torch.empty(SIZE)) if kinds else (None,) * 3
    terms = [kinds.count(kind) for kind in TermKind], hadamard * (TermKind.HADAMARD in kinds), KRONECKER_TILE
    launch.adapted_weight(*stored(**codes), *low_rank, *packed, *terms, DTYPE)


def vector(**codes: Any) -> None:
    own, factor, gains = stored(**codes), half(SIZE, 32), torch.empty(SIZE)
    launch.vector_product(half(1, SIZE), *own, gains, half(SIZE), factor, factor, gains, None)


def product() -> None:
    codes, scales, factor = torch.empty(SIZE, SIZE, dtype=torch.int8), torch.empty(SIZE), half(SIZE, 32)
    thin = (half(SIZE, 64), factor, scales, half(SIZE), factor, torch.empty(32))
    launch.adapted_product(codes, scales, codes.T, scales, None, *thin, DTYPE)


def mix() -> None:
    launch.mixed_chunks(half(SIZE, 8, SIZE), half(8, 8), torch.empty(()))


def capture() -> None:
    sketch.KernelSummer(sketch.projection(SIZE).to(DTYPE), torch.device("cpu")).add(half(SIZE, SIZE))


CASES: dict[str, Callable[[], None]] = {
    "decoding alone": weight,
    "LoRA 32": partial(weight, 32),
    "LoRA 64": partial(weight, 64),
    "LoRA 256": partial(weight, 256),
    "LoRA 32, SDNQ's factors": partial(weight, 32, svd=32),
    **{f"LoRA 32, {bits}-bit codes": partial(weight, 32, bits=bits) for bits in (3, 5, 6, 8)},
    **{f"LoRA 32, {name}": partial(weight, 32, format=name) for name in ("Q4_K", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS")},
    "LoRA 32, fp8": partial(weight, 32, format=FLOATS, bits=8, exponent=4),
    "LoRA 32, NF4": partial(weight, 32, format=LEVELS, levels=torch.empty(16)),
    "LoRA 32, Hadamard": partial(weight, 32, rotation=256),
    "LoHa 32, Hadamard, SDNQ's factors": partial(weight, 0, TermKind.HADAMARD, rotation=256, svd=32),
    "DoRA 32": partial(weight, 32, TermKind.GAIN),
    "DoRA 32, SDNQ's factors": partial(weight, 32, TermKind.GAIN, svd=32),
    "LoHa 32": partial(weight, 0, TermKind.HADAMARD),
    "LoHa 32, SDNQ's factors": partial(weight, 0, TermKind.HADAMARD, svd=32),
    "LoRA 64, Hadamard, SDNQ's factors": partial(weight, 64, rotation=256, svd=32),
    "LoRA 256, Hadamard": partial(weight, 256, rotation=256),
    "the fullest strip": partial(
        weight, 32, TermKind.HADAMARD, TermKind.KRONECKER, TermKind.GAIN, bits=8, rotation=256
    ),
    "LoHa 64": partial(weight, 0, TermKind.HADAMARD, hadamard=64),
    "LoKr": partial(weight, 0, TermKind.KRONECKER),
    "every kind of term": partial(weight, 32, *TermKind),
    "one vector": partial(vector, svd=32, rotation=256),
    "one vector, Q6_K": partial(vector, format="Q6_K"),
    "quantized matmul": product,
    "LoKr beside it": mix,
    "capture": capture,
}


def compiled(case: Callable[[], None], target: GPUTarget) -> list[Any]:
    kernels: list[Any] = []

    def compiling(kernel: Any, grid: Any) -> Callable[..., None]:
        return lambda *args, **options: kernels.append(kernel.run(*args, grid=grid, warmup=True, **options))

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: target, get_current_stream=lambda _: 0
        )
    )
    with (
        mock.patch.object(JITFunction, "__getitem__", compiling),
        mock.patch.object(torch.version, "hip", "any" if target.backend == "hip" else None),
    ):
        case()
    return kernels


def spilled(kernel: Any) -> int:
    """Bytes for each thread."""
    if "amdgcn" in kernel.asm:
        return 4 * int(re.findall(r"\.vgpr_spill_count:\s*(\d+)", kernel.asm["amdgcn"])[0])
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return int(re.findall(r"STACK:(\d+)", usage)[0])


def cells(case: Callable[[], None], targets: list[GPUTarget]) -> Iterator[str]:
    for target in targets:
        if case is product and target.backend == "hip":  # the planner never takes it there
            yield ""
            continue
        kernels = compiled(case, target)
        shared, spills = max(kernel.metadata.shared for kernel in kernels), max(map(spilled, kernels))
        yield f"{shared / 1024:.0f} KiB" + (f", spills {spills} B" if spills else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; all by default")
    names = parser.parse_args().targets or list(TARGETS)
    if unknown := set(names) - set(TARGETS):
        parser.error(f"unknown targets: {', '.join(sorted(unknown))}")
    print(f"| Triton {triton.__version__} | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
    for label, case in CASES.items():
        print(f"| {label} | {' | '.join(cells(case, [TARGETS[name] for name in names]))} |", flush=True)


if __name__ == "__main__":
    main()
