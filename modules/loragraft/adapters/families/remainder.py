"""What extraction left over: a weight-shaped `bias`, dense or sparse. It is not a layer's bias."""

from torch import Tensor

from loragraft.adapters.families import Misfit, shapes
from loragraft.adapters.keys import Group
from loragraft.adapters.source import Source
from loragraft.deltas import Delta, Dense

_SPARSE = ("bias_indices", "bias_values", "bias_size")


def check(group: Group, shape: shapes.Shape) -> None:
    if "bias" in group:
        shapes.fit_whole(group, "bias", shape)
    if any(role in group for role in _SPARSE):
        shapes.need(group, *_SPARSE)
        expected = shapes.length(group, "bias_size"), shapes.length(group, "bias_values")
        if group.shape("bias_indices") != expected or expected[0] > 8:
            raise Misfit("its sparse remainder's indices, values and size disagree")


def build(source: Source) -> Delta:
    matrices = [source.read("bias").reshape(source.size)] if "bias" in source else []
    if "bias_values" in source:
        matrices.append(_from_sparse(source))
    return Delta(tuple(Dense(matrix, scale=source.last_scale) for matrix in matrices))


def _from_sparse(source: Source) -> Tensor:
    values = source.read("bias_values").flatten()
    matrix = values.new_zeros(source.size)
    if values.is_meta:
        return matrix
    size, indices = source.read("bias_size").flatten().long(), source.read("bias_indices").long()
    outside = (indices < 0) | (indices >= size[:, None])
    if size.double().prod() != matrix.numel() or outside.any():
        raise Misfit(f"its sparse remainder does not lie within the layer's {list(source.shape)}")
    matrix.view(size.tolist()).index_put_(tuple(indices), values, accumulate=True)
    return matrix
