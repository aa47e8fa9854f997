"""Computes tensors of a traced model again, at another state and with some of them replaced."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from metatf.meta import TFlowMetaOp, TFlowMetaTensor, mt
from metatf.probability.models import Dims, Key, Model, key_of, size_of
from metatf.probability.runtime import eagerly

_FROM_SHAPE: dict[str, Callable[[Dims], ArrayLike]] = {
    "OnesLike": np.ones,
    "Rank": len,
    "Shape": np.array,
    "ShapeN": np.array,
    "Size": np.prod,
    "ZerosLike": np.zeros,
}


def reads_only_shapes(op: TFlowMetaOp) -> bool:
    """Whether an op's result follows from static shapes, whatever its inputs hold."""
    return op.type in _FROM_SHAPE and all(size_of(tensor) is not None for tensor in op.flat)


def operands_of(op: TFlowMetaOp) -> Sequence[TFlowMetaTensor]:
    """The inputs whose values an op's result depends on."""
    return () if reads_only_shapes(op) else op.flat


def sources_of(term: TFlowMetaTensor) -> Sequence[TFlowMetaTensor]:
    """The inputs that one result's value depends on. The others of an `IdentityN` serve its gradient."""
    return [term.op.flat[term.value_index]] if term.op.type == "IdentityN" else operands_of(term.op)


def with_inputs(op: TFlowMetaOp, inputs: Sequence[tf.Tensor | np.ndarray]) -> TFlowMetaOp:
    """An op of the same type and attrs over other inputs, which may have other dtypes."""
    nested = tf.nest.pack_sequence_as(op.inputs, [mt(value) for value in inputs])
    result = tf.nest.flatten(getattr(mt, op.type)(*nested, attrs=op.node_def.attr))[0]
    return result.op


class Replay:
    """Adds what a term of `model` needs to the function that is being traced, and gives its tensor.

    With `effects`, control inputs are followed too, so that checks and assignments still run.
    """

    def __init__(self, model: Model, state: Sequence[tf.Tensor | np.ndarray], effects: bool = False) -> None:
        self._effects = effects
        self._captures = {key_of(term): tensor for term, tensor in model.captures}
        self._values: dict[Key, tf.Tensor] = {}
        self._copies: dict[int, TFlowMetaOp] = {}
        self._kept: list[TFlowMetaTensor] = []
        self._variables = {id(variable.handle): variable for variable in model.variables}
        for argument, value in zip(model.arguments, state, strict=False):
            self.bind(argument, value)

    def bind(self, term: TFlowMetaTensor, value: tf.Tensor) -> None:
        """Let `value` stand for `term`, in all that has not been computed yet."""
        self._values[key_of(term)] = value

    def __call__(self, term: TFlowMetaTensor) -> tf.Tensor:
        self._kept.append(term)  # the keys are identities, which only last as long as their terms
        pending: list[TFlowMetaTensor | TFlowMetaOp] = [term]
        while pending:
            if self._has(pending[-1]):
                pending.pop()
            elif missing := [need for need in self._needs(pending[-1]) if not self._has(need)]:
                pending += missing
            else:
                self._compute(pending.pop())
        return self._values[key_of(term)]

    def _has(self, item: TFlowMetaTensor | TFlowMetaOp) -> bool:
        if isinstance(item, TFlowMetaTensor):
            return key_of(item) in self._values
        return id(item) in self._copies or (id(item), 0) in self._values

    def _needs(self, item: TFlowMetaTensor | TFlowMetaOp) -> Sequence[TFlowMetaTensor | TFlowMetaOp]:
        op = item.op if isinstance(item, TFlowMetaTensor) else item
        return [*operands_of(op), *(op.control_inputs if self._effects else ())]

    def _compute(self, item: TFlowMetaTensor | TFlowMetaOp) -> None:
        op = item.op if isinstance(item, TFlowMetaTensor) else item
        for output, value in zip(op.outputs, self._outputs(op), strict=True):
            self._values.setdefault(key_of(output), value)

    def _outputs(self, op: TFlowMetaOp) -> list[tf.Tensor]:
        if (id(op), 0) in self._captures:
            return [self._captured(self._captures[id(op), 0])]
        if reads_only_shapes(op):
            pairs = zip(op.flat, op.outputs, strict=True)
            return [tf.constant(_FROM_SHAPE[op.type](t.shape.dims), out.dtype) for t, out in pairs]
        return self._run(op, [self._values[key_of(tensor)] for tensor in op.flat])

    def _captured(self, tensor: tf.Tensor) -> tf.Tensor:
        if id(tensor) in self._variables:
            self._variables[id(tensor)].value()  # a tape watches only the variables that it sees read
        return tf.identity(tensor)

    def _run(self, op: TFlowMetaOp, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        waits = [self._copies[id(c)] for c in op.control_inputs if self._effects and id(c) in self._copies]
        nested = tf.nest.pack_sequence_as(op.inputs, [mt(value) for value in inputs])
        # A name such as "PartitionedCall/Identity" would clash with what TensorFlow inlines from a new call.
        node_def = op.node_def.replace(name=op.type)
        copy = self._copies[id(op)] = TFlowMetaOp(op.op_def, node_def, nested, control_inputs=waits)
        copy.reify()
        results = [output.reify() for output in copy.outputs]
        for result, output in zip(results, op.outputs, strict=True):
            if result.shape.rank is None or not result.shape.is_fully_defined():
                result.set_shape(output.shape.dims)
        return results


def replayed(
    model: Model, outputs: slice, effects: bool = False
) -> Callable[[list[tf.Tensor]], list[tf.Tensor]]:
    """Some outputs of a model, as a function of a state."""
    return lambda state: list(map(Replay(model, state, effects), model.outputs[outputs]))


class Evaluation(Replay):
    """Gives the value of a term of `model` now, as an array. Floats are computed in double precision."""

    def __init__(self, model: Model, state: Sequence[np.ndarray] = ()) -> None:
        with eagerly():
            super().__init__(model, state)

    def bind(self, term: TFlowMetaTensor, value: tf.Tensor | np.ndarray) -> None:
        with eagerly():
            super().bind(term, _widened(tf.convert_to_tensor(value)))

    def __call__(self, term: TFlowMetaTensor) -> np.ndarray:
        with eagerly():
            return np.asarray(super().__call__(term))

    def _needs(self, item: TFlowMetaTensor | TFlowMetaOp) -> Sequence[TFlowMetaTensor]:
        return sources_of(item) if isinstance(item, TFlowMetaTensor) else operands_of(item)

    def _compute(self, item: TFlowMetaTensor | TFlowMetaOp) -> None:
        if isinstance(item, TFlowMetaTensor) and (item.op.type == "IdentityN" or _casts_a_float(item)):
            self._values[key_of(item)] = self._values[key_of(sources_of(item)[0])]
        else:
            super()._compute(item)

    def _outputs(self, op: TFlowMetaOp) -> list[tf.Tensor]:
        return [_widened(value) for value in super()._outputs(op)]

    def _run(self, op: TFlowMetaOp, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        if inputs and op.op_def.schema.pure and not op.node_def.callees() and op.type not in _OWN_PRECISION:
            return [output.reify() for output in with_inputs(op, inputs).outputs]
        narrowed = [
            tf.cast(v, t.dtype) if t.dtype.is_floating else v for v, t in zip(inputs, op.flat, strict=True)
        ]
        return super()._run(op, narrowed)


_OWN_PRECISION = frozenset(["Bitcast", "Cast", "Complex", "IRFFT", "NextAfter", "RFFT"])
"""Ops with an attr that fixes the precision of their input."""


def _casts_a_float(term: TFlowMetaTensor) -> bool:
    return term.op.type == "Cast" and term.dtype.is_floating and term.op.flat[0].dtype.is_floating


def _widened(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float64) if tensor.dtype.is_floating else tensor
