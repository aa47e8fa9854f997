"""The styles of generated values, from ordinary ones to those at the edges of a dtype."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

import ml_dtypes
import numpy as np
import tensorflow as tf

from metatf.ops.examples import Shape
from metatf.running import Style

_ORDINARY = {
    "unit": Style(),
    "centered": Style(integers=(1, 10), deviation=1),
    "large": Style(integers=(-100, 100), deviation=4),
    "positive": Style((0.25, 2), (1, 4)),
    "signed": Style((0.25, 2), (1, 4), has_random_signs=True),
    "wide": Style((0.25, 6), (1, 10), has_random_signs=True),
}
EDGE_STYLES = ("edge", "edge", "finite edge", "one edge", "two edges", "spread")
"""Any edges; the finite ones but zero; one among ordinary values; only two; every order of magnitude."""

ROUND_NUMBERS = (0, 0, 1, -1, 2, -2, 0.5, -0.5, 1.5, 2.5, 3, 6)
ODD_STRINGS = (b"", b" Two  Words ", b"a,b\tc.", "\u00dcn\u00ef".encode(), b"-1.5")
"""Strings on which ways of splitting, trimming, counting and parsing differ."""
_EXTREME_SIZES = (0.0, 1e-30, 1e-10, 1e-5, 0.5, 1.0, 20.0, 50.0, 100.0, 500.0, 1e4, 1e30)
_GUARDED_NUMBERS = (1, 0, 1, 0, 1, 0, -1, -1, 2, 2, 0.5, 0.5, -0.5, 3, -2, 4, -3, 0.25, 1.5, 1e-3, 1.005)
"""Constants that guards look for, and their near misses."""


def ordinary(style: str, dtypes: Container[tf.DType]) -> Style:
    """One of the ordinary styles. In float16, a few products of `wide` values would overflow."""
    is_narrow = style == "wide" and tf.float16 in dtypes
    return _ORDINARY[style]._replace(floats=(0.25, 4)) if is_narrow else _ORDINARY[style]


def draw(dtype: tf.DType, shape: Shape, style: str, rng: np.random.Generator) -> np.ndarray:
    """Random values in an ordinary style, in one of `EDGE_STYLES`, or else `extreme` or `broad`."""
    if style in _ORDINARY or not (dtype.is_floating or dtype.is_integer or dtype.is_complex):
        return ordinary(style if style in _ORDINARY else "signed", [dtype]).draw(dtype, shape, rng)
    if style in EDGE_STYLES:
        values = _draw_edges(dtype, shape, style, rng)
    else:
        is_extreme = style == "extreme"
        sizes = rng.choice(_EXTREME_SIZES, shape) if is_extreme else _log_uniform(1e-3, 20, shape, rng)
        values = rng.choice([-1, 1], shape) * sizes
    return np.asarray(values).astype(dtype.as_numpy_dtype)


def _log_uniform(low: float, high: float, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    return np.exp(rng.uniform(math.log(low), math.log(high), shape))


def _draw_edges(dtype: tf.DType, shape: Shape, style: str, rng: np.random.Generator) -> np.ndarray:
    if style == "spread" and dtype.is_integer:
        bits = rng.integers(dtype.min, dtype.max, shape, dtype.as_numpy_dtype, endpoint=True)
        return bits >> rng.integers(0, 8 * dtype.size, shape, dtype.as_numpy_dtype)
    if style == "spread" and dtype.is_floating:
        largest = float(dtype.max)
        return rng.choice([-1, 1], shape) * _log_uniform(4 / largest, 0.9 * largest, shape, rng)
    pool = _edges(dtype)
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


def _edges(dtype: tf.DType) -> np.ndarray:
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
        small, large = (1e-3, 300.0) if dtype == tf.float16 else (1e-9, 1e20)
        tiny = float(ml_dtypes.finfo(dtype.as_numpy_dtype).tiny)
        sizes = (0.0, 1.0, 2.0, 0.5, 1 / 3, 100.0, small, large, tiny, float(dtype.max), np.inf)
        values = [*sizes, *(-size for size in sizes), np.nan]
    return np.array(values, dtype.as_numpy_dtype)


def draw_among(
    numbers: Sequence[float], dtype: tf.DType, shape: Shape, rng: np.random.Generator
) -> np.ndarray:
    """Values among those `numbers` that `dtype` can hold."""
    held = [False, True] if dtype.is_bool else [n for n in numbers if can_hold(dtype.real_dtype, n)]
    return np.asarray(rng.choice(held or [1], shape)).astype(dtype.as_numpy_dtype)


def draw_matrices(dtype: tf.DType, shape: Shape, style: str, rng: np.random.Generator) -> np.ndarray:
    """Square matrices that are far from singular: positive definite, or with rows of either sign."""
    noise = rng.uniform(0.1, 0.5, shape) / max(shape[-1], 1)
    values = noise + np.swapaxes(noise, -1, -2) + 1.5 * np.eye(shape[-1])
    if style not in ("unit", "positive"):
        values = values * draw(tf.float64, (*shape[:-1], 1), "signed", rng)
    scale = rng.choice([1e-20, 1e-5, 1e5, 1e20]) if style == "extreme" else 1
    return (values * scale).astype(dtype.as_numpy_dtype)


def draw_constant(dtype: tf.DType, shape: Shape, style: str, rng: np.random.Generator) -> np.ndarray:
    """Values for a constant. They are often all one number, such as 0 or 1, which guards look for."""
    if rng.random() < 0.5:
        return draw(dtype, shape, style, rng)
    numbers = [number for number in _GUARDED_NUMBERS if number > 0 or style != "positive"]
    return np.full(shape, draw_among(numbers, dtype, (), rng))


def can_hold(dtype: tf.DType, value: float | bytes) -> bool:
    """Whether `value` is one of a real, integer or string dtype's, up to rounding."""
    if isinstance(value, bytes):
        return dtype == tf.string
    is_number = dtype.is_floating or (dtype.is_integer and value == int(value))
    return is_number and float(dtype.min) <= value <= float(dtype.max)
