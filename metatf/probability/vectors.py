"""Arithmetic on flat vectors, which stay NumPy arrays for as long as they are constant.

Regular indices become broadcasts and plain sums, which are much faster than gathering and scattering.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

Vector: TypeAlias = np.ndarray | tf.Tensor


def numbered(dims: Sequence[int]) -> np.ndarray:
    """An array that holds each element's flat index."""
    return np.arange(math.prod(dims)).reshape(dims)


def spread(dims: Sequence[int], target: Sequence[int]) -> np.ndarray:
    """For each element of `target`, the flat index of the element of `dims` that is broadcast to it."""
    return np.broadcast_to(numbered(dims), target).ravel()


def flat(value: Vector, dims: Sequence[int] | None = None) -> Vector:
    """The elements in one row, after broadcasting to `dims`."""
    if isinstance(value, np.ndarray | np.generic):  # arithmetic makes a scalar of an array of rank 0
        return (value if dims is None else np.broadcast_to(value, dims)).ravel()
    return tf.reshape(value if dims is None or value.shape == dims else tf.broadcast_to(value, dims), [-1])


def take(vector: Vector, indices: np.ndarray) -> Vector:
    """`vector[indices]`."""
    if isinstance(vector, np.ndarray):
        return vector[indices]
    size = vector.shape[0]
    if _repeats(indices, size):
        return vector if len(indices) == size else flat(vector[:, None], (size, len(indices) // size))
    return tf.gather(vector, indices.astype(np.int32))


def sum_by(values: Vector, groups: np.ndarray, count: int) -> Vector:
    """The sum of the rows of `values` in each of `count` groups."""
    if isinstance(values, np.ndarray):
        return np.bincount(groups, values, count)
    if not _repeats(groups, count):
        return tf.math.unsorted_segment_sum(values, groups.astype(np.int32), count)
    if len(groups) == count:
        return values
    return tf.reduce_sum(tf.reshape(values, [count, -1, *values.shape[1:]]), 1)


def times(a: Vector, b: Vector) -> Vector:
    """The product of two vectors of one length."""
    if isinstance(a, np.ndarray) and np.all(a == 1):
        return b
    return a if isinstance(b, np.ndarray) and np.all(b == 1) else operator.mul(*_promoted(a, b))


def plus(a: Vector, b: Vector) -> Vector:
    """The sum of two vectors of one length."""
    return operator.add(*_promoted(a, b))


def joined(vectors: Sequence[Vector]) -> Vector:
    vectors = _promoted(*vectors)
    return tf.concat(vectors, 0) if tf.is_tensor(vectors[0]) else np.concatenate(vectors)


def as_tensor(value: Vector, dtype: tf.DType, dims: Sequence[int] | None = None) -> tf.Tensor:
    if isinstance(value, np.ndarray | np.generic):
        value = tf.constant(value.astype(dtype.as_numpy_dtype))
    value = tf.cast(value, dtype)
    return value if dims is None or value.shape == dims else tf.reshape(value, dims)


def updated(tensor: tf.Tensor, indices: np.ndarray, values: Vector) -> tf.Tensor:
    """`tensor` with `values` at some flat indices."""
    if len(indices) == tensor.shape.num_elements():
        return as_tensor(take(values, np.argsort(indices)), tensor.dtype, tensor.shape)
    return tf.reshape(with_columns(flat(tensor), indices, as_tensor(values, tensor.dtype)), tensor.shape)


def with_columns(tensor: tf.Tensor, columns: np.ndarray, values: tf.Tensor) -> tf.Tensor:
    """`tensor` with `values` at some distinct indices of its last axis."""
    sources = np.arange(tensor.shape[-1], dtype=np.int32)
    sources[columns] = len(sources) + np.arange(len(columns))
    return tf.gather(tf.concat([tensor, values], -1), sources, axis=values.shape.rank - 1)


def scattered(values: tf.Tensor, columns: np.ndarray, width: int) -> tf.Tensor:
    """A tensor of zeros but for `values`, at some distinct indices of a last axis of size `width`."""
    sources, last = np.full(width, len(columns), np.int32), values.shape.rank - 1
    sources[columns] = np.arange(len(columns))
    return tf.gather(tf.pad(values, [[0, 0]] * last + [[0, 1]]), sources, axis=last)


def _promoted(*vectors: Vector) -> Sequence[Vector]:
    """The vectors in the widest dtype of the tensors among them, since a model may mix precisions."""
    dtypes: list[tf.DType] = [vector.dtype for vector in vectors if isinstance(vector, tf.Tensor)]
    if not dtypes:
        return vectors
    return [as_tensor(vector, max(dtypes, key=lambda dtype: dtype.size)) for vector in vectors]


def _repeats(indices: np.ndarray, count: int) -> bool:
    """Whether the indices run from 0 to `count - 1`, each equally often."""
    copies = len(indices) // max(count, 1)
    return copies > 0 and np.array_equal(indices, np.repeat(np.arange(count), copies))
