"""Records in a graph what a rewrite has hidden from `set_shapes`.

Rules may fold a divisor into the weights, or drop a slice that takes everything. The result is right for its
present sizes, but no longer shows that it is right only for those.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import cast

from metatf.graph.program.body import Body, map_ops, with_attrs
from metatf.graph.program.plain_numbers import data_ops, is_input, plain_numbers
from metatf.graph.program.program import Program
from metatf.meta.facts import dims_of, family_of, value_of
from metatf.meta.terms.attrs import HISTORY
from metatf.meta.terms.core import Op
from metatf.ops import traits
from metatf.ops.families import Gather, Pad, Pool, Reduction, Resize, Scan, ShapeReader, Slice, Softmax

_ALONG_AXES = Reduction.types | (Scan.types - Softmax.types) | Gather.types | Slice.types | Pad.types
_IDLE_AT_SOME_SIZES = _ALONG_AXES | Pool.types | Resize.types | {"Reshape", "ReverseV2"}
"""Ops that a rule may remove only because they do nothing at the present sizes."""


@dataclasses.dataclass(frozen=True)
class SizeHistory:
    """The record that an input or a folded weight carries, in an attr."""

    open_axes: Sequence[int] = ()
    """The axes that were open in tracing, if no rule has seen them fixed. Python cannot have read those."""
    is_read: bool = False
    """Whether the graph computes with a size that `set_shapes` has fixed."""
    numbers: Sequence[float] = ()
    """The usual numbers of layers that were folded away. One of them may still equal the size."""
    loss: str = ""
    """A description of anything else that was folded away and may rest on a size."""

    @classmethod
    def of(cls, op: Op) -> SizeHistory:
        attr = op.node_def.attr
        return cls(**json.loads(attr[HISTORY])) if attr.has(HISTORY) else _BLANK

    def on(self, op: Op) -> Op:
        """`op`, with this history in place of its own."""
        fields = {name: value for name, value in dataclasses.asdict(self).items() if value}
        text = json.dumps(fields) if fields else None
        return op if text == op.node_def.attr.get(HISTORY) else with_attrs(op, {HISTORY: text})

    def joined(self, other: SizeHistory) -> SizeHistory:
        numbers = sorted({*self.numbers, *other.numbers})
        return SizeHistory(is_read=self.is_read, numbers=numbers, loss=self.loss or other.loss)


_BLANK = SizeHistory()


def with_history(old: Program, new: Program) -> Program:
    """`new`, a rewrite of `old`, with a record of what the rewrite folded away.

    The record goes on the weights that the rewrite made, so that it moves with them; or else on the inputs.
    """
    sizes = {size for op in filter(is_input, old.main.inputs) for size in _fixed_sizes(op)}
    if not (sizes and old.main.named) or (new.main is old.main and new.library is old.library):
        return new
    before, after = ([each.main, *each.served_functions()] for each in (old, new))
    if len(before) == len(after) and all(a is b for a, b in zip(before, after, strict=True)):
        return new
    known = {id(op.node_def.attr) for op in _constants(before)}

    def folded_weights(body: Body) -> list[Op]:
        return [op for op in _constants([body]) if id(op.node_def.attr) not in known and _is_a_weight(op)]

    on_inputs, on_weights = _lost_ops(before, after), _lost_numbers(before, after, min(sizes))
    if on_weights != _BLANK and any(map(folded_weights, after)):
        new = new.map(lambda body: _recorded(body, on_weights, folded_weights(body)), only_called=True)
    else:
        on_inputs = on_inputs.joined(on_weights)
    inputs = [op for op in new.main.of_type(traits.INPUTS) if is_input(op) and _fixed_sizes(op)]
    return new.with_main(_recorded(new.main, on_inputs, inputs))


def _fixed_sizes(op: Op) -> list[int]:
    return [size for size in dims_of(op.output(0)) or () if size is not None]


def _constants(bodies: Iterable[Body]) -> list[Op]:
    return [op for body in bodies for op in body.of_type(["Const"])]


def _is_a_weight(constant: Op) -> bool:
    return constant.output(0).dtype.is_floating and len(dims_of(constant.output(0)) or ()) > 1


def _recorded(body: Body, history: SizeHistory, holders: Iterable[Op]) -> Body:
    """`body`, with `history` added to that of each of the `holders`."""

    def recorded(op: Op) -> Op:
        return SizeHistory.of(op).joined(history).on(op)

    changing = {id(op.node_def) for op in holders if recorded(op) is not op}
    return map_ops(body, lambda op: recorded(op) if id(op.node_def) in changing else op) if changing else body


def _lost_numbers(before: Sequence[Body], after: Sequence[Body], least_size: int) -> SizeHistory:
    def numbers(bodies: Sequence[Body]) -> set[tuple[float, bool]]:
        return {(each.value, each.is_usual) for body in bodies for each in plain_numbers(body)}

    lost = numbers(before) - {(value, True) for value in (0, 1) if least_size > value + 1}
    lost = lost and lost - numbers(after)
    odd = sorted(value for value, is_usual in lost if not is_usual)
    note = SizeHistory(
        numbers=[value for value, is_usual in lost if is_usual], loss=f"the number {odd[0]:g}" if odd else ""
    )
    earlier = [SizeHistory.of(op) for op in _constants(before) if op.node_def.attr.has(HISTORY)]
    return functools.reduce(SizeHistory.joined, earlier, note) if lost or earlier else _BLANK


def _lost_ops(before: Sequence[Body], after: Sequence[Body]) -> SizeHistory:
    """The record of a removed op that read a size, or that did nothing only because of a size."""
    watched = _IDLE_AT_SOME_SIZES | ShapeReader.types
    old, new = (
        Counter(op.type for body in bodies for op in body.of_type(watched)) for bodies in (before, after)
    )
    fewer = set(old - new)
    if not fewer.isdisjoint(ShapeReader.types) and any(SizeHistory.of(op).is_read for op in before[0].inputs):
        return SizeHistory(loss="a computation with the size")
    for body in before if (kinds := fewer.intersection(_IDLE_AT_SOME_SIZES)) else ():
        data = data_ops(body.ops)
        if idle := [op for op in body.of_type(kinds) if id(op.flat[0].op) in data and _is_idle(op)]:
            return SizeHistory(loss=f"the {idle[0].type} {idle[0].name!r}")
    return _BLANK


def _is_idle(op: Op) -> bool:
    """Whether an op keeps each element, but might not at another size."""
    source, *operands = op.flat
    given, made = dims_of(source), dims_of(op.output(0))
    if given is None or made is None:
        return False
    if op.type == "Reshape":  # `[1, -1]` would take up a larger batch
        shape = value_of(operands[0])
        return given == made and shape is not None and -1 in shape.tolist()[1:]
    if op.type in Slice.types and not any((v := value_of(t)) is None or v.any() for t in operands[:2]):
        return cast(Slice, family_of(op)).dropped_axes > 0  # `x[:, None]` names no size
    return [size for size in given if size != 1] == [size for size in made if size != 1]
