"""Grappler's regrouping of sums, which can ruin a difference that was exact.

Grappler makes `t - (start - 0.3)` of `(t - start) + 0.3`, which rounds the 0.3 away if `start` is large. It
does not if a slice lies between the two sums, or if the 0.3 is a variable. An edit may change either.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from metatf.graph.program.body import Body
from metatf.graph.program.calls import CALLERS, INLINED
from metatf.graph.program.dataflow import nearby
from metatf.graph.program.workarounds.barriers import (
    BodyEdit,
    Operand,
    forwarded_operand,
    once_inlined,
    stand_ins,
)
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
_MAY_STAY = Slice.types | {"ReverseV2", "StopGradient"}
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
    types = frozenset(_SUMS)
    sums = edit.new.of_type(types | traits.CALLS)
    nested = (op for op in sums for each in op.flat if _is_a_difference(_behind(each).op))
    if not any(max(_exposures(op)) > _Exposure.APART for op in nested):
        return
    old = {  # of two sums with one name, that of the first body counts
        op.name: op for body in reversed(edit.old_bodies) for op in body.of_type(types | traits.CALLS)
    }
    before = {(name, at): each for name, op in old.items() for at, each in enumerate(_exposures(op))}
    # A sum with a new name may stand for any of the old ones, so it is held to the least exposed.
    least = min(filter(None, before.values()), default=_Exposure.BESIDE_A_CONSTANT)
    if any(_is_a_difference(_behind(tensor).op) for tensor in _between_bodies(edit.old_bodies)):
        least = min(least, _Exposure.ADJACENT)

    def allowed(op: Op, at: int) -> _Exposure:
        name = op.name if op.name in old else str(op.name).rpartition(f"{INLINED}/")[2]  # before inlining
        if name and before.get((name, at)) is _Exposure.NONE and not _is_nested(old[name], at):
            return min(least, _Exposure.ADJACENT)  # the edit has removed what lay between the two sums
        return before.get((name, at)) or least

    for op in sums:
        yield from ((op, at) for at, exposure in enumerate(_exposures(op)) if exposure > allowed(op, at))


def _is_nested(op: Op, position: int) -> bool:
    """Whether an operand is a sum that another sum reads."""
    is_added = any(each.type in _SUMS for each, _ in once_inlined(op, position))
    return is_added and _behind(op.flat[position]).op.type in _SUMS


def _between_bodies(bodies: list[Body]) -> Iterator[Tensor]:
    """The arguments and results of calls, through which one body's sum may use another's."""
    yield from (tensor for body in bodies for op in body.of_type(traits.CALLS) for tensor in op.flat)
    yield from (result for body in bodies[1:] for result in body.results if isinstance(result, Tensor))


def _exposures(op: Op) -> list[_Exposure]:
    """The exposure of each operand of a sum, or of a call whose function may add it to something."""
    if op.type in traits.CALLS:
        return [_exposure_inside(op, at) for at in range(len(op.flat))]
    return [_exposure(op.flat[at], _others(op, at)) for at in range(len(op.flat))]


def _exposure_inside(call: Op, position: int) -> _Exposure:
    term = call.flat[position]
    if not _exposure(term, ()):  # no sum can expose it, so the function need not be read
        return _Exposure.NONE
    sums = [(op, at) for op, at in once_inlined(call, position) if op.type in _SUMS]
    return max((_exposure(term, _others(op, at)) for op, at in sums), default=_Exposure.NONE)


def _others(total: Op, position: int) -> tuple[Tensor, ...]:
    return total.flat[:position] + total.flat[position + 1 :]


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
    return not any(sources and all(map(_is_rounded, sources)) for sources in map(_sources, whole))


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
    if tensor.op.type not in CALLERS and forwarded_operand(tensor) is None:  # the common case
        return tensor
    chain = stand_ins(tensor)
    for later, earlier in itertools.pairwise(chain):
        kind = later.op.type
        is_passed = kind in CALLERS or kind in traits.INPUTS  # into a function or out of it
        if kind in _MAY_STAY or not (is_passed or dims_of(earlier) == dims_of(later)):
            return later
    return chain[-1]
