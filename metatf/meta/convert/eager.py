"""Runs one op at once, outside any graph."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from metatf import _tf
from metatf.meta.terms.attrs import Attrs
from metatf.ops.values import Attr, FunctionRef


def execute(attr: Attrs, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """The outputs of the op that has these attrs."""
    declared = attr.schema.attrs
    attrs = tuple(part for key in attr if key in declared for part in (key, _for_kernel(attr[key])))
    return _tf.run_eagerly(attr.op_def.name, len(attr.output_dtypes() or ()), inputs, attrs)


def compute(attr: Attrs, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """As `execute`, for arrays, on the CPU, whatever graph is the default."""
    with _tf.eager_mode(), tf.device("/device:CPU:0"):
        return list(map(array_of, execute(attr, list(map(tf.constant, inputs)))))


def array_of(tensor: tf.Tensor) -> np.ndarray:
    """An eager tensor's value. A scalar too is an array of the tensor's dtype."""
    return np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype)


def _for_kernel(value: Attr) -> object:
    if isinstance(value, tuple):
        return [_for_kernel(item) for item in value]
    if isinstance(value, tf.DType):
        return value.as_datatype_enum
    if isinstance(value, tf.TensorShape):
        return None if value.rank is None else value.as_list()
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    return value.name if isinstance(value, FunctionRef) else value


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Run TensorFlow's ops at once, even while a function is traced or a version 1 graph is built.

    No gradient tape records them.
    """
    with tf.init_scope(), _tf.eager_mode():
        yield
