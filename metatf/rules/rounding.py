"""Arithmetic on weights, which declines where their dtype cannot hold the result."""

from __future__ import annotations

import ml_dtypes
import numpy as np

_NEGLIGIBLE = {"float16": 2.0**-23, "bfloat16": 2.0**-100, "float32": 2.0**-100, "float64": 2.0**-960}
"""An error in a weight that counts as its rounding. A trained network's dead weights are smaller."""

_COARSEST_ROUNDING = 2.0**-7
"""The relative rounding error of bfloat16. A larger relative error can only come from underflow."""

_LARGEST_WRITTEN = 2**10
_WRITTEN_BITS = 4
"""Limits on the size and the significant bits of a hand-written filter's weights, such as Sobel's."""

EXTREME_SCALE = 2.0**24
"""Past this factor, an operand of a product may leave the range that the product stays in."""


@np.errstate(all="ignore")
def rescaled(weights: np.ndarray, scale: np.ndarray) -> np.ndarray | None:
    """`weights * scale` in the weights' dtype; `None` if any one of them overflows or underflows.

    A small weight counts as much as a large one, since it may meet a large input.
    """
    working = np.float64 if weights.dtype == np.float64 else np.float32
    result = np.asarray(weights * scale.astype(working), weights.dtype)
    # A smaller number has fewer digits, or none: the CPU's kernels flush it to 0, except in float16.
    magnitudes, smallest = np.abs(result), float(ml_dtypes.finfo(weights.dtype).tiny)
    if not np.isfinite(magnitudes.max(initial=0)):
        return None
    if magnitudes.min(initial=np.inf) < smallest:
        at_risk = (magnitudes < smallest) & (scale != 0)
        before = weights[at_risk].astype(np.float64)
        after = result[at_risk] if weights.dtype == np.float16 else 0
        errors = np.abs(after / np.broadcast_to(scale, weights.shape)[at_risk] - before)
        if (errors > np.abs(before) * _COARSEST_ROUNDING + _NEGLIGIBLE[weights.dtype.name]).any():
            return None
    result.flags.writeable = False  # so that a constant can hold it without a copy
    return result


def significant_bits(dtype: np.dtype) -> int:
    return int(ml_dtypes.finfo(dtype).nmant) + 1


def tolerable_ratio(dtype: np.dtype) -> float:
    """How much larger than a result a value may be, for its rounding to cost only a third of the digits."""
    return float(2 ** (significant_bits(dtype) / 3))


def tolerable_offset(dtype: np.dtype) -> float:
    """How much larger than a result an offset may be, if its rounding is to be as small as the result's."""
    return min(tolerable_ratio(dtype), 32.0)


def are_short(values: np.ndarray, bits: int) -> np.ndarray:
    """Whether each value is a power of two, times a whole number of at most so many bits."""
    whole = np.frexp(np.asarray(values, np.float64))[0] * 2**bits
    return np.asarray(whole == np.round(whole))


def short_columns(matrix: np.ndarray) -> np.ndarray:
    """The columns of whole numbers, or of numbers with few bits. Products with those may be exact."""
    for rows in slice(4), slice(None):  # a few trained weights are enough to tell
        part = np.asarray(matrix[rows], np.float64)
        is_whole = (part == np.round(part)) & (np.abs(part) < _LARGEST_WRITTEN)
        matrix = matrix[:, (are_short(part, _WRITTEN_BITS) | is_whole).all(0)]
    return matrix


def as_offset(values: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """`values` in a dtype; `None` if adding them could overflow where the sum that they came from did not."""
    half_of_last_step = 2.0 ** (ml_dtypes.finfo(dtype).maxexp - significant_bits(dtype) - 1)
    return values.astype(dtype) if (np.abs(values) < half_of_last_step).all() else None
