"""Small questions about the static type of a tensor."""

from __future__ import annotations

import tensorflow as tf

from metatf.meta.facts import dims_of
from metatf.meta.terms.core import Tensor, Value


def shape_of(tensor: Value) -> tf.TensorShape:
    return tf.TensorShape(dims_of(tensor))


def may_have_one_shape(first: Tensor, second: Tensor) -> bool:
    return shape_of(first).is_compatible_with(shape_of(second))


def spec_for(tensor: Tensor, name: str | None = None) -> tf.TensorSpec:
    return tf.TensorSpec(dims_of(tensor), tensor.dtype.base_dtype, name)


def is_inexact(tensor: Tensor) -> bool:
    return tensor.dtype is not None and (tensor.dtype.is_floating or tensor.dtype.is_complex)


def is_numeric(tensor: Tensor) -> bool:
    return is_inexact(tensor) or (tensor.dtype is not None and tensor.dtype.is_integer)
