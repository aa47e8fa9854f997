"""Walks through one run of a model with shapes in place of values, and counts each op's work and weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import tensorflow as tf

from metatf.graph.program.state import resource_of
from metatf.meta.convert import called_function
from metatf.meta.facts import Dims, Facts, Symbolic, infer
from metatf.meta.facts.inference import output_of
from metatf.meta.terms import Op, Tensor, Value, dims_in, loops, postorder
from metatf.ops import traits
from metatf.ops.examples import Shape
from metatf.ops.families import Family, Transpose, op_flops

_PASS_THROUGH = (
    Family.where(keeps_order=True)
    | Transpose.types
    | traits.FLOW
    | {"BroadcastTo", "Cast", "Dequantize", "ReadVariableOp"}
)
"""A weight counts for the first op that reads it, other than these."""
_MAX_CALL_DEPTH = 32
_MAX_OPS = 200_000
"""How many ops are walked through before loops and calls are no longer entered."""


@dataclasses.dataclass(eq=False)
class Weight:
    """A variable, or a constant array of the kind that freezing makes of one."""

    dtype: tf.DType
    dims: Dims

    @property
    def size(self) -> int:
        return tf.TensorShape(self.dims).num_elements() or 0


@dataclasses.dataclass(frozen=True)
class OpRun:
    """One run of one op."""

    op: Op
    scope: tuple[str, ...]
    flops: int | None
    """`None` if they cannot be counted."""
    weights: Sequence[Weight] = ()


@dataclasses.dataclass(frozen=True)
class _Abstract:
    """What is known of one tensor without its value, and the weight that it is a view of, if any."""

    facts: Facts
    weight: Weight | None = None


class CostCounter:
    """An abstract run of one model. `captured` has the weights behind its placeholders, by name."""

    def __init__(self, results: Sequence[Value], captured: Mapping[str, Weight]) -> None:
        self.work: list[OpRun] = []
        self.has_open_sizes = False
        self._captured_weights = captured
        self._variables: dict[Hashable, Weight] = {}
        self._constants: dict[int, Weight] = {}
        self._ops_left = _MAX_OPS
        self._depth = 0
        tensors = [root for root in results if not isinstance(root, Op)]
        # A weight that is itself a result has no reader to count for.
        for root, known in zip(tensors, self._walk(results, {}, ()), strict=True):
            self.work += [OpRun(root.op, (), 0, [known.weight])] if known.weight else []

    def _walk(
        self, roots: Sequence[Value], known: dict[int, list[_Abstract]], outer: tuple[str, ...]
    ) -> list[_Abstract]:
        """Count the ops behind `roots`, and return what is known of the roots that are tensors."""

        def of(tensor: Tensor) -> _Abstract:
            outputs, index = known[id(tensor.op)], tensor.value_index
            facts = output_of(tuple(each.facts for each in outputs), tensor)
            return _Abstract(facts, outputs[index].weight if index < len(outputs) else None)

        for op in postorder(roots, lambda op: id(op) in known):
            self._ops_left -= 1
            scope = (*outer, *(op.name or "").split("/")[:-1])
            inputs = list(map(of, op.flat))
            run = self._run_functions if op.op_def.schema.may_call else self._run
            known[id(op)] = [] if op.type in loops.MARKERS else run(op, inputs, scope)
        return [of(root) for root in roots if not isinstance(root, Op)]

    def _run(self, op: Op, inputs: Sequence[_Abstract], scope: tuple[str, ...]) -> list[_Abstract]:
        outputs = infer(op, [each.facts for each in inputs])
        if op.type in traits.INPUTS and not op.flat:
            variable = self._captured_weights[op.name].dims if op.name in self._captured_weights else None
            outputs = tuple(Facts(f.dtype, self._fixed(f) or f.shape, variable=variable) for f in outputs)
        shapes = [self._fixed(each.facts) for each in inputs], list(map(self._fixed, outputs))
        # A version 1 loop is walked through once, however often it runs.
        flops = None if op.type == "LoopCond" else op_flops(op.type, op.node_def.attr, *shapes)
        weights = [each.weight for each in inputs if each.weight]
        if op.type in _PASS_THROUGH:
            self.work.append(OpRun(op, scope, flops))
            weight = inputs[0].weight if inputs else None
            if op.type == "ReadVariableOp" and weight is None and outputs:  # a variable that is an argument
                weight = self._variables.setdefault(
                    inputs[0].facts, Weight(outputs[0].dtype, outputs[0].dims)
                )
            return [_Abstract(facts, weight) for facts in outputs]
        self.work.append(OpRun(op, scope, flops, weights))
        return [_Abstract(facts, self._weight(op, facts)) for facts in outputs]

    def _fixed(self, facts: Facts) -> Shape | None:
        """The shape, with 1 for each open size."""
        if facts.sizes is None:
            return None
        self.has_open_sizes |= any(isinstance(size, Symbolic) for size in facts.sizes)
        return tuple(size.coefficient if isinstance(size, Symbolic) else size for size in facts.sizes)

    def _weight(self, op: Op, facts: Facts) -> Weight | None:
        attr = op.node_def.attr
        if op.type in traits.VARIABLES:
            return self._variables.setdefault(resource_of(op), Weight(attr["dtype"], dims_in(attr["shape"])))
        if op.type == "Const" and facts.dims and holds_weights(facts.dtype):
            return self._constants.setdefault(id(op), Weight(facts.dtype, facts.dims))
        return self._captured_weights.get(op.name) if op.type in traits.INPUTS and not self._depth else None

    def _run_functions(self, op: Op, inputs: Sequence[_Abstract], scope: tuple[str, ...]) -> list[_Abstract]:
        names, results = op.node_def.callees(), None
        if op.type in traits.LOOPS:
            results = self._loop(op, inputs, scope)
        elif op.type in traits.CONDITIONALS:
            results = self._conditional(op, inputs, scope)
        elif op.type in traits.CALLS or names == [op.type]:
            results = self._call(op, names[0], inputs, scope)
        if results is None:
            self.work.append(OpRun(op, scope, None, [each.weight for each in inputs if each.weight]))
            return list(map(_Abstract, infer(op, [each.facts for each in inputs])))
        return results

    def _call(
        self, op: Op, name: str, arguments: Sequence[_Abstract], scope: tuple[str, ...]
    ) -> list[_Abstract] | None:
        function = called_function(op.node_def, name)
        if function is None or len(function.arguments) > len(arguments):
            return None
        if self._depth >= _MAX_CALL_DEPTH or self._ops_left < 0:
            return None
        known = {id(op): [each] for op, each in zip(function.arguments, arguments, strict=False)}
        self._depth += 1
        results = self._walk([*function.results, *function.effects], known, scope)
        self._depth -= 1
        return results

    def _conditional(
        self, op: Op, inputs: Sequence[_Abstract], scope: tuple[str, ...]
    ) -> list[_Abstract] | None:
        """Counts the work of the branch that is taken, or else of the costliest, and the weights of all."""
        attr, choice = op.node_def.attr, inputs[0].facts.value()
        branches = attr["branches"] if attr.has("branches") else (attr["else_branch"], attr["then_branch"])
        if choice is not None and choice.size == 1:
            index = int(choice.item())
            branches = [branches[index if 0 <= index < len(branches) else -1]]
        before, runs = self.work, []
        for branch in branches:
            self.work = []
            runs.append((self._call(op, branch.name, inputs[1:], scope), self.work))
        runs.sort(key=lambda run: sum(work.flops or 0 for work in run[1]))
        *others, (results, taken) = runs
        unused = [work for _, works in others for work in works if work.weights or work.flops is None]
        self.work = before
        self.work += taken + [dataclasses.replace(work, flops=work.flops and 0) for work in unused]
        if results is not None and others:
            return [_Abstract(each.facts.shape_alone()) for each in results]
        return results

    def _loop(self, op: Op, inputs: Sequence[_Abstract], scope: tuple[str, ...]) -> list[_Abstract] | None:
        """Count each round of a loop while its condition is known. If it is unknown, count one round."""
        attr = op.node_def.attr
        state: list[_Abstract] | None = list(inputs)
        while state is not None:
            condition = self._call(op, attr["cond"].name, state, scope)
            goes_on = condition[0].facts.value() if condition else None
            if goes_on is not None and not goes_on.all():
                return state
            state = self._call(op, attr["body"].name, state, scope)
            if goes_on is None:
                break
        return None


def holds_weights(dtype: tf.DType) -> bool:
    """Whether a constant array of this dtype is taken for weights, rather than for sizes or indices."""
    return bool(dtype.is_floating or dtype.is_complex or dtype.is_quantized or dtype in (tf.int8, tf.uint8))
