"""Computes tensors of a traced model again, at another state and with some of them replaced."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from metatf import extend
from metatf.extend import Family, Op, Tensor, Value, dims_of, eagerly, identity_of, postorder, value_of
from metatf.meta import mt
from metatf.probability.analysis.models import Model

_OWN_PRECISION = frozenset(["Bitcast", "Cast", "Complex", "IRFFT", "NextAfter", "RFFT"])
"""Ops with an attr that fixes the precision of their input."""


def reads_only_shapes(op: Op) -> bool:
    """Whether an op's results follow from static shapes, whatever its inputs hold."""
    return Family.of(op.type).reads_only_shapes and all(value_of(output) is not None for output in op.outputs)


def sources_of(term: Tensor) -> Sequence[Tensor]:
    """The inputs that a tensor's value depends on. The other inputs of an `IdentityN` serve its gradient."""
    if term.op.type == "IdentityN":
        return [term.op.flat[term.value_index]]
    return () if reads_only_shapes(term.op) else term.op.flat


def applied(op: Op, inputs: Sequence[Tensor | np.ndarray]) -> Op:
    """A new op of the same type and attrs over other terms or arrays, which may have other dtypes."""
    return extend.retyped(op, tuple(map(mt, inputs)), ())


def in_precision(term: Tensor, dtype: tf.DType) -> Tensor:
    """A float cast to `dtype`. Any other tensor comes back as it is."""
    return mt.Cast(term, DstT=dtype) if term.dtype.is_floating and term.dtype != dtype else term


class Replay:
    """Called with a term of `model`, it builds a copy in the function being traced, and gives that tensor.

    With `effects`, control inputs are copied too, so that checks and assignments still run. Unlike `rebuilt`,
    it copies every op, since all move to another graph, and its calls share their copies.
    """

    def __init__(self, model: Model, state: Sequence[tf.Tensor | np.ndarray], effects: bool = False) -> None:
        self._model, self._effects = model, effects
        self._captures = {id(term.op): tensor for term, tensor in model.captures}
        self._copies: dict[Hashable, Any] = {}
        """What stands for each tensor and op, by identity."""
        self._skipped: list[Op] = []
        """The control inputs of the ops that were replaced by their static values."""
        for argument, value in zip(model.arguments, state, strict=False):
            self.bind(argument, value)

    def bind(self, term: Tensor, value: tf.Tensor | np.ndarray) -> None:
        """Let `value` stand for `term` in all that has not been copied yet."""
        self._copies[identity_of(term)] = mt(value)

    def __call__(self, term: Tensor) -> tf.Tensor:
        result = self._build(term)
        result.set_shape(dims_of(term))  # a copy that `retyped` made has only the shape that inference finds
        while self._effects and self._skipped:
            self._build(self._skipped.pop())
        return result

    def _build(self, root: Value) -> Any:
        for op in postorder([root], self._has_values):
            for old, new in zip(op.outputs, self._copy(op), strict=True):
                self._copies.setdefault(identity_of(old), new)
        copy = self._copies.get(identity_of(root))
        return None if copy is None else copy.reify()

    def _has_values(self, op: Op) -> bool:
        """Whether an op needs no copy. Captured tensors and static shapes are bound as they are met."""
        if all(identity_of(value) in self._copies for value in op.outputs or [op]):
            return True
        if id(op) in self._captures:
            self.bind(op.outputs[0], self._captured(self._captures[id(op)]))
        elif reads_only_shapes(op):
            self._skipped += op.control_inputs
            for output in op.outputs:
                self.bind(output, value_of(output))
        else:
            return False
        return True

    def _captured(self, tensor: tf.Tensor) -> tf.Tensor:
        for variable in self._model.function.variables:  # type: ignore[union-attr]
            if variable.handle is tensor:
                variable.value()  # a tape watches only the variables that it sees read
        return tf.identity(tensor)

    def _copy(self, op: Op) -> Sequence[Tensor]:
        controls = map(identity_of, op.control_inputs if self._effects else ())
        waits = tuple(self._copies[key] for key in controls if key in self._copies)
        inputs = tuple(self._copies[identity_of(tensor)] for tensor in op.flat)
        # A name such as "PartitionedCall/Identity" would clash with what TensorFlow inlines from a new call.
        renamed = extend.with_node(op, op.node_def.replace(name=op.type))
        # `with_inputs` keeps the original's shapes, but would leave a custom gradient reading the old graph.
        remake = extend.retyped if op.node_def.attr.custom_gradient else extend.with_inputs
        copy = self._copies[identity_of(op)] = remake(renamed, inputs, waits)
        return copy.outputs


class Evaluation(Replay):
    """Called with a term of `model`, it gives its value now. Floats are computed in double precision."""

    def bind(self, term: Tensor, value: tf.Tensor | np.ndarray) -> None:
        super().bind(term, in_precision(mt(value), tf.float64))

    def __call__(self, term: Tensor) -> np.ndarray:
        with eagerly():
            return np.asarray(super().__call__(term))

    def _captured(self, tensor: tf.Tensor) -> tf.Tensor:
        return tensor

    def _copy(self, op: Op) -> Sequence[Tensor]:
        self._copies[identity_of(op)] = op  # it keeps the op, and so its identity, alive
        inputs = [self._copies[identity_of(tensor)] for tensor in op.flat]
        casts_a_float = op.type == "Cast" and all(t.dtype.is_floating for t in (*op.flat, *op.outputs))
        if op.type == "IdentityN" or casts_a_float:
            return inputs
        if not op.op_def.schema.pure or op.node_def.callees() or op.type in _OWN_PRECISION:
            inputs = [in_precision(new, old.dtype) for new, old in zip(inputs, op.flat, strict=True)]
        return [in_precision(output, tf.float64) for output in applied(op, inputs).outputs]
