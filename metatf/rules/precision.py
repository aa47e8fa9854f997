"""The floating-point dtypes that a rule accepts, and the widening of half precision."""

from __future__ import annotations

import tensorflow as tf

from metatf.extend import Tensor
from metatf.guards import No, guard
from metatf.meta import mt
from metatf.rewriting import Match


@guard
def is_wide_float(m: Match) -> bool | No:
    """The match gives float32 or float64, which a rule needs if it makes new intermediate values.

    Those may overflow float16 at 65,504, and an exponent that is rounded to bfloat16 spoils the first digit.
    """
    return m.root.dtype in (tf.float32, tf.float64) or No("the result is neither float32 nor float64")


def widened(tensor: Tensor) -> Tensor:
    """A tensor in float32 if it is in half precision, whose range and digits a formula's steps exceed."""
    return mt.cast(tensor, tf.float32) if tensor.dtype in (tf.float16, tf.bfloat16) else tensor


def in_dtype(tensor: Tensor, dtype: tf.DType) -> Tensor:
    return tensor if tensor.dtype == dtype else mt.cast(tensor, dtype)
