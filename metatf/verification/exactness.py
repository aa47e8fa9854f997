"""Tells the graphs that compute without error on small round numbers, so that rounding excuses nothing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from metatf.meta.terms.core import Op
from metatf.meta.terms.dtypes import constant_value

ROUNDING = frozenset(["Ceil", "Floor", "Rint", "Round"])

_EXACT = ROUNDING | frozenset(
    """Abs Add AddV2 Cast Const Equal Greater GreaterEqual Identity Less LessEqual Maximum Minimum Mul Neg
    NoOp NotEqual Placeholder Relu Select SelectV2 Sign StopGradient Sub""".split()  # noqa: SIM905
)
_DTYPES = (tf.float32, tf.float64, tf.int32, tf.int64, tf.bool)
# Four factors of four bits each leave float32 eight bits for sums.
_MOST_PRODUCTS, _MOST_OPS, _LARGEST_CONSTANT = 2, 32, 8


def is_exact(ops: Sequence[Op]) -> bool:
    """Whether no result of `ops` is rounded to its dtype, if the inputs are small multiples of a half."""
    if len(ops) > _MOST_OPS or sum(op.type == "Mul" for op in ops) > _MOST_PRODUCTS:
        return False
    if not all(op.type in _EXACT and all(t.dtype in _DTYPES for t in op.outputs) for op in ops):
        return False
    constants = (np.asarray(constant_value(op.outputs[0]), np.float64) for op in ops if op.type == "Const")
    return all((np.abs(value) <= _LARGEST_CONSTANT).all() and not (value % 0.5).any() for value in constants)
