"""Recognises a tensor that holds the elements of another, each once, in some other arrangement."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from metatf import _tf
from metatf.meta import mt
from metatf.meta.terms.traversal import postorder

RESHAPES = frozenset(["ExpandDims", "Identity", "Reshape", "Squeeze"])


def size_of(tensor: Any) -> int | None:
    """The number of elements, if it is static."""
    dims = tensor.shape.dims
    return None if dims is None or None in dims else math.prod(dims)


def same_size(a: Any, b: Any) -> bool:
    return size_of(a) is not None and size_of(a) == size_of(b)


def reshaped(tensor: Any, dims: tuple[int, ...]) -> Any:
    return tensor if tensor.shape.dims == dims else mt.reshape(tensor, np.array(dims, np.int32))


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Leaves any function being traced, and a version 1 graph too, which `init_scope` alone stays in."""
    with tf.init_scope(), _tf.eager_mode():
        yield


def static_value(tensor: Any) -> np.ndarray | None:
    """The value of a small tensor that is computed from constants and static shapes, else `None`."""
    known = tf.get_static_value(tensor.obj)
    if known is not None:
        return np.asarray(known)

    def is_beyond(op: Any) -> bool:
        if not op.op_def.schema.pure or len(op.dtypes) != 1:
            return True
        # Behind a `Shape` lies the whole model, which there is no need to walk, let alone run.
        return op.dtypes[0].is_floating and op.type != "Const" and op is not tensor.op

    values: dict[int, Any] = {}
    with eagerly():
        for op in postorder([tensor], is_beyond):
            value = tf.get_static_value(op.outputs[0].obj)
            if value is None and op.flat and all(id(t.op) in values for t in op.flat):
                inputs = tf.nest.map_structure(lambda t: mt(values[id(t.op)]), op.inputs)
                value = tf.get_static_value(op.outputs[0].base_operator(*inputs).reify())
            if value is not None:
                values[id(op)] = np.asarray(value)
    return values.get(id(tensor.op))


def rearranges(tensor: Any) -> bool:
    """Whether a tensor is its op's first input, reshaped or transposed."""
    op = tensor.op
    if op.type == "StridedSlice" and same_size(tensor, op.flat[0]):  # `x[..., None]`, but not `x[::-1]`
        strides = static_value(op.flat[3])
        return strides is not None and bool(np.all(strides > 0))
    if op.type == "BroadcastTo":
        return same_size(tensor, op.flat[0])
    return op.type in RESHAPES or op.type in ("Transpose", "EnsureShape", "CheckNumerics")


def source_of(tensor: Any) -> Any:
    """The tensor before all the rearrangements that lead to this one."""
    while rearranges(tensor):
        tensor = tensor.op.flat[0]
    return tensor


@dataclasses.dataclass(frozen=True)
class Layout:
    """The way from a source's shape to another: reshape and transpose for each step, then reshape."""

    source: tuple[int, ...]
    steps: tuple[tuple[tuple[int, ...], np.ndarray], ...]
    target: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any, target: tuple[int, ...]) -> Layout | None:
        """How `tensor`, reshaped to `target`, comes from its source; `None` if that is not static."""
        steps = []
        while rearranges(tensor):
            op, tensor = tensor.op, tensor.op.flat[0]
            if op.type == "Transpose":
                order = static_value(op.flat[1])
                if order is None or size_of(tensor) is None:
                    return None
                order = (order % max(len(order), 1)).astype(np.int32)
                if np.any(np.diff(order) < 0):
                    steps.append((tensor.shape.dims, order))
        return cls(tensor.shape.dims, tuple(reversed(steps)), target)

    def forward(self, tensor: Any) -> Any:
        for dims, order in self.steps:
            tensor = mt.transpose(reshaped(tensor, dims), order)
        return reshaped(tensor, self.target)

    def backward(self, tensor: Any) -> Any:
        for dims, order in reversed(self.steps):
            tensor = reshaped(tensor, tuple(dims[axis] for axis in order))
            tensor = mt.transpose(tensor, np.argsort(order).astype(np.int32))
        return reshaped(tensor, self.source)
