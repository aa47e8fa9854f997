"""Copies of a small graph: in a wider dtype, or with less known about the shapes of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from metatf.meta.terms.attrs import SHAPE_HINT
from metatf.meta.terms.core import Op, Tensor, make_op, make_tensor, op_of
from metatf.meta.terms.rebuilding import rebuilt
from metatf.meta.terms.traversal import postorder
from metatf.meta.terms.types import Attr
from metatf.verification.comparison import epsilon


def with_shapes(outputs: Sequence[Tensor], shapes: Mapping[str, Sequence[int | None] | None]) -> list[Tensor]:
    """A copy in which the named placeholders have other static shapes."""
    return _copied(
        outputs, lambda op: {"shape": tf.TensorShape(shapes[op.name])} if op.name in shapes else {}
    )


def widened_to(
    wide: tf.DType, outputs: Sequence[Tensor], rng: np.random.Generator | None = None
) -> list[Tensor] | None:
    """A copy with the dtype `wide` for float32 and for the outputs' own; `None` if it has state or calls.

    With `rng`, each fraction among the constants moves by as much as it may have been rounded.
    """
    schemas = [op.op_def.schema for op in postorder(outputs) if op.type != "Placeholder"]
    if any(schema.may_call or not schema.pure or schema.name == "Bitcast" for schema in schemas):
        return None
    wider = {tf.float32: tf.float64, tf.complex64: tf.complex128} if wide == tf.float64 else {}
    wider |= {tensor.dtype: wide for tensor in outputs if tensor.dtype.is_floating}

    def widened(value: Attr) -> Attr:
        if isinstance(value, np.ndarray):
            dtype = tf.as_dtype(value.dtype)
            copy = value.astype(wider.get(dtype, dtype).as_numpy_dtype)
            if rng is None or not dtype.is_floating:
                return copy
            moved = copy * (1 + epsilon(value) / 2 * rng.choice([-1, 1], value.shape))
            return np.where(copy == np.round(copy), copy, moved).astype(copy.dtype)
        if isinstance(value, tuple):
            return type(value)(map(widened, value))
        return wider.get(value, value) if isinstance(value, tf.DType) else value

    return _copied(outputs, lambda op: {key: widened(value) for key, value in op.node_def.attr.items()})


def _copied(outputs: Sequence[Tensor], changes: Callable[[Op], dict[str, Attr]]) -> list[Tensor]:
    """A copy with other attrs, which has forgotten the shapes that the original recorded."""

    def changed(op: Op) -> Op:
        node_def = op.node_def.replace(attr=op.node_def.attr.updated({**changes(op), SHAPE_HINT: None}))
        return make_op(op.op_def, node_def, op.flat, op.control_inputs)

    return [
        make_tensor(op_of(new), old.value_index)
        for old, new in zip(outputs, rebuilt(outputs, change=changed), strict=True)
    ]
