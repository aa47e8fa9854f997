"""Which ops work element by element, and the laws among them that index notation does not cover."""

from __future__ import annotations

import tensorflow as tf

from metatf.guards import has_dtype, has_rank
from metatf.meta import mt, var
from metatf.ops import traits
from metatf.rewriting import Law
from metatf.rules.laws.notation import DTYPES

UNARY = traits.SHAPE_PRESERVING - {"CheckNumerics", "Identity", "OnesLike", "Snapshot", "ZerosLike"}
ELEMENTWISE = UNARY | traits.BROADCASTING | {"AddN", "BiasAdd", "Identity"}

TOTAL = frozenset(["Abs", "Cos", "Erf", "Relu", "Relu6", "Sigmoid", "Sin", "Softplus", "Softsign", "Tanh"])
"""Unary ops whose value and gradient are finite everywhere, so that they may run on unwanted elements."""

a, b = var("a"), var("b")
is_wide = has_dtype(a, *DTYPES)

power_of_two = Law(a**2, mt.square(a), when=is_wide, name="power_of_two")
"""`a ** 2` = `square(a)`, which is a product."""

squared_difference = Law(
    mt.squareddifference(a, b), mt.square(a - b), when=is_wide, name="squared_difference"
)
"""`squared_difference(a, b)` = `square(a - b)`."""

inverse_root = Law(a / mt.sqrt(b), a * mt.rsqrt(b), when=is_wide, name="inverse_root")
"""`a / sqrt(b)` = `a * rsqrt(b)`."""

solve = Law(
    mt.matrixinverse(a) @ b,
    mt.matrixsolve(a, b),
    when=has_dtype(a, tf.float32, tf.float64) & has_rank(a, 2) & has_rank(b, 2),
    name="solve",
)
"""`inv(a) @ b` = `solve(a, b)`."""
