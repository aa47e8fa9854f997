"""What one op costs: in FLOPs, as one op, in seconds on this machine, or as the user's function says."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import time
from collections.abc import Callable, Hashable, Iterable

import numpy as np
import tensorflow as tf

from metatf._tf import eager_mode
from metatf.errors import TargetError
from metatf.meta.convert import eager
from metatf.meta.facts import facts_of
from metatf.meta.terms import Op, Tensor
from metatf.ops.families import Convolution, DiagonalPart, Family, Gather, ShapeReader, Slice, op_flops
from metatf.search.example_shapes import ExampleShapes

CostName = str | Callable[[Op], float]

_VIEWS = (Family.where(keeps_order=True) - {"CheckNumerics", "Snapshot"}) | ShapeReader.types
_READ_IN_PART = Slice.types | Gather.types | DiagonalPart.types
_FUSING_LAYERS = Convolution.types | {"MatMul"}
_FUSED_ACTIVATIONS = frozenset(["Elu", "LeakyRelu", "Relu", "Relu6"])
_DISPATCH_SECONDS = 2e-6
_FLOPS_PER_SECOND, _BYTES_PER_SECOND = 1e11, 3e10
"""Optimistic rates. An underestimated op is chosen and then measured; an overestimated one never is."""
_FOLDED_BYTES = 10 * 2**20
"""TensorFlow computes a constant of up to this size once, before it runs a graph."""
_LONGEST_SECONDS, _MOST_BYTES = 0.1, 2**29
"""An op that is estimated to take more than this is not run."""
_RUNS, _SECONDS_PER_OP = 7, 0.02
_SUSPECT_FACTOR, _SECONDS_PER_SUSPECT_OP = 10, 0.25
"""An op that takes this many times its estimate may have been interrupted, so it gets more time."""

_measured: dict[Hashable, float] = {}
"""The seconds that each op has taken in this process, by its attrs and its operands."""


@dataclasses.dataclass(frozen=True)
class Cost:
    """A cost that `function` computes exactly from an op's term."""

    examples: ExampleShapes
    function: Callable[[Op], float]

    is_exact = True
    margin = 1e-9
    """By what fraction a form has to be cheaper to count as a gain."""

    def __call__(self, op: Op) -> float:
        cost = self.function(op)
        if not isinstance(cost, numbers.Real) or not cost >= 0:
            raise TargetError(
                f"A cost is a number, 0 or more, but the function gave {cost!r} for a {op.type}."
            )
        return min(float(cost), 1e30)

    def estimate(self, op: Op) -> float:
        """The cost of an op before any measurement. The time budget is divided in proportion to it."""
        return self(op)

    def refine(self, ops: Iterable[Op], deadline: float) -> bool:
        """Replace estimates for these ops by measurements. Returns whether any op was measured."""
        return False


class Time(Cost):
    """Seconds. Most ops of an e-graph are never chosen, so each has an estimate until `refine` runs it.

    `function` counts the FLOPs on which that estimate rests.
    """

    is_exact = False
    margin = 0.02

    def __call__(self, op: Op) -> float:
        if self._is_free(op):
            return 0.0
        return _measured.get(self._key(op)) or self._estimate(op)

    def estimate(self, op: Op) -> float:
        return 0.0 if self._is_free(op) else self._estimate(op)

    def _is_free(self, op: Op) -> bool:
        is_constant = all(facts_of(tensor).constant is not None for tensor in op.outputs)
        return not op.flat or _is_fused(op) or (is_constant and self._bytes(op.outputs) <= _FOLDED_BYTES)

    def _bytes(self, tensors: Iterable[Tensor]) -> int:
        return sum(math.prod(self.examples.shape(it)) * (it.dtype or tf.float32).size for it in tensors)

    def _estimate(self, op: Op) -> float:
        if op.type in _VIEWS:
            return _DISPATCH_SECONDS
        moved = self._bytes(op.outputs) + self._bytes(op.outputs if op.type in _READ_IN_PART else op.flat)
        return _DISPATCH_SECONDS + self.function(op) / _FLOPS_PER_SECOND + moved / _BYTES_PER_SECOND

    def _key(self, op: Op) -> Hashable:
        operands = tuple((self.examples.shape(it), self.examples.facts(it).elements) for it in op.flat)
        return op.type, op.node_def.attr.essential(), operands

    def refine(self, ops: Iterable[Op], deadline: float) -> bool:
        count = len(_measured)
        for op in sorted(ops, key=self._estimate, reverse=True):
            if not (op.type in _VIEWS or self._is_free(op) or self._key(op) in _measured):
                if time.monotonic() > deadline:
                    break
                _measured[self._key(op)] = self._measure(op)
        return len(_measured) > count

    def _measure(self, op: Op) -> float:
        estimate = self._estimate(op)
        is_plain = all(
            it.dtype is not None and it.dtype.is_numpy_compatible and it.dtype != tf.string for it in op.flat
        )
        if not is_plain or estimate > _LONGEST_SECONDS or self._bytes([*op.flat, *op.outputs]) > _MOST_BYTES:
            return estimate
        with eager_mode():
            operands = list(map(self._sample, op.flat))
            try:
                seconds = _least_seconds(lambda: eager.execute(op.node_def.attr, operands), estimate)
            except (tf.errors.OpError, ValueError, TypeError):  # the op may reject made-up operands
                return estimate
            # Subtract the overhead of an eager call, which a graph does not have.
            call = _least_seconds(lambda: tf.raw_ops.Identity(input=operands[0]), _DISPATCH_SECONDS)
        return max(seconds - call, estimate / 4, _DISPATCH_SECONDS)

    def _sample(self, tensor: Tensor) -> tf.Tensor:
        facts, shape = self.examples.facts(tensor), self.examples.shape(tensor)
        value = None if tensor.dtype.is_floating else facts.value()
        if value is not None:
            return tf.constant(value)
        if facts.elements is not None and all(isinstance(element, int) for element in facts.elements):
            return tf.constant(np.array(facts.elements).reshape(shape), facts.dtype)
        return tf.fill(shape, tf.cast(0.5, facts.dtype))  # an integer index becomes 0, which is in range


def _is_fused(op: Op) -> bool:
    """Whether TensorFlow runs a bias or an activation inside the kernel of the layer before it, for free."""
    if op.type in _FUSED_ACTIVATIONS:
        op = op.flat[0].op
    return op.type == "BiasAdd" and op.flat[0].op.type in _FUSING_LAYERS


def _least_seconds(run: Callable[[], object], estimate: float) -> float:
    """The shortest of a few runs, which is the one that other work on the machine disturbed least."""
    times: list[float] = []
    for _ in range(_RUNS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
        is_suspect = min(times) > estimate * _SUSPECT_FACTOR
        if len(times) > 1 and sum(times) > (_SECONDS_PER_SUSPECT_OP if is_suspect else _SECONDS_PER_OP):
            break
    return min(times)


def _flops(examples: ExampleShapes, op: Op) -> int:
    """The FLOPs of an op on the example shapes. An op without a formula counts one for each element."""
    inputs, outputs = (list(map(examples.shape, tensors)) for tensors in (op.flat, op.outputs))
    try:
        count = op_flops(op.type, op.node_def.attr, inputs, outputs)
    except (IndexError, ValueError):  # a guessed rank does not suit the op
        count = None
    return sum(map(math.prod, outputs)) if count is None else count


def cost_named(cost: CostName, examples: ExampleShapes) -> Cost:
    """The cost that `cost=` asks for."""
    if callable(cost):
        return Cost(examples, cost)
    if cost == "ops":
        return Cost(examples, lambda op: op.type != "Const")
    if not isinstance(cost, str) or cost not in ("time", "flops"):
        raise TargetError(f"cost is 'time', 'flops', 'ops' or a function of an op's term, not {cost!r}.")
    return (Time if cost == "time" else Cost)(examples, functools.partial(_flops, examples))
