"""Arrays on their way into and out of TensorFlow, and the names of a result's parts."""

from __future__ import annotations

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


def exported_keys(table: tf.Tensor, key_dtype: tf.DType, value_dtype: tf.DType) -> tf.Tensor:
    """A lookup table's keys. TensorFlow aborts if the dtypes are not the table's."""
    return tf.raw_ops.LookupTableExportV2(table_handle=table, Tkeys=key_dtype, Tvalues=value_dtype).keys


def named_leaves(nest: object) -> list[tuple[str, tf.Tensor]]:
    """The parts of a result, named for their place in it: `output`, `output[0]`, `output['loss']`."""
    found = []
    pending = [("output", nest)]
    while pending:
        name, item = pending.pop()
        if isinstance(item, Mapping):
            pending += [(f"{name}[{key!r}]", item[key]) for key in sorted(item, reverse=True)]
            continue
        expands = not isinstance(item, tf.Variable)
        parts = item if isinstance(item, list | tuple) else tf.nest.flatten(item, expand_composites=expands)
        if len(parts) == 1 and parts[0] is item:
            found.append((name, item))
        else:
            pending += reversed([(f"{name}[{index}]", part) for index, part in enumerate(parts)])
    return found
