"""A bias in the shape that oneDNN's fused product can take."""

from __future__ import annotations

import numpy as np

from metatf.extend import Tensor
from metatf.guards import guard, has_shape, is_float
from metatf.meta import mt, var
from metatf.patterns import bind
from metatf.rewriting import Match
from metatf.rules.definitions import equation

a, b, product, row = map(var, ["a", "b", "product", "row"])


@guard
def is_a_row(m: Match) -> bool:
    """`row` has several axes, all of size 1 but the last."""
    dims = m[row].shape.dims or ()
    return set(dims[:-1]) == {1} and None not in dims


@guard
def is_fused_wrongly(m: Match) -> bool:
    """oneDNN's kernel raises on a row if `a` is transposed, and otherwise drops the row's further axes."""
    return bool(m[product].op.node_def.attr["transpose_a"] or m[row].shape.rank > 2)


def with_a_vector(m: Match) -> Tensor:
    *leading, columns = m[row].shape.dims
    total = m[product] + mt.reshape(m[row], np.array([columns], np.int32))
    for _ in leading[1:]:
        total = mt.expanddims(total, 0)
    return total


row_bias = equation(
    bind(product, mt.matmul(a, b, attrs=var())) + row,
    with_a_vector,
    when=is_float & is_a_row,
    pays=is_fused_wrongly & has_shape(product, [None, "columns"]) & has_shape(row, [..., "columns"]),
    name="row_bias",
)
"""`transpose(a) @ b + row[None]` → `transpose(a) @ b + row`. Other rules may lay this sum bare, and
oneDNN's fused kernel fails on it unless the bias is a vector."""
