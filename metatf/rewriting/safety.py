"""Whether a replacement can stand where a match does, and what it then has to wait for."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

import tensorflow as tf

from metatf.meta.convert.building import describe
from metatf.meta.facts.shapes import Dims, Rejected, dims_of, shapes_of
from metatf.meta.terms import loops
from metatf.meta.terms.attrs import CUSTOM_GRADIENT
from metatf.meta.terms.core import Op, Tensor, Value, op_of
from metatf.meta.terms.dtypes import type_problem
from metatf.ops import traits, values
from metatf.rewriting.scope import Scope

_ELEMENTWISE = traits.SHAPE_PRESERVING | traits.BROADCASTING
Sources = dict[tuple[int, int], Tensor]

_REACH = 64
"""How many ops to look through. Past that, the answer is got the slow way, or the cautious one."""


class Refused(Exception):
    """The replacement is not safe to make. The message says why."""


def check_fit(old: Value, new: Value, fresh: Sequence[Op], kept: Container[int]) -> None:
    """Refuse a replacement that TensorFlow would reject, or whose dtype or shape is not the old one."""
    root = op_of(old)
    if root.type in traits.FLOW:
        raise Refused(f"{root.type} is part of version 1 control flow")
    for op in fresh:
        problem = type_problem(op)
        if problem and all(tensor.dtype is not None for tensor in op.flat):
            raise Refused(problem)
    if type(old) is not Tensor:
        return
    if type(new) is not Tensor:
        raise Refused(f"the replacement is a {new.type} op, not a tensor")  # type: ignore[union-attr]
    before, after = old.dtype, new.dtype
    if before is not after and before is not None and after is not None and after.base_dtype != before:
        raise Refused(f"the replacement has dtype {after.name}, not {before.name}")
    sources, new_sources = _broadcast_of(old, kept), _broadcast_of(new, kept)
    if sources.keys() != new_sources.keys():
        _check_shape(old, new, fresh, sources, new_sources)


def _check_shape(old: Tensor, new: Tensor, fresh: Sequence[Op], before: Sources, after: Sources) -> None:
    """Refuse a replacement whose static shape contradicts the old one, or may lose a broadcast."""
    for op in fresh:
        shapes = shapes_of(op)
        if isinstance(shapes, Rejected):
            raise Refused(f"TensorFlow rejects the new {op.type}: {shapes.reason}")
    wanted, found = dims_of(old), dims_of(new)
    if not tf.TensorShape(wanted).is_compatible_with(found):
        raise Refused(f"the replacement has shape {new.shape}, not {old.shape}")
    if after and after.keys() < before.keys():
        for operand in (tensor for key, tensor in before.items() if key not in after):
            if not _is_known_to_cover(found, dims_of(operand)):
                raise Refused(
                    f"the replacement has shape {new.shape}, and leaves out an operand of shape "
                    f"{operand.shape} that may broadcast it"
                )


def _broadcast_of(root: Tensor, kept: Container[int]) -> Sources:
    """The tensors whose shapes, broadcast together, give that of `root`. Scalar constants add nothing."""
    found = {}
    pending, reach = [root], _REACH
    for tensor in pending:
        op = tensor.op
        if op.type in _ELEMENTWISE and reach and id(op) not in kept:
            reach -= 1
            pending += op.flat
        elif op.type != "Const" or dims_of(tensor) != ():
            found[id(op), tensor.value_index] = tensor
    return found


def _is_known_to_cover(dims: Dims, operand: Dims) -> bool:
    """Whether `dims` is known to have each size above 1 that `operand` is known to have."""
    sizes = [(axis, size) for axis, size in enumerate(reversed(operand or ()), 1) if size not in (None, 1)]
    return all(dims is not None and axis <= len(dims) and dims[-axis] == size for axis, size in sizes)


def dropped_ops(
    roots: Sequence[Op], kept: Container[int], enters: Callable[[Op], bool]
) -> tuple[list[Op], list[Op]]:
    """The ops that a replacement leaves behind, as far as `enters` and the reach allow; and the next ones."""
    found = list(roots)
    beyond: list[Op] = []
    seen = set(map(id, roots))
    for op in found:
        for dep in (tensor.op for tensor in op.flat):
            if id(dep) not in seen and id(dep) not in kept:
                seen.add(id(dep))
                (found if enters(dep) and len(found) < _REACH else beyond).append(dep)
    return found, beyond


def moved_state(roots: Sequence[Op], matched: Sequence[Op], fresh: Sequence[Op], scope: Scope) -> set[int]:
    """The stateful ops that the replacement builds again. Refuses if the old ones would also stay."""
    rebuilt = {op.type for op in fresh if op.op_def.schema.stateful}
    moved = [op for op in matched if op.type in rebuilt]
    inner = [op for op in matched if not any(op is root for root in roots)]
    for op in moved:
        is_root = not any(op is other for other in inner)
        if is_root:
            stays = len({index for index, _ in scope.users(op) if index is not None}) > len(roots)
        else:
            uses_inside = [id(t.op) for other in matched for t in other.flat]
            stays = any(
                len(scope.users(o)) > uses_inside.count(id(o)) for o in inner if _reaches(o, op, inner)
            )
        if stays:
            raise Refused(f"{describe(op)} is stateful and has other users, so it would run twice")
    return set(map(id, moved))


def _reaches(start: Op, goal: Op, among: Sequence[Op]) -> bool:
    members = set(map(id, among))
    return any(op is goal for op in dropped_ops([start], (), lambda op: id(op) in members)[0])


def check_gradients(matched: Sequence[Op], fresh: Sequence[Op], kept: Container[int]) -> None:
    carried = {op.node_def.attr.get(CUSTOM_GRADIENT) for op in fresh}
    for op in matched:
        attr = op.node_def.attr
        if attr.custom_gradient and id(op) not in kept and attr[CUSTOM_GRADIENT] not in carried:
            raise Refused(f"{describe(op)} has a custom gradient, which the replacement would lose")


def obligations(roots: Sequence[Op], kept: Container[int], moved: Container[int]) -> list[Value]:
    """What the old ops waited for and the new ones would not: control inputs, and operands with an effect."""

    def may_go(op: Op) -> bool:
        return op.guarded and (not op.op_def.schema.has_effect or id(op) in moved)

    gone, beyond = dropped_ops(roots, kept, may_go)
    needed = {id(op) for op in beyond if op.guarded}
    waits: list[Value] = [control for op in gone for control in loops.real(op.control_inputs)]
    return waits + [tensor for op in gone for tensor in op.flat if id(tensor.op) in needed]


def may_alias_a_variable(op: Op) -> bool:
    """Whether an op's output may be the very memory of a ref variable."""
    reach = _REACH
    while op.type in traits.ALIASING and op.flat and reach:
        op, reach = op.flat[0].op, reach - 1
    return op.op_def.schema.gives_reference


def is_same_value(a: Value, b: Value) -> bool:
    return op_of(a) is op_of(b) and getattr(a, "value_index", None) == getattr(b, "value_index", None)


def changes_nothing(old: Value, new: Value, fresh: Container[int]) -> bool:
    """Whether `new` only spells `old` out again."""
    pending, seen = [(old, new)], set()
    for a, b in pending:
        before, after = op_of(a), op_of(b)
        if getattr(a, "value_index", None) != getattr(b, "value_index", None):
            return False
        if before is after or (id(before), id(after)) in seen:
            continue
        seen.add((id(before), id(after)))
        if id(after) not in fresh or before.type != after.type or len(before.flat) != len(after.flat):
            return False
        was, now = before.node_def, after.node_def
        if now.name not in (None, was.name) or now.device not in ("", was.device):
            return False
        if not set(map(id, before.control_inputs)).issuperset(map(id, after.control_inputs)):
            return False
        keys = [key for key in now.attr.compared() if key not in traits.HINT_ATTRS or key in now.attr.given]
        if was.attr is not now.attr and not all(
            values.same(now.attr[key], was.attr.get(key)) for key in keys
        ):
            return False
        pending += zip(before.flat, after.flat, strict=True)
    return True
