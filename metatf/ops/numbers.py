"""Python numbers beside tensors: which dtype they take, and which can hold them."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

_DEFAULTS = {
    "i": (tf.int32, tf.int64),
    "u": (tf.int32, tf.int64, tf.uint64),
    "f": (tf.float32, tf.float64),
    "c": (tf.complex128,),
}


def default_dtype(number: np.ndarray) -> tf.DType:
    """The dtype that a Python number gets when no other operand decides it."""
    return next(dtype for dtype in _DEFAULTS[number.dtype.kind] if held(number, dtype) is not None)


def held(number: np.ndarray, dtype: tf.DType) -> np.ndarray | None:
    """`number` in `dtype`, or `None` if that would truncate it, overflow, or flush it to zero."""
    if not (dtype.is_integer or dtype.is_floating or dtype.is_complex):
        return None
    if number.dtype.kind == "c" and not dtype.is_complex:
        if np.any(number.imag):
            return None
        number = np.asarray(number.real)
    with np.errstate(all="ignore"):
        result = number.astype(dtype.as_numpy_dtype)
        if dtype.is_integer:
            fits = result == number
        else:
            fits = (np.isfinite(result) == np.isfinite(number)) & ((result == 0) == (number == 0))
    result.flags.writeable = False
    return result if fits.all() else None


def is_number(value: object, number: np.ndarray) -> bool:
    """Whether the constant `value` is what `number` becomes in that constant's dtype."""
    if not isinstance(value, np.ndarray) or value.shape != number.shape:
        return False
    wanted = held(number, tf.as_dtype(value.dtype))
    return wanted is not None and bool(np.all((wanted == value) | ((wanted != wanted) & (value != value))))
