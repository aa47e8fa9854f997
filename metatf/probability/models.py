"""Traces a log-probability to one graph of terms."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from metatf.errors import TargetError
from metatf.graph.surgery.inlining import inlined
from metatf.meta import TFlowMetaTensor, mt

Dims = tuple[int, ...]
Key = tuple[int, int]


class Refusal(Exception):
    """Says why an argument has to stay as it is."""


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A traced function of a state. The first of its `outputs` is the log-probability."""

    outputs: tuple[TFlowMetaTensor, ...]
    arguments: tuple[TFlowMetaTensor, ...] = ()
    captures: tuple[tuple[TFlowMetaTensor, tf.Tensor], ...] = ()
    """Each input that stands for a tensor of the closure, and that tensor."""
    variables: tuple[tf.Variable, ...] = ()
    function: tf.types.experimental.ConcreteFunction | None = None
    """It owns the functions that branches and loops call."""

    @property
    def total(self) -> TFlowMetaTensor:
        return self.outputs[0]

    def only_total(self) -> Model:
        return dataclasses.replace(self, outputs=self.outputs[:1])

    @property
    def can_run_now(self) -> bool:
        """Whether all that it closes over has a value, rather than belonging to a graph."""
        return not any(tf.is_symbolic_tensor(tensor) for _, tensor in self.captures)

    @property
    def specs(self) -> list[tf.TensorSpec]:
        return [tf.TensorSpec(argument.shape.dims, argument.dtype) for argument in self.arguments]


def trace(log_prob: Callable[..., tf.Tensor], specs: Sequence[tf.TensorSpec]) -> Model:
    """A function that a user wrote, with the functions that it calls opened."""

    def outputs(state: list[tf.Tensor]) -> list[tf.Tensor]:
        total = log_prob(*state)
        if isinstance(total, Mapping):
            raise TargetError("The log-probability returns a dict that is not one tensor. Add its terms up.")
        if not (isinstance(total, tf.Tensor) and total.dtype.is_floating):
            found = total.dtype.name if isinstance(total, tf.Tensor) else type(total).__name__
            raise TargetError(f"The log-probability must return one floating-point tensor, not {found}.")
        return [total]

    return _model_of(inlined(_concrete(outputs, specs)), len(specs))


def derive(outputs: Callable[[list[tf.Tensor]], list[tf.Tensor]], original: Model) -> Model:
    """A function that this package wrote, of the same state as `original`."""
    named = zip(original.specs, original.arguments, strict=True)
    specs = [tf.TensorSpec(spec.shape, spec.dtype, argument.op.name) for spec, argument in named]
    return _model_of(_concrete(outputs, specs), len(specs))


def _concrete(
    outputs: Callable[[list[tf.Tensor]], list[tf.Tensor]], specs: Sequence[tf.TensorSpec]
) -> tf.types.experimental.ConcreteFunction:
    return tf.function(lambda *state: outputs(list(state)), autograph=False).get_concrete_function(*specs)


def _model_of(function: tf.types.experimental.ConcreteFunction, count: int) -> Model:
    inputs = tuple(map(mt, function.inputs))
    captures = tuple(zip(inputs[count:], function.captured_inputs, strict=True))
    outputs = tuple(map(mt, function.outputs))
    return Model(outputs, inputs[:count], captures, tuple(function.variables), function)


def key_of(term: TFlowMetaTensor) -> Key:
    """The identity of a tensor. Comparing the terms themselves would compare whole graphs."""
    return id(term.op), term.value_index


def place_of(term: TFlowMetaTensor) -> str:
    """An op for a message: its type, and the end of its name, since TFP's scopes run to whole lines."""
    return f"{term.op.type} at {'/'.join(term.op.name.split('/')[-3:])!r}"


def size_of(term: TFlowMetaTensor) -> int | None:
    """The number of elements, if it is static."""
    dims = term.shape.dims
    return None if dims is None or None in dims else math.prod(dims)


def count_of(term: TFlowMetaTensor) -> int:
    """The number of elements of a tensor that needs a static shape."""
    return math.prod(dims_of(term))


def dims_of(term: TFlowMetaTensor) -> Dims:
    """The static shape of a tensor that needs one."""
    if size_of(term) is None:
        raise Refusal("the shape of its density is not known until it runs")
    return tuple(term.shape.dims)
