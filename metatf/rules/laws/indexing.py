"""Slices and gathers, read as one pick for each axis that they select from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from metatf.extend import Op, Tensor, value_of
from metatf.meta import mt
from metatf.meta.facts import Size
from metatf.rewriting import Decline
from metatf.rules.laws.building import (
    axes_in,
    fixed,
    index,
    integers,
    reshaped,
    sizes,
    with_units,
)

GATHERS = frozenset(["Gather", "GatherV2"])
SLICES = frozenset(["Slice", "StridedSlice"])
SELECTIONS = GATHERS | SLICES | {"Split", "SplitV", "Unpack"}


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
    before, own_bit = (0,) * axis, 1 << axis
    if isinstance(pick, int | Position):
        # A range of an open axis has an open size. An index has the size 1, or fails as the original does.
        strides = index((1,) * (axis + 1))
        if isinstance(pick, int):
            begin, end = index((*before, pick)), index((*before, pick + 1))
        else:
            begin, end = (
                mt.pack([*map(index, before), at]) for at in (pick.scalar, mt.addv2(pick.scalar, index(1)))
            )
        masks = {"begin_mask": own_bit - 1, "end_mask": own_bit - 1, "shrink_axis_mask": own_bit}
        return with_units(mt.stridedslice(tensor, begin, end, strides, **masks), [], [axis])
    if _is_whole(pick, tensor, axis):
        return tensor
    return mt.stridedslice(
        tensor,
        index((*before, pick.start or 0)),
        index((*before, pick.stop or 0)),
        index((*(1,) * axis, pick.step or 1)),
        begin_mask=own_bit - 1 + (own_bit if pick.start is None else 0),
        end_mask=own_bit - 1 + (own_bit if pick.stop is None else 0),
    )


def _is_whole(pick: slice, tensor: Tensor, axis: int) -> bool:
    size = sizes(tensor)[axis]
    if isinstance(size, int):
        return range(size)[pick] == range(size)
    return pick.start in (None, 0) and pick.stop is None and pick.step in (None, 1)


class Selection(NamedTuple):
    """What a slice or a gather does: its picks by axis, and then the change of rank.

    Attributes:
        dropped: The axes that go, once they have the size 1.
        added: The places in the result of new axes of size 1.
        indices: A gather's indices, if they have several axes. Its pick has them flat.
    """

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


def source_of(tensor: Tensor) -> Tensor:
    """The tensor that a selection is taken from."""
    return tensor.op.flat[1 if tensor.op.type == "Split" else 0]


def selection_of(tensor: Tensor) -> Selection:
    """How a tensor comes from its source, if its op has one of the types in `SELECTIONS`."""
    op = tensor.op
    if op.type in GATHERS:
        return _of_gather(op)
    if op.type in SLICES:
        return _of_slice(op) if op.type == "Slice" else _of_strided_slice(op)
    shape, position = sizes(source_of(tensor)), tensor.value_index
    if op.type == "Unpack":
        axis = op.node_def.attr["axis"] % len(shape)
        fixed(shape[axis])  # an open size would go unchecked
        return Selection({axis: slice(position, position + 1)}, [axis], [])
    (axis,) = axes_in(op.flat[0 if op.type == "Split" else 2], len(shape))
    fixed(shape[axis])
    *before, own = (fixed(sizes(output)[axis]) for output in op.outputs[: position + 1])
    return Selection({axis: slice(sum(before), sum(before) + own)}, [], [])


def _of_gather(op: Op) -> Selection:
    source, indices = op.flat[:2]
    (axis,) = axes_in(op.flat[2], len(sizes(source))) if op.type == "GatherV2" else (0,)
    rank = len(sizes(indices))
    if batch_dims := op.node_def.attr.get("batch_dims"):
        if batch_dims != 1 or rank > 2 or not axis:
            raise Decline
        rows = PerExample(with_units(indices, [], [1] if rank == 1 else []))
        return Selection({axis: rows}, [axis] if rank == 1 else [], [])
    flat = indices if rank == 1 else mt.reshape(indices, index((-1,)))
    return Selection({axis: flat}, [] if rank else [axis], [], indices if rank > 1 else None)


def _of_slice(op: Op) -> Selection:
    picks: dict[int, Pick] = {}
    bounds = zip(sizes(op.flat[0]), integers(op.flat[1]), integers(op.flat[2]), strict=True)
    for axis, (size, begin, count) in enumerate(bounds):
        if (begin, count) not in ((0, -1), (0, size)):
            end = fixed(size) if count == -1 else begin + count
            if not 0 <= begin < end <= fixed(size):
                raise Decline
            picks[axis] = slice(begin, end)
    return Selection(picks, [], [])


def _bounds(vector: Tensor) -> Sequence[int | Tensor]:
    """The entries of a slice's `begin` or `end`: numbers, or the scalars that compute them."""
    if vector.op.type != "Pack" or vector.dtype != tf.int32:
        return integers(vector)
    return [entry if value_of(entry) is None else integers(entry)[0] for entry in vector.op.flat]


def _one_position(at: int | Tensor, size: Size) -> Pick:
    if isinstance(at, Tensor):
        return Position(at)
    if not isinstance(size, int):
        return at
    if not -size <= at < size:
        raise Decline
    return slice(at % size, at % size + 1)


def _of_strided_slice(op: Op) -> Selection:
    source, attr = op.flat[0], op.node_def.attr
    shape = sizes(source)
    entries = list(zip(*map(_bounds, op.flat[1:3]), integers(op.flat[3]), strict=True))
    selection = Selection({}, [], [])
    axis = 0
    for position, (begin, end, step) in enumerate(entries):
        bit = 1 << position
        if attr["ellipsis_mask"] & bit:
            later = range(position + 1, len(entries))
            axis = len(shape) - sum(not attr["new_axis_mask"] >> other & 1 for other in later)
            continue
        if attr["new_axis_mask"] & bit:
            selection.added.append(axis - len(selection.dropped) + len(selection.added))
            continue
        pick: Pick
        if attr["shrink_axis_mask"] & bit:
            if attr["begin_mask"] & bit or step < 0:
                raise Decline
            selection.dropped.append(axis)
            pick = _one_position(begin, shape[axis])
        else:
            pick = slice(
                None if attr["begin_mask"] & bit else begin, None if attr["end_mask"] & bit else end, step
            )
            if isinstance(pick.start, Tensor) or isinstance(pick.stop, Tensor):
                raise Decline
        if not isinstance(pick, slice) or not _is_whole(pick, source, axis):
            selection.picks[axis] = pick
        axis += 1
    return selection
