"""What extraction left over: a weight-shaped `bias`, dense or sparse. It is not a layer's bias."""

from torch import Tensor

from loragraft.adapters.families import Misfit, shapes
from loragraft.adapters.group_values import GroupValues
from loragraft.adapters.keys import KeyGroup
from loragraft.deltas import Delta, Dense

_SPARSE = ("bias_indices", "bias_values", "bias_size")


def check(group: KeyGroup, shape: shapes.Shape) -> None:
    if "bias" in group:
        shapes.fit_whole(group, "bias", shape)
    if any(role in group for role in _SPARSE):
        shapes.need(group, *_SPARSE)
        expected = shapes.length(group, "bias_size"), shapes.length(group, "bias_values")
        if group.shape("bias_indices") != expected or expected[0] > 8:
            raise Misfit("its sparse remainder's indices, values and size disagree")


def build(values: GroupValues) -> Delta:
    matrices = [values.read("bias").reshape(values.size)] if "bias" in values else []
    if "bias_values" in values:
        matrices.append(_from_sparse(values))
    return Delta(tuple(Dense(matrix, scale=values.last_scale) for matrix in matrices))


def _from_sparse(values: GroupValues) -> Tensor:
    nonzeros = values.read("bias_values").flatten()
    matrix = nonzeros.new_zeros(values.size)
    if nonzeros.is_meta:
        return matrix
    size, indices = values.read("bias_size").flatten().long(), values.read("bias_indices").long()
    outside = (indices < 0) | (indices >= size[:, None])
    if size.double().prod() != matrix.numel() or outside.any():
        raise Misfit(f"its sparse remainder does not lie within the layer's {list(values.shape)}")
    matrix.view(size.tolist()).index_put_(tuple(indices), nonzeros, accumulate=True)
    return matrix
