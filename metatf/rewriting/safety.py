"""Decides what a replacement may copy, merge, drop or alias, whoever wrote the rule.

Throughout, `matched` are the old ops that a replacement stands for, `fresh` its new ops, and `kept` the ids
of the existing ops that it reads.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence

from metatf.graph.program.callees import Callees
from metatf.graph.program.old_gradients import IS_A_GRADIENT, OldGradients
from metatf.meta.convert import describe
from metatf.meta.terms import Op, Tensor, Value, loops, postorder, reachable, value_key
from metatf.meta.terms.attrs import CUSTOM_GRADIENT
from metatf.ops import traits
from metatf.rewriting.memory import Memory
from metatf.rewriting.subject import Subject

_REACH = 64
"""How many dropped ops to look through. The replacement waits for any further ones with effects."""


class Refused(Exception):
    """The replacement is not safe to make. The message says why."""


class Protected(Refused):
    """The replacement may be right in value, but the place has a gradient or an identity that must stay."""


class SharedMemory(Protected):
    """The replacement would change which memory a tensor has, or when that is read."""


class InGradientFunction(Refused):
    """The place is in a function that computes a gradient. Users do not aim at it, so there is no warning."""


# Merging and copying.


def is_pure_value(op: Op, memory: Memory | None = None, callees: Callees | None = None) -> bool:
    """Whether an op is nothing but a function of its operands, so that it may be copied, merged or dropped.

    It is no input, state, draw or control flow, has no custom gradient, and touches no memory that changes.
    Its control inputs are for the caller to keep.
    """
    schema = op.op_def.schema
    if not schema.pure or op.node_def.attr.custom_gradient or op.node_def.fed:
        return False
    if schema.may_call and (callees or Callees()).hides_state(op):
        return False
    memory = memory or Memory()
    return memory.is_constant or not (memory.is_read_by(op) or memory.is_overwritten(op))


def moved_state(
    roots: Sequence[Op], matched: Sequence[Op], fresh: Sequence[Op], subject: Subject
) -> set[int]:
    """The ids of the stateful ops and inputs that the replacement rebuilds. Refuses if the old ones stay."""
    rebuilt = {op.type for op in fresh if not op.op_def.schema.pure}
    moved = [op for op in matched if op.type in rebuilt]
    _check_not_repeated(moved, fresh)
    root_ids = set(map(id, roots))
    inner = [op for op in matched if id(op) not in root_ids]
    for op in moved:
        if id(op) in root_ids:
            stays = len({use.output for use in subject.users(op)} - {None}) > len(roots)
        else:
            dependents = reachable([op], lambda source: _readers(source, inner))
            stays = _any_is_shared(dependents, matched, subject)
        if stays:
            kind = "an input" if op.type in traits.INPUTS else "stateful"
            raise Refused(f"{describe(op)} is {kind} and has other users, so it would run twice")
    return set(map(id, moved))


def _check_not_repeated(moved: Sequence[Op], fresh: Sequence[Op]) -> None:
    """Refuse a replacement that has one write or draw twice: as `f(x) * f(x)` does, or beside its copy."""
    copied = {id(op.node_def): op for op in fresh if op.name and not op.op_def.schema.pure}
    repeated = [dep for op in fresh for dep in op.deps if copied.get(id(dep.node_def), dep) is not dep]
    for op in moved:
        copies = Counter(value_key(new) for new in fresh if new.type == op.type)
        if max(copies.values()) > sum(old.type == op.type for old in moved):
            repeated.append(op)
    for op in repeated:
        if op.type not in traits.READS:
            raise Refused(f"{describe(op)} is stateful, and the replacement would run it twice")


def _readers(source: Op, ops: Iterable[Op]) -> list[Op]:
    return [op for op in ops if any(tensor.op is source for tensor in op.flat)]


def _any_is_shared(ops: Iterable[Op], matched: Sequence[Op], subject: Subject) -> bool:
    """Whether something other than the `matched` ops uses one of `ops`."""
    uses_inside = Counter(id(tensor.op) for op in matched for tensor in op.flat)
    return any(len(subject.users(op)) > uses_inside[id(op)] for op in ops)


# Dropping.


def dropped_ops(
    roots: Sequence[Op], kept: Container[int], enters: Callable[[Op], bool]
) -> tuple[list[Op], list[Op]]:
    """The ops that a replacement drops, as far as `enters` and `_REACH` allow, and the ops just beyond."""
    found = list(roots)
    beyond: list[Op] = []
    seen = set(map(id, roots))
    for op in found:
        for dep in (tensor.op for tensor in op.flat):
            if id(dep) not in seen and id(dep) not in kept:
                seen.add(id(dep))
                (found if enters(dep) and len(found) < _REACH else beyond).append(dep)
    return found, beyond


def bypassed_ops(roots: Sequence[Op], kept: Container[int]) -> list[Op]:
    """The dropped ops that lie between the roots and the kept ops. The replacement stands for these."""
    dropped = set(map(id, dropped_ops(roots, kept, lambda op: True)[0]))
    found: dict[int, Op] = {}
    for op in postorder(roots, lambda op: id(op) not in dropped):
        if any(id(tensor.op) in kept or id(tensor.op) in found for tensor in op.flat):
            found[id(op)] = op
    return list(found.values())


def check_gradients(matched: Sequence[Op], fresh: Sequence[Op]) -> None:
    """Refuse a replacement that would lose the custom gradient of one of the `matched` ops."""
    carried = {op.node_def.attr.get(CUSTOM_GRADIENT) for op in fresh}
    for op in matched:
        attr = op.node_def.attr
        if attr.custom_gradient and attr[CUSTOM_GRADIENT] not in carried:
            raise Protected(f"{describe(op)} has a custom gradient, which the replacement would lose")


def check_old_gradients(
    gradients: OldGradients, op: Op, new: Value | None = None, operand: Tensor | None = None
) -> None:
    """Refuse to give `op` another formula where a gradient that exists cannot follow."""
    reason = gradients.obstacle(op, new, operand)
    if reason == IS_A_GRADIENT:
        raise InGradientFunction(reason)
    if reason is not None:
        raise Refused(f"{reason}. If the rule keeps value and derivative, give it same_gradient=True")


def inherited_waits(roots: Sequence[Op], kept: Container[int], moved: Container[int]) -> list[Value]:
    """What the old ops waited for and the new ones would not: control inputs, and operands with an effect."""

    def may_go(op: Op) -> bool:
        return op.guarded and (not op.op_def.schema.has_effect or id(op) in moved)

    gone, beyond = dropped_ops(roots, kept, may_go)
    needed = {id(op) for op in beyond if op.guarded}
    controls = [control for op in gone for control in loops.without_markers(op.control_inputs)]
    waits: list[Value] = [op for op in controls if op.deps or op.type != "Const"]
    return waits + [tensor for op in gone for tensor in op.flat if id(tensor.op) in needed]


# Aliasing.


def needs_a_copy(old: Value, new: Value, memory: Memory) -> bool:
    """Whether `new` shares memory that changes, where `old` may be a copy of it, as `v * 1` is."""
    if type(old) is not Tensor or type(new) is not Tensor:
        return False
    return memory.may_change(new) and not _is_sure_alias(old, memory)


def check_memory(old: Value, new: Value, memory: Memory, may_copy: bool) -> None:
    """Refuse a replacement that would share changing memory where the old tensor did not, or the reverse."""
    if type(old) is not Tensor or type(new) is not Tensor:
        return
    if memory.is_overwritten(old.op) and old.op.type not in traits.IN_PLACE:
        raise SharedMemory(f"an op writes to {describe(old.op)} in place, so it needs its own memory")
    if needs_a_copy(old, new, memory) and not may_copy:
        raise SharedMemory(f"{describe(old.op)} copies memory that changes, and the replacement may not")
    is_both = _is_sure_alias(old, memory) and _is_sure_alias(new, memory)
    if memory.may_change(old) and not is_both and memory.orders_reads_and_writes:
        raise SharedMemory(f"{describe(old.op)} may share memory that changes, and the replacement may not")


def check_reading_order(
    roots: Sequence[Op], matched: Sequence[Op], fresh: Sequence[Op], memory: Memory, subject: Subject
) -> None:
    """Refuse a replacement that could read memory on the other side of a write than the matched ops do."""
    readers = [op for op in matched if op.type not in traits.ALWAYS_ALIASING and memory.is_read_by(op)]
    if not readers or not memory.orders_reads_and_writes:
        return
    root_ids, made = set(map(id, roots)), set(map(id, fresh))
    inner = [op for op in matched if id(op) not in root_ids]
    # A write may wait for an inner op that has other users, and an operand may wait for a write.
    may_read_later = _any_is_shared(inner, matched, subject)
    may_read_earlier = any(dep.guarded for op in fresh for dep in op.deps if id(dep) not in made)
    if may_read_later or may_read_earlier:
        raise SharedMemory(f"{describe(readers[0])} reads memory that changes, and has to keep its turn")


def _is_sure_alias(tensor: Tensor, memory: Memory) -> bool:
    """Whether a tensor is certain to be memory that changes, and not a copy, whatever the shapes are."""
    op = tensor.op
    while op.type in traits.ALWAYS_ALIASING and op.flat and not op.op_def.schema.has_list_input:
        op = op.flat[0].op
    return op.op_def.schema.gives_reference or op.type in traits.IN_PLACE or memory.is_overwritten(op)
