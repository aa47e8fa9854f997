"""Small tools for protocol buffers."""

from __future__ import annotations

from typing import Any, TypeVar

from google.protobuf.unknown_fields import UnknownFieldSet

M = TypeVar("M")


def copy_without(message: M, *skipped: str) -> M:
    """A copy of `message` that never copies the `skipped` fields, which may be large."""
    source: Any = message
    if not skipped or len(UnknownFieldSet(source)):  # fields of a newer TensorFlow only survive a whole copy
        copy = type(source)()
        copy.CopyFrom(source)
        for name in skipped:
            copy.ClearField(name)
        return copy
    return type(source)(**{f.name: value for f, value in source.ListFields() if f.name not in skipped})


def field(number: int, *chunks: bytes) -> list[bytes]:
    """A length-delimited field, as pieces to write one after another, so that weights are not joined."""
    size = sum(map(len, chunks))
    header = bytearray([number << 3 | 2])
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return [bytes([*header, size]), *chunks]


def serialized(message: Any) -> bytes:
    """The same bytes in every run. Maps are otherwise written in any order."""
    return message.SerializeToString(deterministic=True)
