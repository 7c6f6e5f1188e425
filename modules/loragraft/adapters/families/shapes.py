"""Checks of a group's shapes, shared by the families. Each raises Misfit."""

import math

from loragraft.adapters.families import Misfit
from loragraft.adapters.keys import KeyGroup

Shape = tuple[int, ...]


def need(group: KeyGroup, *roles: str) -> None:
    if missing := [role for role in roles if role not in group]:
        raise Misfit(f"incomplete: it has no {' and no '.join(missing)} tensor")


def matrix(group: KeyGroup, role: str) -> tuple[int, int]:
    """The tensor's shape with all dimensions after the first as one."""
    need(group, role)
    shape = group.shape(role)
    if len(shape) < 2:
        raise Misfit(f"its {role} tensor is {list(shape)}, not a matrix")
    return shape[0], math.prod(shape[1:])


def product(group: KeyGroup, left: str, right: str) -> tuple[int, int]:
    """The shape of left · right."""
    (rows, rank), (other, cols) = matrix(group, left), matrix(group, right)
    if rank != other:
        raise Misfit(f"rank mismatch: {rank} in its {left} tensor, {other} in its {right} tensor")
    return rows, cols


def tucker(group: KeyGroup, core: str, out: tuple[int, int], inner: tuple[int, int]) -> tuple[int, int]:
    """The shape of a Tucker product, from the core and the factors' (rank, length)."""
    matrix(group, core)
    shape = group.shape(core)
    if shape[:2] != (out[0], inner[0]):
        raise Misfit(f"rank mismatch: its {core} tensor is {list(shape)}, for ranks {out[0]} and {inner[0]}")
    return out[1], inner[1] * math.prod(shape[2:])


def fit(size: tuple[int, int], shape: Shape) -> None:
    if size != (shape[0], math.prod(shape[1:])):
        raise Misfit(f"shape mismatch: it is made for {list(size)}, and the layer is {list(shape)}")


def length(group: KeyGroup, role: str) -> int:
    """The length of a vector, which may have any number of dimensions of size 1."""
    need(group, role)
    shape = group.shape(role)
    if max(shape, default=1) != math.prod(shape):
        raise Misfit(f"its {role} tensor is {list(shape)}, not a vector")
    return math.prod(shape)


def fit_vector(group: KeyGroup, role: str, size: int) -> None:
    if role in group and length(group, role) != size:
        raise Misfit(f"shape mismatch: its {role} tensor has {length(group, role)} values, not {size}")


def fit_whole(group: KeyGroup, role: str, shape: Shape) -> None:
    """For a tensor that stands for the whole weight. Tables of modulations are stored flat or not."""
    given = group.shape(role)
    flat = any(max(each, default=1) == math.prod(each) for each in (given, shape))
    same_rows = given[:1] == shape[:1] or [n for n in given if n > 1] == [n for n in shape if n > 1]
    if math.prod(given) != math.prod(shape) or not (flat or same_rows):
        raise Misfit(f"shape mismatch: it is made for {list(given)}, and the layer is {list(shape)}")


def factors(group: KeyGroup, left: str, core: str, right: str) -> tuple[int, int]:
    """The shape of LyCORIS' product. With a Tucker core, it stores the left factor transposed."""
    if core in group:
        return tucker(group, core, matrix(group, left), matrix(group, right))
    return product(group, left, right)
