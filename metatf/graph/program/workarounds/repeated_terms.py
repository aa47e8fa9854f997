"""Grappler's fault with a repeated term, by which a branch or a loop gives empty tensors.

Grappler regroups a sum such as `d + x + d` by shapes, and makes `2 * d` of the repeated term. If `d` comes
straight from a `Switch`, as the arguments of a branch or loop do, the 2 waits on the other branch.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

from metatf.graph.program.tensors import is_numeric
from metatf.graph.program.workarounds.barriers import BodyEdit, Operand, forwarded_operand
from metatf.meta.convert.function_defs import called_function
from metatf.meta.facts import dims_of
from metatf.meta.terms import Identity, Op, Tensor, identity_of, postorder
from metatf.ops import traits
from metatf.ops.families import SUMS

_ADDING = SUMS | {"Sub"}
_OF_A_WRAPPER = traits.CALLS | {"Identity", "NoOp", "Placeholder"}


@dataclasses.dataclass
class _Terms:
    """What is known of the terms of a sum, with those of the sums that it adds."""

    switched: set[Identity] = dataclasses.field(default_factory=set)
    """The terms that come from a `Switch` or are arguments."""
    repeated: set[Identity] = dataclasses.field(default_factory=set)
    """Those among them that are added more than once."""
    is_at_risk: bool = False
    """Whether a term is a `Switch`'s, or no argument. A sum of copies of one argument is safe."""
    broadcasts: bool = False


def repeated_terms(edit: BodyEdit) -> Iterator[Operand]:
    """The operands of sums and calls that are a repeated term from a `Switch` or an argument.

    Any function may end up in a branch, so the arguments of all count. Grappler inlines calls, so a sum
    goes on through them. To keep a user's outermost function plain, only sums that broadcast count there.
    """
    body = edit.new
    switches = body.of_type(traits.SWITCHES)
    sources = [*switches, *(body.inputs if body.has_arguments else ())]
    readers = [op for op in body.ops if op.type in _ADDING or _callee(op)] if sources else []
    was_a_wrapper = len(readers) == 1 and edit.old.types <= _OF_A_WRAPPER and len(edit.old.callers) == 1
    if was_a_wrapper and len(set(map(_source, readers[0].flat))) == len(readers[0].flat):
        return  # the call gets the arguments that it got before, so its function need not be read
    known = {
        key: _Terms({key}, is_at_risk=op.type in traits.SWITCHES)
        for op in sources
        for key in map(identity_of, op.outputs)
    }
    every_sum_counts = body.function is not None or bool(switches)
    repeated = {
        key
        for terms in _sums_in(readers, known)
        if (terms.is_at_risk or len(terms.switched) > 1) and (every_sum_counts or terms.broadcasts)
        for key in terms.repeated
    }
    for op in readers if repeated else ():
        yield from ((op, at) for at, tensor in enumerate(op.flat) if _source(tensor) in repeated)


def _sums_in(
    ops: Iterable[Op], known: dict[Identity, _Terms], entered: tuple[str, ...] = ()
) -> Iterator[_Terms]:
    """The terms of each sum over a `known` tensor, in called functions too. Each sum is added to `known`."""
    for op in ops:
        name = _callee(op)
        if op.type not in _ADDING and (name is None or name in entered):
            continue
        operands = [known.get(_source(tensor)) if is_numeric(tensor) else None for tensor in op.flat]
        if not any(operands):
            continue
        if name is None:
            known[identity_of(op.outputs[0])] = terms = _added(op, operands)
            yield terms
        elif function := called_function(op.node_def, name):
            pairs = zip(function.arguments, operands, strict=False)
            inner = {identity_of(argument.output(0)): terms for argument, terms in pairs if terms}
            yield from _sums_in(postorder([*function.results, *function.effects]), inner, (*entered, name))
            for output, key in zip(op.outputs, map(_source, function.results), strict=False):
                if key in inner:
                    known[identity_of(output)] = inner[key]


def _added(op: Op, operands: list[_Terms | None]) -> _Terms:
    shapes = set(map(dims_of, op.flat))
    terms = _Terms(is_at_risk=None in operands, broadcasts=len(shapes) > 1 or None in shapes)
    for own in filter(None, operands):
        terms.repeated |= own.repeated | (terms.switched & own.switched)
        terms.switched |= own.switched
        terms.is_at_risk |= own.is_at_risk
        terms.broadcasts |= own.broadcasts
    return terms


def _callee(op: Op) -> str | None:
    """The function of a plain call. In version 1 that is the op's type."""
    if op.type in traits.CALLS:
        return str(op.node_def.attr["f"].name)
    return op.type if op.op_def.schema.may_call and op.type in op.node_def.callees() else None


def _source(tensor: Tensor) -> Identity:
    while (operand := forwarded_operand(tensor)) is not None:
        tensor = operand
    return identity_of(tensor)
