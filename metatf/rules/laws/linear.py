"""The law that lets a running sum, an average pool or a segment sum change places with a product."""

from __future__ import annotations

import tensorflow as tf

from metatf.extend import Tensor
from metatf.rewriting import Decline, Law, Match
from metatf.rules.laws.axiswise import free_axes
from metatf.rules.laws.building import applied, direction, example, sizes
from metatf.rules.laws.notation import DTYPES

SEGMENTS = frozenset(["SegmentMean", "SegmentSum", "UnsortedSegmentSum"])
LINEAR = SEGMENTS | {"AvgPool", "Cumsum"}
_MATRIX_PRODUCTS = frozenset(["BatchMatMulV2", "MatMul"])


def _swapped(outer: Tensor, linear: Tensor, product: Tensor) -> Tensor:
    """`outer` and its first operand in the other order. One of them is `linear`, and the other `product`.

    The linear op has to leave the last axis alone, and the product has to work along that axis only.
    """
    if linear.op.type not in LINEAR or product.op.type not in _MATRIX_PRODUCTS:
        raise Decline
    op, rank = linear.op, len(sizes(linear))
    if op.type in SEGMENTS:
        is_free = rank > 1 and len(sizes(op.flat[1])) == 1
    else:
        is_free = rank - 1 in free_axes(linear)
    is_flipped = product.op.node_def.attr["transpose_a" if product.op.type == "MatMul" else "adj_x"]
    if product.dtype not in DTYPES or not is_free or is_flipped or len(sizes(product.op.flat[1])) != 2:
        raise Decline
    inner = outer.op.flat[0].op
    return applied(inner, [applied(outer.op, [inner.flat[0], *outer.op.flat[1:]]), *inner.flat[1:]])


@direction(
    LINEAR,
    example(lambda x, w: tf.math.unsorted_segment_sum(x @ w, [1, 0, 1], 2), (3, 4), (4, 2)),
    example(lambda x, w: tf.nn.avg_pool2d(x @ w, 2, 2, "SAME"), (None, 3, 4, 2), (2, 3)),
    looks_into=_MATRIX_PRODUCTS,
)
def _linear_first(m: Match) -> Tensor:
    return _swapped(m.root, m.root, m.root.op.flat[0])


@direction(
    _MATRIX_PRODUCTS, example(lambda x, w: tf.cumsum(x, 1) @ w, (2, None, 4), (4, 2)), looks_into=LINEAR
)
def _linear_last(m: Match) -> Tensor:
    return _swapped(m.root, m.root.op.flat[0], m.root)


linear = Law.from_rules(_linear_first, _linear_last, name="linear")
"""`f(x @ w)` = `f(x) @ w`, for a linear `f` that mixes the rows of `x`."""
