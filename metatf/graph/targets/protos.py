"""Small tools for protocol buffers."""

from __future__ import annotations

from collections.abc import Callable, MutableSequence
from typing import TypeAlias, TypeVar

import numpy as np
import tensorflow as tf
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.tensor_pb2 import TensorProto

from metatf.ops import values

SomeMessage = TypeVar("SomeMessage", bound=Message)

Item = TypeVar("Item")
Chunk: TypeAlias = bytes | memoryview
"""A piece of a serialized message. A weight is a view of its array."""


def copy_without(message: SomeMessage, *skipped: str) -> SomeMessage:
    """A copy of `message` that never copies the `skipped` fields, which may be large."""
    if not skipped or len(UnknownFieldSet(message)):  # fields of a newer TensorFlow only survive a whole copy
        copy = type(message)()
        copy.CopyFrom(message)
        for name in skipped:
            copy.ClearField(name)
        return copy
    return type(message)(**{f.name: value for f, value in message.ListFields() if f.name not in skipped})


def remove_where(items: MutableSequence[Item], is_unwanted: Callable[[Item], object]) -> None:
    """Remove some items of a repeated field, in place."""
    for position in reversed([at for at, item in enumerate(items) if is_unwanted(item)]):
        del items[position]


def field(number: int, *chunks: Chunk) -> list[Chunk]:
    """A length-delimited field, as pieces to write one after another, so that weights are not joined."""
    size = sum(map(len, chunks))
    header = bytearray([number << 3 | 2])
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return [bytes([*header, size]), *chunks]


def serialized(message: Message) -> bytes:
    """The message's bytes, the same in every run. By default, maps are written in any order."""
    return message.SerializeToString(deterministic=True)


def tensor_attr_chunks(value: AttrValue | np.ndarray) -> list[Chunk]:
    """A serialized tensor attr. An array is not copied, and the content of a message only once."""
    content: Chunk
    if isinstance(value, np.ndarray):
        if not values.is_stored_as_bytes(value):
            return tensor_attr_chunks(values.encode(value, "tensor"))
        content = np.ascontiguousarray(value).data.cast("B")
        shape = tf.TensorShape(value.shape).as_proto()
        rest = TensorProto(dtype=tf.as_dtype(value.dtype).as_datatype_enum, tensor_shape=shape)
    else:
        tensor, content = value.tensor, value.tensor.tensor_content
        if not content:
            return [serialized(value)]
        rest = TensorProto(
            dtype=tensor.dtype, tensor_shape=tensor.tensor_shape, version_number=tensor.version_number
        )
    tensor_field = AttrValue.TENSOR_FIELD_NUMBER
    return field(tensor_field, serialized(rest), *field(TensorProto.TENSOR_CONTENT_FIELD_NUMBER, content))
