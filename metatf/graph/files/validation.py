"""Checks the attrs of a loaded file. TensorFlow aborts the process on some of what a damaged one can hold."""

from __future__ import annotations

import math
from collections.abc import Iterable

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from metatf.errors import LoadError
from metatf.meta.terms.attrs import CLOSURE, COLOCATION, CUSTOM_GRADIENT, LABEL, SHAPE_HINT, Attrs, is_large
from metatf.meta.terms.core import Op
from metatf.ops import values

_PRIVATE_KINDS = {
    SHAPE_HINT: "list(shape)",
    COLOCATION: "list(string)",
    CUSTOM_GRADIENT: "string",
    LABEL: "string",
    CLOSURE: "int",
}


def check_attrs(ops: Iterable[Op]) -> None:
    for op in {id(op.node_def.attr): op for op in ops}.values():
        try:
            _check(op.node_def.attr)
        except LoadError as error:
            raise LoadError(f"Node {op.name!r} is damaged. {error} Export the model again.") from error


def _check(attr: Attrs) -> None:
    for key in attr.given:
        value = attr.encoded(key)
        kind = attr.schema.kinds.get(key) or _PRIVATE_KINDS.get(key)
        if kind is not None and not values.is_of_kind(value, kind):
            raise LoadError(f"Its attr {key!r} is not a {kind}.")
        if value.HasField("tensor"):
            _check_tensor(value, attr["dtype"] if attr.schema.name == "Const" and "dtype" in attr else None)
        if not is_large(value):
            values.decode(value)
    for key in attr.schema.function_attrs:
        if key not in attr:
            raise LoadError(f"It lacks the attr {key!r}, which names the function to call.")
    attr.output_dtypes()


def _check_tensor(value: AttrValue, declared: object) -> None:
    sizes = [dim.size for dim in value.tensor.tensor_shape.dim]
    dtype = values.decode(AttrValue(type=value.tensor.dtype))
    if dtype is None or (isinstance(declared, tf.DType) and dtype != declared):
        raise LoadError("Its value does not have the dtype that it declares.")
    if min(sizes, default=0) < 0 or math.prod(size or 1 for size in sizes) >= 2**60 or len(sizes) > 64:
        raise LoadError(f"Its value has the impossible shape {sizes[:8]}.")
