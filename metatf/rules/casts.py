"""Casts that lose nothing."""

from __future__ import annotations

import tensorflow as tf

from metatf.guards import FLOATS, INTEGERS, guard
from metatf.meta import mt, var
from metatf.rewriting import Match
from metatf.rules.definitions import equation
from metatf.rules.rounding import significant_bits

x, middle, last = var("x"), var("middle"), var("last")


def holds(wide: tf.DType, narrow: tf.DType) -> bool:
    """Whether `wide` has every value of `narrow`. NumPy's `can_cast` says so of float64 and int64 too."""
    if narrow == tf.bool:
        return wide in FLOATS or wide in INTEGERS
    if narrow in INTEGERS and wide in INTEGERS:
        return bool(wide.min <= narrow.min and narrow.max <= wide.max)
    if narrow in INTEGERS and wide in FLOATS:
        return bool(narrow.max <= 2 ** significant_bits(wide.as_numpy_dtype))
    return narrow in FLOATS and wide in FLOATS and narrow.size < wide.size


@guard
def first_cast_is_lossless(m: Match) -> bool:
    """The first cast loses nothing, and the second treats a number out of range as a direct cast would.

    Such a number wraps when cast from an integer, but not from a float.
    """
    first, second, third = m[x].dtype, m[middle], m[last]
    if not holds(second, first):
        return False
    kinds = {first, second, third}
    return first == third or holds(third, first) or kinds <= FLOATS or kinds <= INTEGERS


@guard
def keeps_its_dtype(m: Match) -> bool:
    return bool(m[x].dtype == m[last])


same_dtype = equation(mt.cast(x, last), x, when=keeps_its_dtype, name="same_dtype")
"""`cast(x, x.dtype)` → `x`. Left by a cast there and back."""

cast_chain = equation(
    mt.cast(mt.cast(x, middle), last), mt.cast(x, last), when=first_cast_is_lossless, name="cast_chain"
)
"""`cast(cast(x, wider), t)` → `cast(x, t)`. A cast that loses nothing changes nothing for the next."""
