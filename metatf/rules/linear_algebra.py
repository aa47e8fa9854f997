"""Determinants and inverses, which are better never formed."""

from __future__ import annotations

import numpy as np

from metatf.extend import Tensor
from metatf.guards import guard, has_dtype, has_shape
from metatf.meta import mt, var
from metatf.rewriting import Match, Rule, rule
from metatf.rules.conditions import WIDE_FLOATS, has_few_axes, is_wide_float
from metatf.rules.definitions import matrix_product

a, b, adjoint, flip_a, flip_b = map(var, ["a", "b", "adjoint", "flip_a", "flip_b"])


has_a_kernel = is_wide_float & has_dtype(a, *WIDE_FLOATS)
"""TensorFlow inverts a float16 matrix, but cannot solve with one."""

det = mt.matrix_determinant
sign, log_magnitude = mt.log_matrix_determinant(a)

log_det = Rule(mt.log(det(a)), mt.log(sign) + log_magnitude, when=has_a_kernel & has_few_axes, name="log_det")
"""`log(det(a))` → `log(sign) + log_abs`, from `slogdet(a)`. A determinant overflows or underflows long before
its logarithm does."""

log_abs_det = Rule(
    mt.log(mt.abs(det(a))), log_magnitude, when=has_a_kernel & has_few_axes, name="log_abs_det"
)
"""`log(abs(det(a)))` → `log_abs`, from `slogdet(a)`. The same, for the Jacobian of a change of variables."""

INVERSE = mt.matrix_inverse(a, adjoint=adjoint)


@guard
def has_one_dtype(m: Match) -> bool:
    return bool(m[a].dtype == m[b].dtype == m.root.dtype)


@guard
def has_no_batch(m: Match) -> bool:
    return bool(m.root.op.type == "MatMul")


has_one_batch_shape = has_shape(a, ["*batch", None, None]) & has_shape(b, ["*batch", None, None])
"""A product broadcasts over batches, but `MatrixSolve` does not."""

can_be_solved = has_a_kernel & has_one_dtype & (has_no_batch | has_one_batch_shape)


def transposed(matrix: Tensor, rank: int) -> Tensor:
    return mt.transpose(matrix, np.array([*range(rank - 2), rank - 1, rank - 2], np.int32))


@rule(matrix_product(INVERSE, b, flip_a, flip_b), when=can_be_solved)
def solve(m: Match) -> Tensor:
    """`inv(a) @ b` → `solve(a, b)`. Solving is more accurate, and less work."""
    rank = m.root.shape.rank or 2
    right = transposed(m[b], rank) if m[flip_b] else m[b]
    return mt.matrix_solve(m[a], right, adjoint=m[adjoint] != m[flip_a])


@rule(matrix_product(b, INVERSE, flip_b, flip_a), when=can_be_solved)
def solve_right(m: Match) -> Tensor:
    """`b @ inv(a)` → `transpose(solve(transpose(a), transpose(b)))`. It is more accurate, and less work."""
    rank = m.root.shape.rank or 2
    right = m[b] if m[flip_b] else transposed(m[b], rank)
    return transposed(mt.matrix_solve(m[a], right, adjoint=m[adjoint] == m[flip_a]), rank)
