"""Slices, splits and gathers, read as one pick for each axis that they select from."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from metatf.extend import Gather, Indexing, Op, Size, Tensor, family_of
from metatf.meta import mt
from metatf.rewriting import Decline
from metatf.rules.conditions import MOST_AXES
from metatf.rules.laws.building import index, known, reshaped, sizes, with_units


class PerExample(NamedTuple):
    """A matrix of indices, with a row for each position of axis 0."""

    indices: Tensor


class Position(NamedTuple):
    """An index that is computed. A negative one counts from the end."""

    scalar: Tensor


Pick = int | slice | Tensor | PerExample | Position
"""Which positions of an axis to keep: one, a range, or those at some indices. The axis itself stays."""


def picked(tensor: Tensor, axis: int, pick: Pick) -> Tensor:
    """The positions of one axis that a pick keeps."""
    if isinstance(pick, Tensor):
        return mt.gatherv2(tensor, pick, index(axis))
    if isinstance(pick, PerExample):
        return mt.gatherv2(tensor, pick.indices, index(axis), batch_dims=1)
    if _keeps_all(pick, sizes(tensor)[axis]):
        return tensor
    if len(sizes(tensor)) > MOST_AXES:
        raise Decline(f"a slice takes at most {MOST_AXES} axes")
    part = Indexing.build(
        mt, tensor, [*[slice(None)] * axis, pick.scalar if isinstance(pick, Position) else pick]
    )
    # A range of an open axis has an open size. An index has the size 1, or fails as the original does.
    return part if isinstance(pick, slice) else with_units(part, [], [axis])


def _keeps_all(pick: Pick, size: Size) -> bool:
    if not isinstance(pick, slice):
        return False
    if isinstance(size, int):
        return range(size)[pick] == range(size)
    return pick.start in (None, 0) and pick.stop is None and pick.step in (None, 1)


def may_keep_nothing(pick: Pick, size: Size) -> bool:
    """Whether a pick may leave no position of an axis that has some."""
    if isinstance(pick, slice):
        # A range of an open axis is shortest at one of the two extremes of its size.
        return not all(range(length)[pick] for length in ([size] if isinstance(size, int) else [1, 2**62]))
    indices = pick.indices if isinstance(pick, PerExample) else pick
    return isinstance(indices, Tensor) and not all(isinstance(count, int) for count in sizes(indices))


class AxisPicks(NamedTuple):
    """What a selection does to `source`: a pick for some axes, and then a change of rank.

    Attributes:
        dropped: The axes that go, once they have the size 1.
        added: The places in the result of new axes of size 1.
        indices: A gather's indices, if they have several axes. Its pick has them flat.
    """

    source: Tensor
    picks: dict[int, Pick]
    dropped: list[int]
    added: list[int]
    indices: Tensor | None = None

    def finish(self, tensor: Tensor, done: int) -> Tensor:
        """The selection's result, from a tensor in which the axis `done` is picked already."""
        for axis, pick in self.picks.items():
            if axis != done:
                tensor = picked(tensor, axis, pick)
        if self.indices is None:
            return with_units(tensor, self.dropped, self.added)
        shape = sizes(tensor)
        return reshaped(tensor, (*shape[:done], *sizes(self.indices), *shape[done + 1 :]))


def selection_of(tensor: Tensor) -> AxisPicks:
    """The picks that give `tensor`, whose op is of the family `Indexing`."""
    family = family_of(tensor.op)
    source, entries = tensor.op.flat[family.source], family.index(tensor.value_index)
    if entries is None and isinstance(family, Gather):
        return _of_gather(source, tensor.op.flat[1], known(family.axis), family.batch_dims)
    selection, axes = AxisPicks(source, {}, [], []), enumerate(sizes(source))
    for place, entry in enumerate(known(entries)):
        if entry is None:
            selection.added.append(place - len(selection.dropped))
            continue
        axis, size = next(axes)
        if not isinstance(entry, slice):
            selection.dropped.append(axis)
        if not _keeps_all(pick := _as_pick(tensor.op, entry, size), size):
            selection.picks[axis] = pick
    return selection


def _as_pick(op: Op, entry: Any, size: Size) -> Pick:
    """One entry of an op's index, for an axis of this size."""
    if isinstance(entry, slice):
        if not all(isinstance(bound, int | None) for bound in (entry.start, entry.stop)):
            raise Decline("a bound of the slice is computed")
        return entry
    if not isinstance(entry, int):
        bounds = op.flat[entry.operand]
        if bounds.op.type != "Pack" or bounds.dtype != tf.int32:
            raise Decline("the index is not computed as a scalar of its own")
        return Position(bounds.op.flat[entry.position])
    if not isinstance(size, int):
        return entry
    if not -size <= entry < size:
        raise Decline("the index is out of range")
    return slice(entry % size, entry % size + 1)


def _of_gather(source: Tensor, indices: Tensor, axis: int, batch_dims: int) -> AxisPicks:
    rank = len(sizes(indices))
    if batch_dims:
        if batch_dims != 1 or rank > 2 or not axis:
            raise Decline("the gather has more than one batch axis, or more than a row of indices for each")
        rows = PerExample(with_units(indices, [], [1] if rank == 1 else []))
        return AxisPicks(source, {axis: rows}, [axis] if rank == 1 else [], [])
    flat = indices if rank == 1 else mt.reshape(indices, index((-1,)))
    return AxisPicks(source, {axis: flat}, [] if rank else [axis], [], indices if rank > 1 else None)
