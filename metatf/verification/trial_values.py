"""The values that a rule is tried on: ordinary ones, and those at the edges of a dtype."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

ORDINARY = ("positive", "signed", "wide")
"""The styles in which every value is finite and of a moderate size. The others are `edge` and `extreme`."""

_EXTREME = (0.0, 1e-30, 1e-10, 1e-5, 0.5, 1.0, 20.0, 50.0, 100.0, 500.0, 1e4, 1e30)
"""Sizes at which float32 overflows or cancels, and float64 either does not or gives no finite value."""
_SPECIAL = (1, 0, 1, 0, -1, 2, 0.5, -0.5, 3, -2)


def edges(dtype: tf.DType, huge_integers: bool) -> list[Any]:
    """The values that break rules. Subnormal ones are left out, as kernels may or may not flush them."""
    if dtype.is_integer:
        huge = [127, 128, 255, 256, 2049, 2**24 + 1, 2**53 + 1, dtype.max, dtype.min] * huge_integers
        return [v for v in (0, 1, -1, 2, -2, 3, -7, *huge) if dtype.min <= v <= dtype.max]
    if dtype.is_complex:
        return [0, 1, -1, 1j, -1j, 2, -2 + 0.5j, 0.5 + 4j, -1 - 4j]
    tiny, small, large = (2.0**-14, 1e-3, 300.0) if dtype == tf.float16 else (2.0**-126, 1e-9, 1e20)
    tiny = 2.0**-1022 if dtype == tf.float64 else tiny
    sizes = (0.0, 1.0, 2.0, 0.5, 1 / 3, 100.0, small, large, tiny, float(dtype.max), np.inf)
    return [*sizes, *(-size for size in sizes), np.nan]


def draw(
    dtype: tf.DType, shape: tuple[int, ...], style: str, rng: np.random.Generator, huge_integers: bool = False
) -> np.ndarray:
    """Random values of a numeric or boolean dtype, in one style."""
    signs = rng.choice([-1, 1], shape) if style != "positive" and not dtype.is_unsigned else 1
    values: Any
    if dtype.is_bool:
        values = rng.random(shape) < 0.5
    elif style == "edge":
        values = rng.choice(np.array(edges(dtype, huge_integers), dtype.as_numpy_dtype), shape)
    elif dtype.is_integer:
        values = signs * rng.integers(1, 10 if style == "wide" else 4, shape)
    elif style == "extreme":
        values = signs * rng.choice(_EXTREME, shape)
    else:
        values = signs * rng.uniform(0.25, 6 if style == "wide" else 2, shape)
        if dtype.is_complex:
            values = values + 1j * draw(tf.float64, shape, style, rng) * (style != "positive")
    return np.asarray(values).astype(dtype.as_numpy_dtype)


def draw_matrices(
    dtype: tf.DType, shape: tuple[int, ...], style: str, rng: np.random.Generator
) -> np.ndarray:
    """Square matrices that are far from singular: positive definite, or with rows of either sign."""
    noise = rng.uniform(0.1, 0.5, shape) / max(shape[-1], 1)
    values = noise + np.swapaxes(noise, -1, -2) + 1.5 * np.eye(shape[-1])
    if style != "positive":
        values = values * draw(tf.float64, (*shape[:-1], 1), "signed", rng)
    scale = rng.choice([1e-20, 1e-5, 1e5, 1e20]) if style == "extreme" else 1
    return (values * scale).astype(dtype.as_numpy_dtype)


def draw_constant(
    dtype: tf.DType, shape: tuple[int, ...], style: str, rng: np.random.Generator
) -> np.ndarray:
    """Values for a constant. They are often all one number, such as 0 or 1, which guards look for."""
    if dtype.is_bool or rng.random() < 0.55:
        return draw(dtype, shape, style, rng)
    numbers = [v for v in _SPECIAL if (v > 0 or style != "positive") and (v >= 0 or not dtype.is_unsigned)]
    numbers = [v for v in numbers if v == int(v) or not dtype.is_integer]
    return np.full(shape, rng.choice(numbers)).astype(dtype.as_numpy_dtype)
