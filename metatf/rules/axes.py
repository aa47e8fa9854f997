"""Which axis of each operand runs along a given axis of an op's result."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from metatf.extend import Op, sizes_of, value_of
from metatf.meta.facts import Size, Sizes, element_count, product, quotient
from metatf.ops import traits

Axes = list[int | None]
"""An axis for each operand, or `None` where the whole operand bears on every index of the result's axis."""

RESHAPES = frozenset(["Reshape", "ExpandDims", "Squeeze"])


def order_of(perm: np.ndarray | None) -> list[int] | None:
    """A permutation's axes, counted from the front; `None` if it is no permutation."""
    if perm is None or perm.ndim != 1:
        return None
    axes = [axis + len(perm) if axis < 0 else axis for axis in perm.tolist()]
    return axes if sorted(axes) == list(range(len(axes))) else None


def axis_before_reshape(before: Sizes, after: Sizes, axis: int, length: Size) -> int | None:
    """The axis of a reshape's operand whose innermost `length` indices are those of the result's `axis`."""
    stride = product(after[axis + 1 :])
    for found, size in enumerate(before):
        if product(before[found + 1 :]) == stride and quotient(size, length) * length == size:
            return None if 0 in before else found
    return None


def operand_axes(op: Op, axis: int, length: Size) -> Axes | None:
    """The axes such that slicing the operands along them slices the result; `None` if there are none.

    An axis may be several in one, as after a reshape of `[B, S, D]` to `[B * S, D]`. What is sliced is then
    the innermost of them, of size `length`.
    """
    result = sizes_of(op.outputs[0])
    operands = [sizes for sizes in map(sizes_of, op.flat) if sizes is not None]
    if result is None or len(operands) < len(op.flat):
        return None
    if op.type in RESHAPES:
        found = axis_before_reshape(operands[0], result, axis, length)
        return None if found is None else [found, None][: len(operands)]
    axes = _BY_TYPE[op.type](op, axis, len(result)) if op.type in _BY_TYPE else None
    if axes is None:
        return None
    axes = [None if at is None or sizes[at] == 1 else at for at, sizes in zip(axes, operands, strict=True)]
    # An open size that is not known to be the result's may turn out to be 1, and be broadcast.
    agree = all(at is None or sizes[at] == result[axis] for at, sizes in zip(axes, operands, strict=True))
    return axes if agree else None


def _ranks(op: Op) -> list[int]:
    return [len(sizes_of(tensor) or ()) for tensor in op.flat]


def _elementwise(op: Op, axis: int, rank: int) -> Axes:
    return [axis - (rank - own) if axis >= rank - own else None for own in _ranks(op)]


def _bias_add(op: Op, axis: int, rank: int) -> Axes:
    channels = 1 if op.node_def.attr["data_format"] == "NCHW" else rank - 1
    return [axis, 0 if axis == channels else None]


def _softmax(op: Op, axis: int, rank: int) -> Axes | None:
    return [axis] if axis < rank - 1 else None


def _transpose(op: Op, axis: int, rank: int) -> Axes | None:
    order = order_of(value_of(op.flat[1]))
    return None if order is None else [order[axis], None]


def _reduction(op: Op, axis: int, rank: int) -> Axes | None:
    listed, own = value_of(op.flat[1]), _ranks(op)[0]
    if listed is None:
        return None
    reduced = {at % own for at in listed.ravel().tolist()}
    if op.node_def.attr["keep_dims"]:
        return None if axis in reduced else [axis, None]
    return [[at for at in range(own) if at not in reduced][axis], None]


def _concat(op: Op, axis: int, rank: int) -> Axes | None:
    joined = value_of(op.flat[-1])
    return None if joined is None or joined.item() % rank == axis else [axis] * (len(op.flat) - 1) + [None]


def _matmul(op: Op, axis: int, rank: int) -> Axes:
    attr, (left, right) = op.node_def.attr, _ranks(op)
    if axis == rank - 2:
        return [left - 1 if attr.get("transpose_a") or attr.get("adj_x") else left - 2, None]
    if axis == rank - 1:
        return [None, right - 2 if attr.get("transpose_b") or attr.get("adj_y") else right - 1]
    return _elementwise(op, axis, rank)


def _einsum(op: Op, axis: int, rank: int) -> Axes | None:
    given, result = op.node_def.attr["equation"].split("->")
    operands = [_indices(text, own) for text, own in zip(given.split(","), _ranks(op), strict=True)]
    wanted = _indices(result, rank)
    if any(indices.count(wanted[axis]) > 1 for indices in [wanted, *operands]):
        return None
    return [indices.index(wanted[axis]) if wanted[axis] in indices else None for indices in operands]


def _indices(text: str, rank: int) -> list[str | int]:
    """A letter for each axis, or in an ellipsis, which broadcasts, its place from the end."""
    first, _, last = text.partition("...")
    return [*first, *range(len(first) + len(last) - rank, 0), *last]


def _layer_norm(op: Op, axis: int, rank: int) -> Axes | None:
    """Keras 2 writes a layer norm as a batch norm in training, with one channel for each row."""
    attr = op.node_def.attr
    has_no_state = all(element_count(tensor) == 0 for tensor in op.flat[3:])
    is_per_row = attr["is_training"] and attr["data_format"] == "NCHW" and axis == 1 and has_no_state
    return [1, 0, 0, None, None] if is_per_row else None


_ELEMENTWISE = (traits.SHAPE_PRESERVING | traits.BROADCASTING | {"AddN"}) - {"CheckNumerics"}

_BY_TYPE: dict[str, Callable[[Op, int, int], Axes | None]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(["Softmax", "LogSoftmax"], _softmax),
    **dict.fromkeys(["Sum", "Mean", "Max", "Min", "Prod", "All", "Any"], _reduction),
    **dict.fromkeys(["MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"], _matmul),
    "BiasAdd": _bias_add,
    "ConcatV2": _concat,
    "Einsum": _einsum,
    "FusedBatchNormV3": _layer_norm,
    "Transpose": _transpose,
}
