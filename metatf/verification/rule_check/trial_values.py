"""The values that a rule is tried on, in styles from ordinary ones to those at the edges of a dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from metatf.ops.examples import Shape
from metatf.running.samples import can_hold, spread

ORDINARY = ("positive", "signed", "wide")
"""Finite values of a moderate size, no two alike."""
TIES = "ties"
"""A few round values over and over, with zero and the graph's own constants among them."""
THRESHOLDS = "thresholds"
"""The numbers that either graph compares with, and some to both sides of them."""
BROAD = "broad"
"""Magnitudes from 0.001 to 20, at which float64 still has digits to spare."""
EDGES = ("edge", "finite edge", "one edge", "two edges", "spread")
"""Any edges; those that no division or sum drowns in; one among ordinary values; two; the whole range."""
EXTREME = "extreme"
"""Sizes at which float32 overflows or cancels, and float64 either does not or gives no finite value."""

ROUND_NUMBERS = (0, 0, 1, -1, 2, -2, 0.5, -0.5, 1.5, 2.5, 3, 6)

_EXTREME_SIZES = (0.0, 1e-30, 1e-10, 1e-5, 0.5, 1.0, 20.0, 50.0, 100.0, 500.0, 1e4, 1e30)
_GUARDED_NUMBERS = (1, 0, 1, 0, 1, 0, -1, -1, 2, 2, 0.5, 0.5, -0.5, 3, -2, 4, -3, 0.25, 1.5, 1e-3, 1.005)
"""Constants that guards look for, and their near misses."""


def edges(dtype: tf.DType) -> np.ndarray:
    """The values that break rules. Subnormal ones are left out, as kernels may or may not flush them."""
    values: list[complex]
    if dtype.is_integer:
        ends = [dtype.max, dtype.max - 1, dtype.max // 2 + 1, math.isqrt(dtype.max) + 1, dtype.min + 1]
        past_narrower_dtypes = [127, 128, 255, 256, -129, 2049, 2**16, 2**24 + 1, 2**31, 2**53 + 1]
        integers = [0, 1, -1, 2, -2, 3, -7, *ends, *past_narrower_dtypes, dtype.min, dtype.min]
        values = [value for value in integers if dtype.min <= value <= dtype.max]
    elif dtype.is_complex:
        values = [0, 1, -1, 1j, -1j, 2, -2 + 0.5j, 0.5 + 4j, -1 - 4j]
    else:
        tiny, small, large = (2.0**-14, 1e-3, 300.0) if dtype == tf.float16 else (2.0**-126, 1e-9, 1e20)
        tiny = 2.0**-1022 if dtype == tf.float64 else tiny
        sizes = (0.0, 1.0, 2.0, 0.5, 1 / 3, 100.0, small, large, tiny, float(dtype.max), np.inf)
        values = [*sizes, *(-size for size in sizes), np.nan]
    return np.array(values, dtype.as_numpy_dtype)


def draw(dtype: tf.DType, shape: Shape, style: str, rng: np.random.Generator) -> np.ndarray:
    """Random values of a numeric or boolean dtype, in any style but `TIES` and `THRESHOLDS`."""
    if dtype.is_bool:
        return np.asarray(rng.random(shape) < 0.5)
    if style in EDGES:
        return np.asarray(_draw_edges(dtype, shape, style, rng))
    signs = 1 if style == "positive" or dtype.is_unsigned else rng.choice([-1, 1], shape)
    values: np.ndarray
    if dtype.is_integer:
        values = signs * rng.integers(1, 10 if style == "wide" else 4, shape)
    elif style == EXTREME:
        values = signs * rng.choice(_EXTREME_SIZES, shape)
    elif style == BROAD:
        values = signs * np.exp(rng.uniform(math.log(1e-3), math.log(20), shape))
    else:
        widest = 4 if dtype == tf.float16 else 6
        values = signs * rng.uniform(0.25, widest if style == "wide" else 2, shape)
        if dtype.is_complex and style != "positive":
            values = values + 1j * draw(tf.float64, shape, style, rng)
    return np.asarray(values).astype(dtype.as_numpy_dtype)


def _draw_edges(dtype: tf.DType, shape: Shape, style: str, rng: np.random.Generator) -> np.ndarray:
    pool = edges(dtype)
    if style == "spread" and not dtype.is_complex:
        return spread(dtype, shape, rng)
    if style == "finite edge":
        pool = pool[np.isfinite(pool) & (pool != 0)]
    if style == "two edges":
        pool = rng.choice(pool, 2)
    if style != "one edge":
        return rng.choice(pool, shape)
    values = draw(dtype, shape, "signed", rng)
    if values.size:
        values.flat[rng.integers(values.size)] = rng.choice(pool)
    return values


def draw_from(
    numbers: Sequence[float], dtype: tf.DType, shape: Shape, rng: np.random.Generator
) -> np.ndarray:
    """Values among those `numbers` that `dtype` can hold."""
    if dtype.is_bool:
        return draw(dtype, shape, "signed", rng)
    numbers = [number for number in numbers if can_hold(dtype.real_dtype, number)]
    return np.asarray(rng.choice(numbers or [1], shape)).astype(dtype.as_numpy_dtype)


def draw_matrices(dtype: tf.DType, shape: Shape, style: str, rng: np.random.Generator) -> np.ndarray:
    """Square matrices that are far from singular: positive definite, or with rows of either sign."""
    noise = rng.uniform(0.1, 0.5, shape) / max(shape[-1], 1)
    values = noise + np.swapaxes(noise, -1, -2) + 1.5 * np.eye(shape[-1])
    if style != "positive":
        values = values * draw(tf.float64, (*shape[:-1], 1), "signed", rng)
    scale = rng.choice([1e-20, 1e-5, 1e5, 1e20]) if style == EXTREME else 1
    return (values * scale).astype(dtype.as_numpy_dtype)


def draw_constant(dtype: tf.DType, shape: Shape, style: str, rng: np.random.Generator) -> np.ndarray:
    """Values for a constant. They are often all one number, such as 0 or 1, which guards look for."""
    if rng.random() < 0.5:
        return draw(dtype, shape, style, rng)
    numbers = [number for number in _GUARDED_NUMBERS if number > 0 or style != "positive"]
    return np.full(shape, draw_from(numbers, dtype, (), rng))
