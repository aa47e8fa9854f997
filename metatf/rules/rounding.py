"""Arithmetic on weights, which declines where their dtype cannot hold the result."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Magnitudes(NamedTuple):
    """The magnitudes that matter in one dtype."""

    smallest: float
    """Below this a number has fewer digits, or none: the CPU's kernels flush it to 0, except in float16."""
    negligible: float
    """An error in a weight that counts as its rounding. A trained network's dead weights are smaller."""
    largest_offset: float
    """Less than this can be added to any finite number, and the sum is finite."""


_MAGNITUDES = {
    "float16": Magnitudes(2.0**-14, 2.0**-23, 2.0**4),
    "bfloat16": Magnitudes(2.0**-126, 2.0**-100, 2.0**119),
    "float32": Magnitudes(2.0**-126, 2.0**-100, 2.0**103),
    "float64": Magnitudes(2.0**-1022, 2.0**-960, 2.0**970),
}
SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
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
    magnitudes, limits = np.abs(result), _MAGNITUDES[weights.dtype.name]
    if not np.isfinite(magnitudes.max(initial=0)):
        return None
    if magnitudes.min(initial=np.inf) < limits.smallest:
        at_risk = (magnitudes < limits.smallest) & (scale != 0)
        before = weights[at_risk].astype(np.float64)
        after = result[at_risk] if weights.dtype == np.float16 else 0
        errors = np.abs(after / np.broadcast_to(scale, weights.shape)[at_risk] - before)
        if (errors > np.abs(before) * _COARSEST_ROUNDING + limits.negligible).any():
            return None
    result.flags.writeable = False  # so that a constant can hold it without a copy
    return result


def tolerable_ratio(dtype: np.dtype) -> float:
    """How much larger than a result a value may be, for its rounding to cost only a third of the digits."""
    return float(2 ** (SIGNIFICANT_BITS[dtype.name] / 3))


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
    fits = (np.abs(values) < _MAGNITUDES[dtype.name].largest_offset).all()
    return values.astype(dtype) if fits else None
