"""The law that lets a linear op, such as a running sum or an average pool, change places with a product."""

from __future__ import annotations

import tensorflow as tf

from metatf.extend import Elementwise, Family, Tensor, family_of
from metatf.rewriting import Decline, Law, Match
from metatf.rules.conditions import WIDE_FLOATS
from metatf.rules.definitions import example
from metatf.rules.laws.building import direction, known, operand_axes, sizes, swapped
from metatf.rules.laws.reading import PRODUCTS

LINEAR = Family.where(linear_in=(0,)) - Elementwise.types - PRODUCTS
"""The linear ops that index notation cannot express."""
_MATRIX_PRODUCTS = Family.where(symbol="@")


def _commuted(m: Match) -> Tensor | None:
    """The root and its first operand in the other order. One is a linear op, and the other a product.

    The linear op has to leave the last axis alone, and the product has to work along that axis only.
    """
    outer, inner = m.root, m.root.op.flat[0]
    linear, product = (outer, inner) if outer.op.type in LINEAR else (inner, outer)
    if linear.op.type not in LINEAR or product.op.type not in _MATRIX_PRODUCTS:
        return None
    family, last = family_of(product.op), len(sizes(linear)) - 1
    if not family.is_plain or family.transposed[0] or len(sizes(product.op.flat[1])) != 2:
        raise Decline("the product does not multiply the last axis by one matrix")
    own, *others = known(operand_axes(linear, last))
    if not own == last == len(sizes(linear.op.flat[0])) - 1 or any(it is not None for it in others):
        raise Decline("the linear op does not treat all columns alike")
    return swapped(outer.op) if product.dtype in WIDE_FLOATS else None


_SEGMENT_SUM = example(lambda x, w: tf.math.unsorted_segment_sum(x @ w, [1, 0, 1], 2), (3, 4), (4, 2))
_POOL = example(lambda x, w: tf.nn.avg_pool2d(x @ w, 2, 2, "SAME"), (None, 3, 4, 2), (2, 3))
_RUNNING_SUM = example(lambda x, w: tf.cumsum(x, 1) @ w, (2, None, 4), (4, 2))

linear = Law.from_rules(
    direction(LINEAR, _SEGMENT_SUM, _POOL, looks_into=_MATRIX_PRODUCTS)(_commuted),
    direction(_MATRIX_PRODUCTS, _RUNNING_SUM, looks_into=LINEAR)(_commuted),
    name="linear",
)
"""`f(x @ w)` = `f(x) @ w`, for a linear `f` that mixes the rows of `x`."""
