"""Checks that a replacement has the dtype and shape of what it replaces, and that it differs at all."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

import tensorflow as tf

from metatf.meta.facts import Dims, Rejected, dims_of, same_shape, shapes_of
from metatf.meta.terms import Identity, Op, Tensor, Value, identity_of, op_of, reachable, type_problem
from metatf.ops import synonyms, traits, values
from metatf.ops.families import BROADCASTING, UNARY
from metatf.rewriting.safety import Refused

Sources = dict[Identity, Tensor]
"""Tensors whose shapes, broadcast together, give that of another."""

_ELEMENTWISE = UNARY | BROADCASTING
_REACH = 64
"""How many ops to look through for the sources of a shape. Past that, shape inference decides."""


def check_compatible(old: Value, new: Value, fresh: Sequence[Op], kept: Container[int]) -> None:
    """Refuse a replacement that TensorFlow would reject, or whose dtype or shape is not the old one.

    `fresh` are its new ops, and `kept` the ids of the existing ops that it reads.
    """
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
    source = old
    for _ in () if fresh else range(_REACH):
        if source.op.type not in UNARY:
            break
        source = source.op.flat[0]
        if source is new:
            return  # it is the operand of a run of ops that keep their shape
    sources, new_sources = _shape_sources(old, kept), _shape_sources(new, kept)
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
    if after and after.keys() < before.keys() and not same_shape(old, new):
        for operand in (tensor for key, tensor in before.items() if key not in after):
            if not _is_known_to_cover(found, dims_of(operand)):
                raise Refused(
                    f"the replacement has shape {new.shape}, and leaves out an operand of shape "
                    f"{operand.shape} that may broadcast it"
                )


def _shape_sources(root: Tensor, kept: Container[int]) -> Sources:
    """The sources of the shape of `root`, behind its elementwise ops. Scalar constants are left out."""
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


def changes_nothing(old: Value, new: Value, fresh: Container[int]) -> bool:
    """Whether `new` only builds `old` again, out of the `fresh` ops."""

    def operands(pair: tuple[Value, Value]) -> Iterable[tuple[Value, Value]]:
        before, after = map(op_of, pair)
        return () if before is after else zip(before.flat, after.flat, strict=True)

    pairs = reachable([(old, new)], operands, lambda pair: tuple(map(identity_of, pair)))
    return all(
        identity_of(a)[1] == identity_of(b)[1] and _repeats(op_of(a), op_of(b), fresh) for a, b in pairs
    )


def _repeats(before: Op, after: Op, fresh: Container[int]) -> bool:
    """Whether `after` is `before`, or a new op that says nothing else, its operands aside."""
    if before is after:
        return True
    was, now = before.node_def, after.node_def
    if id(after) not in fresh or before.type != after.type or len(before.flat) != len(after.flat):
        return False
    if now.name not in (None, was.name) or now.device not in ("", was.device):
        return False
    if not set(map(id, before.control_inputs)).issuperset(map(id, after.control_inputs)):
        return False
    keys = [key for key in now.attr.compared() if key not in synonyms.HINT_ATTRS or key in now.attr.given]
    return was.attr is now.attr or all(values.same(now.attr[key], was.attr.get(key)) for key in keys)
