"""Which ops Grappler looks through, and the barrier that stops it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from metatf.graph.program.body import Body, Editor, tidied
from metatf.graph.program.calls import CALLERS, arguments_of, functions_of, taken_branch
from metatf.graph.program.tensors import may_have_one_shape
from metatf.meta import mt
from metatf.meta.convert.function_defs import FunctionTerms, called_function
from metatf.meta.facts import fill_of
from metatf.meta.terms import Op, Tensor, reachable, with_inputs
from metatf.ops import traits
from metatf.ops.families import Copy, Pad, Reduction, Repeat, Slice

Operand = tuple[Op, int]
"""An op, and the position of one of its inputs."""

_MAY_VANISH = (Pad.types | Reduction.types | Repeat.types | Slice.types | Copy.types - {"CheckNumerics"}) | {
    *("Cast", "Neg", "Reshape", "ReverseV2", "SplitV", "Squeeze", "Transpose")
}
"""Ops that Grappler may remove, if they keep their first operand's dtype and shape."""
_MOST_STEPS = 256
"""Bounds a walk through calls, since a function may call itself."""


@dataclasses.dataclass
class BodyEdit:
    """An edited body, and what it was made from."""

    new: Body
    old: Body
    old_functions: Iterable[Body]

    @functools.cached_property
    def old_bodies(self) -> list[Body]:
        return [self.old, *self.old_functions]


def with_barriers(body: Body, operands: Iterable[Operand]) -> Body:
    """`body`, with a barrier in front of each of the `operands`."""
    positions = defaultdict(set)
    for op, at in operands:
        positions[id(op)].add(at)
    if not positions:
        return body
    editor = Editor()
    for op in body.ops:
        new = editor.rebuild(op)
        if id(op) in positions:
            flat = [_barrier(each) if at in positions[id(op)] else each for at, each in enumerate(new.flat)]
            editor.ops[id(op)] = with_inputs(new, tuple(flat), new.control_inputs)
    return tidied(body, editor.finish(body))


def _barrier(tensor: Tensor) -> Tensor:
    """The same value, stacked and unstacked. That copies nothing, and has a gradient at any rank."""
    return mt.Unpack(mt.Pack([tensor], axis=0), num=1, axis=0)[0]


def barrier_ending_in(op: Op) -> list[Op]:
    """The two ops of a barrier, if `op` is the second of them."""
    if op.type != "Unpack":
        return []
    stack = op.flat[0].op
    undoes_it = stack.type == "Pack" and stack.node_def.attr["axis"] == op.node_def.attr["axis"] == 0
    return [stack, op] if undoes_it and len(stack.flat) == 1 else []


def inlined_function(op: Op) -> FunctionTerms | None:
    """The function that Grappler puts in the place of a call, or of a conditional on a constant."""
    if op.type not in CALLERS or op.node_def.attr.get("_XlaMustCompile"):
        return None
    name = functions_of(op)[0] if op.type in traits.CALLS else taken_branch(op)
    function = called_function(op.node_def, name) if name else None
    if function is None or len(function.arguments) != len(arguments_of(op)):
        return None
    return function if len(function.results) >= len(op.outputs) else None


def stand_ins(tensor: Tensor) -> list[Tensor]:
    """`tensor`, and then each earlier tensor that Grappler may put in its place, in called functions too."""
    chain, entered = [tensor], list[dict[int, Tensor]]()
    while len(chain) < _MOST_STEPS:
        op = chain[-1].op
        if function := inlined_function(op):
            entered.append(dict(zip(map(id, function.arguments), arguments_of(op), strict=True)))
            chain.append(function.results[chain[-1].value_index])
        elif entered and id(op) in entered[-1]:
            chain.append(entered.pop()[id(op)])
        elif (operand := forwarded_operand(chain[-1])) is not None:
            chain.append(operand)
        else:
            break
    return chain


def once_inlined(op: Op, position: int) -> Iterator[Operand]:
    """One operand; and if its op is a call, the operands that it becomes when Grappler inlines the call."""

    def inside(operand: Operand) -> Iterator[Operand]:
        call, at = operand
        if (function := inlined_function(call)) and (at := at - CALLERS[call.type].first_argument) >= 0:
            operands = ((each, i) for each in function.ops.values() for i in range(len(each.flat)))
            argument = function.arguments[at]
            yield from ((each, i) for each, i in operands if stand_ins(each.flat[i])[-1].op is argument)

    return itertools.islice(reachable([(op, position)], inside, lambda it: (id(it[0]), it[1])), _MOST_STEPS)


def forwarded_operand(tensor: Tensor) -> Tensor | None:
    """The operand that Grappler may put in the place of `tensor`, if its op may do nothing."""
    op = tensor.op
    if op.type in ("Identity", "IdentityN"):
        return op.flat[tensor.value_index]
    if op.type in ("Div", "Mul", "Pow", "RealDiv"):
        first, second = op.flat
        if fill_of(second) == 1:
            return first
        return second if op.type == "Mul" and fill_of(first) == 1 else None
    if op.type == "BiasAdd" and fill_of(op.flat[1]) == 0:
        return op.flat[0]
    if op.type in ("Select", "SelectV2") and (condition := fill_of(op.flat[0])) is not None:
        return op.flat[1 if condition else 2]
    if op.type == "Split" and len(op.outputs) == 1:
        return op.flat[1]
    if op.type in _MAY_VANISH and op.flat[0].dtype == tensor.dtype:
        return op.flat[0] if may_have_one_shape(op.flat[0], tensor) else None
    return None
