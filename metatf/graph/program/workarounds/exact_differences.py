"""Grappler's regrouping of sums, which can ruin a difference that was exact.

Grappler makes `t - (start - 0.3)` of `(t - start) + 0.3`, which rounds the 0.3 away if `start` is large. It
does not if a slice lies between the two sums, or if the 0.3 is a variable. An edit may change either.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from metatf.graph.program.body import Body
from metatf.graph.program.calls import INLINED
from metatf.graph.program.dataflow import nearby
from metatf.graph.program.workarounds.barriers import BodyEdit, Operand, forwarded_operand
from metatf.meta.facts import dims_of, value_of
from metatf.meta.terms.core import Op, Tensor
from metatf.ops import traits
from metatf.ops.families import SUMS, Contraction, Convolution, Family, Slice

_SUMS = SUMS | {"BiasAdd", "Sub"}
_STORED = traits.VARIABLES | {"Const", "ReadVariableOp"}
_MOVING = Family.where(moves_elements=True) | {"Cast", "Neg"}
"""Ops that only move or copy elements."""
_ROUNDING = Contraction.types | Convolution.types | {"Mean", "Sum"}
"""Ops whose results have rounding errors of their own size, so that no order of a sum loses more."""
_HARMLESS_RATIO = 256
"""A constant that is up to so many times as large as another leaves it most of its digits."""
_REACH = 16
"""How many ops that move elements are followed back from an operand."""


class _Exposure(enum.IntEnum):
    """How easily Grappler can regroup a difference with the sum that uses it."""

    NONE = 0
    APART = 1
    """Ops that move its elements lie between the two."""
    ADJACENT = 2
    """Grappler groups the terms of a chain of additions by their shapes, and may so bring in a constant."""
    BESIDE_A_CONSTANT = 3
    """Grappler moves the constant into the difference."""


def regrouped_differences(edit: BodyEdit) -> Iterator[Operand]:
    """The operands of sums that are differences, and that the edit has made easier to regroup."""
    sums = edit.new.of_type(_SUMS)
    keys = set(map(id, sums))
    nested = (op for op in sums for each in op.flat if id(_behind(each).op) in keys)
    if not any(max(_exposures(op)) > _Exposure.APART for op in nested):
        return
    before = {
        (op.name, at): each
        for old in reversed(edit.old_bodies)  # of two sums with one name, that of the first body counts
        for op in old.of_type(_SUMS)
        for at, each in enumerate(_exposures(op))
    }
    # A sum with a new name may stand for any of the old ones, so it is held to the least exposed.
    least = min(filter(None, before.values()), default=_Exposure.BESIDE_A_CONSTANT)
    if any(_is_a_difference(_behind(tensor).op) for tensor in _between_bodies(edit.old_bodies)):
        least = min(least, _Exposure.ADJACENT)
    for op in sums:
        own_name = str(op.name).rpartition(f"{INLINED}/")[2]  # what it was called in its function
        for at, exposure in enumerate(_exposures(op)):
            if exposure > (before.get((op.name, at), before.get((own_name, at))) or least):
                yield op, at


def _between_bodies(bodies: list[Body]) -> Iterator[Tensor]:
    """The arguments and results of calls, through which one body's sum may use another's."""
    yield from (tensor for body in bodies for op in body.of_type(traits.CALLS) for tensor in op.flat)
    yield from (result for body in bodies[1:] for result in body.results if isinstance(result, Tensor))


def _exposures(total: Op) -> list[_Exposure]:
    return [_exposure(each, total.flat[:at] + total.flat[at + 1 :]) for at, each in enumerate(total.flat)]


def _exposure(term: Tensor, others: tuple[Tensor, ...]) -> _Exposure:
    """The exposure of one `term` of a sum, whose other terms are `others`."""
    inner = _behind(term).op
    if not _is_a_difference(inner):
        is_apart = any(_is_a_difference(op) or _sums_a_stack(op) for op in _sources(term))
        return _Exposure.APART if is_apart else _Exposure.NONE
    offsets, added = ([it for it in map(value_of, side) if it is not None] for side in (inner.flat, others))
    if len(offsets) == len(inner.flat):
        return _Exposure.NONE
    if added and offsets:
        sizes = np.abs(added[0][added[0] != 0])
        if not sizes.size or np.abs(offsets[0]).max(initial=0) <= _HARMLESS_RATIO * np.median(sizes):
            return _Exposure.NONE
    return _Exposure.BESIDE_A_CONSTANT if added else _Exposure.ADJACENT


def _is_a_difference(op: Op) -> bool:
    """Whether `op` may subtract without rounding. Adding a stored or broadcast offset counts."""
    if op.type not in _SUMS or op.outputs[0].dtype not in (tf.float32, tf.float64):
        return False
    whole = [operand for operand in op.flat if dims_of(operand) == dims_of(op.outputs[0])]
    is_stored = any(_behind(operand).op.type in _STORED for operand in op.flat)
    if op.type != "Sub" and len(whole) == len(op.flat) and not is_stored:
        return False
    return not any(_is_rounded(source) for operand in whole for source in _sources(operand))


def _sums_a_stack(op: Op) -> bool:
    return op.type == "Sum" and op.flat[0].op.type == "Pack"


def _is_rounded(op: Op) -> bool:
    return op.type in _ROUNDING or (op.type in _SUMS and _behind(op.flat[0]).op.type in _ROUNDING)


def _sources(tensor: Tensor) -> list[Op]:
    """The ops that make a tensor's elements, behind those that only move them."""

    def moved(op: Op) -> list[Op]:
        is_look_up = op.type in _ROUNDING and any(operand.op.type == "OneHot" for operand in op.flat)
        operands = op.flat if op.type in _MOVING or is_look_up else ()
        return [_behind(each).op for each in operands if each.dtype and each.dtype.is_floating]

    return [op for op in nearby([_behind(tensor).op], moved, _REACH) if not moved(op)]


def _behind(tensor: Tensor) -> Tensor:
    """The earliest tensor that Grappler is sure to put in the place of `tensor`. Slices may stay."""
    while (operand := forwarded_operand(tensor)) is not None and dims_of(operand) == dims_of(tensor):
        if tensor.op.type in Slice.types or tensor.op.type in ("ReverseV2", "StopGradient"):
            break
        tensor = operand
    return tensor
