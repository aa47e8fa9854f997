"""Traces a log-probability to one graph of terms."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from metatf.errors import TargetError
from metatf.extend import Tensor, bodies_of, dims_of
from metatf.graph import inline
from metatf.meta import mt

Shape = tuple[int, ...]
StateFunction = Callable[[list[tf.Tensor]], list[tf.Tensor]]


class Ineligible(Exception):
    """An argument cannot be transformed. The message says why, and calls the argument "it"."""


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A traced function of a state. The first of its `outputs` is the log-probability."""

    outputs: tuple[Tensor, ...]
    arguments: tuple[Tensor, ...] = ()
    captures: tuple[tuple[Tensor, tf.Tensor], ...] = ()
    """Each input that stands for a tensor of the closure, and that tensor."""
    function: tf.types.experimental.ConcreteFunction | None = None
    """The trace. It owns the variables, and the functions that branches and loops call."""
    names: tuple[str, ...] = ()
    examples: tuple[tf.Tensor | tf.TensorSpec, ...] = ()
    """The user's name for each argument, and example of it."""

    @property
    def total(self) -> Tensor:
        return self.outputs[0]

    @property
    def can_run_now(self) -> bool:
        """Whether every captured tensor has a value, rather than belonging to an outer graph."""
        return not any(tf.is_symbolic_tensor(tensor) for _, tensor in self.captures)

    @functools.cached_property
    def has_custom_gradient(self) -> bool:
        bodies = bodies_of(list(self.outputs)) if self.outputs else ()
        return any(op.node_def.attr.custom_gradient for body in bodies for op in body.ops)

    @functools.cached_property
    def specs(self) -> list[tf.TensorSpec]:
        return [tf.TensorSpec(dims_of(argument), argument.dtype) for argument in self.arguments]

    @functools.cached_property
    def chains(self) -> tf.TensorShape:
        """The shape of the chains. As in `tfp.mcmc`, that is the shape of the log-probability."""
        return tf.TensorShape(dims_of(self.total))

    def chain_rank(self, position: int) -> int:
        """How many dimensions of an argument are chains: none, if all chains share the argument."""
        rank = self.chains.rank or 0
        return rank if self.specs[position].shape[:rank] == self.chains else 0

    def event(self, position: int) -> tf.TensorShape:
        """The shape of an argument in one chain."""
        return self.specs[position].shape[self.chain_rank(position) :]

    def derived(self, outputs: StateFunction) -> Model:
        """The trace of another function of the same state."""
        specs = [tf.TensorSpec(dims_of(each), each.dtype, each.op.name) for each in self.arguments]
        return dataclasses.replace(_traced(outputs, specs), names=self.names, examples=self.examples)

    def giving(self, outputs: Sequence[Tensor]) -> Model:
        """The same trace with other outputs."""
        return dataclasses.replace(self, outputs=tuple(outputs))


def trace(log_prob: Callable[..., tf.Tensor], specs: Sequence[tf.TensorSpec]) -> Model:
    """The trace of a function that a user wrote, with the functions that it calls inlined."""

    def outputs(state: list[tf.Tensor]) -> list[tf.Tensor]:
        total = log_prob(*state)
        if isinstance(total, Mapping):
            raise TargetError("The log-probability returns a dict that is not one tensor. Add its terms up.")
        if not (isinstance(total, tf.Tensor) and total.dtype.is_floating):
            found = total.dtype.name if isinstance(total, tf.Tensor) else type(total).__name__
            raise TargetError(f"The log-probability must return one floating-point tensor, not {found}.")
        return [total]

    return _traced(outputs, specs, inlines=True)


def _traced(outputs: StateFunction, specs: Sequence[tf.TensorSpec], inlines: bool = False) -> Model:
    function = tf.function(lambda *state: outputs(list(state)), autograph=False).get_concrete_function(*specs)
    function = inline(function, compiled=True) if inlines else function
    inputs = tuple(map(mt, function.inputs))
    captures = tuple(zip(inputs[len(specs) :], function.captured_inputs, strict=True))
    return Model(tuple(map(mt, function.outputs)), inputs[: len(specs)], captures, function)


def static_size(term: Tensor) -> int | None:
    """The number of elements, if it is static."""
    dims = dims_of(term)
    return None if dims is None or None in dims else math.prod(dims)  # type: ignore[arg-type]


def static_shape(term: Tensor) -> Shape:
    """The shape of a tensor, which has to be static for its argument to be transformed."""
    if static_size(term) is None:
        raise Ineligible("the shape of its density is not known until it runs")
    return term.shape.dims
