"""Sets of ops that work element by element, and the laws that index notation does not cover."""

from metatf.extend import Elementwise
from metatf.guards import has_dtype, has_rank, is_float
from metatf.meta import mt, var
from metatf.rewriting import Law
from metatf.rules import linear_algebra
from metatf.rules.conditions import WIDE_FLOATS
from metatf.rules.definitions import equation

_LEFT_ALONE = Elementwise.where(reads_only_shapes=True) | {"CheckNumerics", "Snapshot"}
"""Ops that gain nothing by moving, or that are written for more than their value."""
ELEMENTWISE = (Elementwise.types - _LEFT_ALONE) | {"BiasAdd"}
UNARY = Elementwise.where(arity=1) - _LEFT_ALONE - {"Identity"}

a, b = var("a"), var("b")
is_wide = has_dtype(a, *WIDE_FLOATS)

power_of_two = Law(a**2, mt.square(a), when=is_float, name="power_of_two")
"""`a ** 2` = `square(a)`, which is a product."""

squared_difference = Law(
    mt.squareddifference(a, b), mt.square(a - b), when=is_wide, name="squared_difference"
)
"""`squared_difference(a, b)` = `square(a - b)`."""

inverse_root = Law(a / mt.sqrt(b), a * mt.rsqrt(b), when=is_wide, name="inverse_root")
"""`a / sqrt(b)` = `a * rsqrt(b)`."""

_from_solve = equation(mt.matrixsolve(a, b), mt.matrixinverse(a) @ b, when=is_wide & has_rank(a, 2))
solve = Law.from_rules(linear_algebra.solve, _from_solve, name="solve")
"""`inv(a) @ b` = `solve(a, b)`."""
