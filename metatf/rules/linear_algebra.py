"""Determinants and inverses, which are better never formed."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from metatf.meta import mt, var
from metatf.patterns import any_of
from metatf.rewriting import Match, Rule
from metatf.rules.guards import Tensor, cautious

a, b, adjoint, flip_a, flip_b = map(var, ["a", "b", "adjoint", "flip_a", "flip_b"])


def has_a_kernel(m: Match) -> bool:
    """TensorFlow inverts a float16 matrix, but cannot solve with one."""
    return m.root.dtype in (tf.float32, tf.float64) and m[a].dtype == m.root.dtype


det = mt.matrix_determinant
sign, log_magnitude = mt.log_matrix_determinant(a)

log_det = Rule(mt.log(det(a)), mt.log(sign) + log_magnitude, when=has_a_kernel, name="log_det")
"""`log(det(a))` → `log(sign) + log_abs`, from `slogdet(a)`. A determinant overflows or underflows long before
its logarithm does."""

log_abs_det = Rule(mt.log(mt.abs(det(a))), log_magnitude, when=has_a_kernel, name="log_abs_det")
"""`log(abs(det(a)))` → `log_abs`, from `slogdet(a)`. The same, for the Jacobian of a change of variables."""

INVERSE = mt.matrix_inverse(a, adjoint=adjoint)


def has_one_batch_shape(m: Match) -> bool:
    """A product broadcasts over batches, but `MatrixSolve` does not."""
    if not has_a_kernel(m) or m[b].dtype != m.root.dtype:
        return False
    if m.root.op.type == "MatMul":
        return True
    left, right = m[a].shape.dims, m[b].shape.dims
    return left is not None and right is not None and left[:-2] == right[:-2] and None not in left[:-2]


def transposed(matrix: Tensor, rank: int) -> Any:
    return mt.transpose(matrix, np.array([*range(rank - 2), rank - 1, rank - 2], np.int32))


def solved(m: Match) -> Any:
    rank = m.root.shape.rank or 2
    right = transposed(m[b], rank) if m[flip_b] else m[b]
    return mt.matrix_solve(m[a], right, adjoint=m[adjoint] != m[flip_a])


def solved_from_the_right(m: Match) -> Any:
    rank = m.root.shape.rank or 2
    right = m[b] if m[flip_b] else transposed(m[b], rank)
    return transposed(mt.matrix_solve(m[a], right, adjoint=m[adjoint] == m[flip_a]), rank)


def product(left: Any, right: Any, flip_left: Any, flip_right: Any) -> Any:
    return any_of(
        mt.matmul(left, right, transpose_a=flip_left, transpose_b=flip_right),
        mt.batchmatmulv2(left, right, adj_x=flip_left, adj_y=flip_right),
    )


solve = Rule(product(INVERSE, b, flip_a, flip_b), solved, when=has_one_batch_shape, name="solve")
"""`inv(a) @ b` → `solve(a, b)`. Solving is more accurate, and less work."""

solve_right = Rule(
    product(b, INVERSE, flip_b, flip_a), solved_from_the_right, when=has_one_batch_shape, name="solve_right"
)
"""`b @ inv(a)` → `transpose(solve(transpose(a), transpose(b)))`. Solving is more accurate, and less work."""

RULES = cautious(log_det, log_abs_det, solve, solve_right, same_gradient=False)
