"""Arrays on their way into and out of TensorFlow, and the names of a result's parts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from metatf.errors import TargetError

Argument: TypeAlias = object
"""Whatever a function may be called with, or a dict of feeds."""
Arrays = dict[str, np.ndarray]
Gradients = dict[tuple[str, str], np.ndarray]
Contents = tuple[np.ndarray, np.ndarray]
"""A lookup table's keys and values."""


def as_input(name: str, value: npt.ArrayLike, spec: tf.TensorSpec) -> np.ndarray:
    """`value` as an array that fits `spec`. A fraction is never truncated to an integer."""
    try:
        array = as_array(value)
        converted = array.astype(spec.dtype.as_numpy_dtype, copy=False)
        if converted is not array and converted.dtype.kind in "biu" and not np.array_equal(array, converted):
            raise ValueError("the values would change")
    except (ValueError, TypeError) as error:
        raise TargetError(f"The input {name!r} takes {spec.dtype.name}: {error}.") from error
    if not spec.shape.is_compatible_with(converted.shape):
        raise TargetError(f"The input {name!r} has the shape {spec.shape}, not {converted.shape}.")
    return converted


def as_array(value: npt.ArrayLike | tf.Tensor | tf.Variable) -> np.ndarray:
    value = value.numpy() if hasattr(value, "numpy") else value
    return np.asarray(value, object if isinstance(value, bytes | str) else None)


def has_value(dtype: tf.DType | None) -> bool:
    """Whether NumPy can hold a tensor of this dtype."""
    return dtype is None or dtype.base_dtype not in (tf.resource, tf.variant)


def is_differentiable(dtype: tf.DType) -> bool:
    return dtype.is_floating or dtype.is_complex


def weights_for(output: tf.Tensor) -> tf.Tensor:
    """Uneven weights for an output's elements. With even ones, a softmax has no gradient to compare."""
    steps = tf.cast(tf.range(tf.size(output)) * 3 % 7, tf.float32)
    return tf.cast(tf.reshape(0.5 + steps / 8, tf.shape(output)), output.dtype.base_dtype)


def identical(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two arrays have the same dtype, shape and bits."""
    if a.dtype == object or a.dtype != b.dtype or a.shape != b.shape:
        return a.dtype == b.dtype and np.array_equal(a, b)
    bits = f"u{math.gcd(a.itemsize, 8)}"
    return np.array_equal(a.ravel().view(bits), b.ravel().view(bits))


def sorted_by_key(keys: np.ndarray, values: np.ndarray) -> Contents:
    """A table's contents in a repeatable order. A dense table gives its buckets, which must stay in place."""
    order = np.argsort(keys) if keys.ndim == 1 else np.arange(len(keys))
    return keys[order], values[order]


def named_leaves(nest: object, name: str = "output") -> list[tuple[str, tf.Tensor]]:
    """The parts of a result, named for their place in it: `output`, `output[0]`, `output['loss']`."""
    if isinstance(nest, Mapping):
        return [leaf for key in sorted(nest) for leaf in named_leaves(nest[key], f"{name}[{key!r}]")]
    expands = not isinstance(nest, tf.Variable)
    parts = nest if isinstance(nest, list | tuple) else tf.nest.flatten(nest, expand_composites=expands)
    if len(parts) == 1 and parts[0] is nest:
        return [(name, nest)]
    return [leaf for index, part in enumerate(parts) for leaf in named_leaves(part, f"{name}[{index}]")]
