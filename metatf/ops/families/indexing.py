"""Ops that take a part of a tensor: slices and splits. Each is decoded as Python writes an index."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from metatf.ops.examples import Draft
from metatf.ops.facts import Elements
from metatf.ops.families.base import Family
from metatf.ops.families.operands import (
    axis_in,
    decoded,
    entries,
    known,
    none_if_undecided,
    numbers,
    ranked,
    require,
    with_size,
)
from metatf.ops.sizes import Shape, Size, Sizes, Symbolic, Undecided, derived, quotient, shape_from, total

ALL = slice(None)


@dataclasses.dataclass(frozen=True)
class Computed:
    """A bound of a slice that is not constant: the entry at `position` of the op's operand `operand`."""

    operand: int
    position: int
    size: Symbolic | None
    """The open size that it is, if that is known."""


Entry: TypeAlias = int | Computed | slice | None
"""What Python writes for one axis: a position, which drops the axis; a range; or `None` for a new axis."""

Index: TypeAlias = tuple[Entry, ...]
"""An entry for each axis of the source, and for each new one. A range's step is `None` if it is 1."""


class Indexing(Family):
    """Ops whose results are parts of one operand."""

    flops_per_element = 0
    moves_elements = is_computable = True

    @property
    def source(self) -> int:
        """The position of the operand that it takes from."""
        return self.data.start or 0

    @none_if_undecided
    def index(self, output: int = 0) -> Index:
        """The index with which `source[index]` is that output, and fails when it does; or `None`."""
        return self._index(ranked(self.inputs[self.source]), output)

    def _index(self, sizes: Sizes, output: int) -> Index:
        raise Undecided

    def entries(self) -> list[Elements]:
        listed, parts = entries(self.inputs[self.source]), []
        for output in range(len(self.outputs)):
            entry, *others = known(self.index(output))
            bounds = (entry.start, entry.stop) if isinstance(entry, slice) else (entry,)
            require(not others and not any(isinstance(bound, Computed) for bound in bounds))
            parts.append(listed[entry] if isinstance(entry, slice) else (listed[entry],))  # type: ignore[index]
        return parts

    @staticmethod
    def build(mt: Any, tensor: Any, index: Sequence[Any]) -> Any:
        """The term for `tensor[index]`, built by `mt`.

        An entry is a number, a slice of numbers, `None`, `...`, or an int32 scalar term for a position.
        """
        masks = dict.fromkeys(["begin", "end", "ellipsis", "new_axis", "shrink_axis"], 0)
        rows: list[tuple[Any, Any, int]] = []
        for position, entry in enumerate(index):
            if isinstance(entry, slice):
                masks["begin"] |= (entry.start is None) << position
                masks["end"] |= (entry.stop is None) << position
                rows.append((entry.start or 0, entry.stop or 0, entry.step or 1))
            elif entry is None or entry is Ellipsis:
                masks["new_axis" if entry is None else "ellipsis"] |= 1 << position
                rows.append((0, 0, 1))
            else:
                masks["shrink_axis"] |= 1 << position
                rows.append((entry, entry + 1, 1))
        is_wide = any(isinstance(bound, int) and abs(bound) >= 2**31 for row in rows for bound in row)
        dtype = np.int64 if is_wide else np.int32  # converters prefer int32

        def vector(bounds: Sequence[Any]) -> Any:
            if all(isinstance(bound, int) for bound in bounds):
                return np.array(bounds, dtype)
            return mt.Pack([np.array(bound, dtype) if isinstance(bound, int) else bound for bound in bounds])

        vectors = [vector([row[column] for row in rows]) for column in range(3)]
        return mt.StridedSlice(tensor, *vectors, **{f"{name}_mask": mask for name, mask in masks.items()})


def index_along(axis: int, rank: int, entry: Entry) -> Index:
    """The index that has `entry` for one axis, and takes the others whole."""
    return (*[ALL] * axis, entry, *[ALL] * (rank - axis - 1))


class Slice(Indexing):
    """Ops that take one block of a tensor, which may have strides."""

    keeps_fill = True

    @property
    def dropped_axes(self) -> int:
        """How many axes it drops by taking one position of each. That is known even if the index is not."""
        return self.attr.get("shrink_axis_mask", 0).bit_count()

    def without_new_axes(self) -> tuple[list[int], dict[str, int]] | None:
        """The axes to add to the source, in that order, and the masks that then give the same result.

        It is `None` if the slice adds no axis. It needs neither a rank nor constant bounds.
        """
        added = self.attr.get("new_axis_mask", 0) & ~self.attr.get("ellipsis_mask", 0)
        (length,) = self.inputs[1].dims or (None,)
        if not added or length is None:
            return None
        masks = {key: self.attr[key] | added for key in ("begin_mask", "end_mask")}
        masks["shrink_axis_mask"] = self.attr["shrink_axis_mask"] & ~added
        masks["ellipsis_mask"] = self.attr["ellipsis_mask"]
        ellipsis = masks["ellipsis_mask"].bit_length() - 1 if masks["ellipsis_mask"] else length
        positions = [position for position in range(length) if added >> position & 1]
        from_the_back = [position - length for position in reversed(positions) if position > ellipsis]
        return [position for position in positions if position < ellipsis] + from_the_back, masks

    @classmethod
    def _draft_block(cls, draft: Draft) -> tuple[tuple[int, ...], list[int], list[int]]:
        """The shape of the source, and the begin and end of a block in it."""
        shape, random = draft.dims(0, draft.shape(1)), draft.random
        if random.random() < 0.4:
            return shape, [0] * len(shape), list(shape)
        begin = [random.randrange(size) for size in shape]
        return shape, begin, [random.randint(at + 1, size) for at, size in zip(begin, shape, strict=True)]


class SizedSlice(Slice, ops="Slice"):
    """A block given by its first corner and its sizes. Unlike a Python slice, it fails if it sticks out."""

    def shape(self) -> Shape:
        x, begin, size = self.inputs
        sizes, starts, lengths = ranked(x), entries(begin), entries(size)
        require(len(sizes) == len(starts) == len(lengths))
        return shape_from(map(_block_size, sizes, starts, lengths))

    def _index(self, sizes: Sizes, output: int) -> Index:
        index = []
        for size, start, length in zip(sizes, numbers(self.inputs[1]), entries(self.inputs[2]), strict=True):
            kept = _block_size(size, start, length)
            if start == 0 and kept == size:
                index.append(ALL)
            elif isinstance(size, int) and isinstance(kept, int):
                index.append(slice(start, start + kept))
            else:
                raise Undecided
        return tuple(index)

    @classmethod
    def example(cls, draft: Draft) -> None:
        shape, begin, end = cls._draft_block(draft)
        draft.operand(1, value=begin)
        sizes = np.subtract(end, begin).tolist()
        some_open = [draft.random.choice([size, -1]) for size in sizes]
        draft.operand(2, value=draft.random.choice([sizes, sizes, [-1] * len(shape), some_open]))


def _block_size(size: Size, start: Size | None, length: Size | None) -> Size | None:
    require(not (isinstance(start, int) and start < 0) and not (isinstance(length, int) and length < -1))
    if isinstance(size, int) and isinstance(start, int):
        require(start + (max(length, 0) if isinstance(length, int) else 0) <= size)
    if length != -1:
        return length
    return total([size, -start]) if isinstance(start, int) else None


class StridedSlice(Slice, ops="StridedSlice"):
    max_rank = 8

    @decoded
    def subscript(self) -> tuple[Entry | EllipsisType, ...]:
        """The index as it was written, which may have `...` and leave out the last axes. It needs no rank."""
        attr, (_, begin, end, strides) = self.attr, self.inputs
        starts, stops, steps = entries(begin), entries(end), numbers(strides)
        ellipsis, new_axes, shrinks = attr["ellipsis_mask"], attr["new_axis_mask"], attr["shrink_axis_mask"]
        require(len(starts) == len(stops) == len(steps) < 32 and 0 not in steps)
        require(ellipsis.bit_count() <= 1 and not (ellipsis | new_axes) >> len(steps))
        written: list[Entry | EllipsisType] = []
        for position, step in enumerate(steps):
            bit = 1 << position
            start = None if attr["begin_mask"] & bit else _bound(starts, 1, position)
            stop = None if attr["end_mask"] & bit else _bound(stops, 2, position)
            if (ellipsis | new_axes) & bit:
                written.append(... if ellipsis & bit else None)
            elif shrinks & bit:
                require(step > 0 and start is not None and stop is not None)
                written.append(start)
            else:
                written.append(slice(start, stop, None if step == 1 else step))
        return tuple(written)

    def _index(self, sizes: Sizes, output: int) -> Index:
        written = known(self.subscript)
        skipped = len(sizes) - len(written) + written.count(None) + written.count(...)
        require(skipped >= 0)
        at = written.index(...) if ... in written else len(written)
        index: Any = (*written[:at], *[ALL] * skipped, *written[at + 1 :])
        for entry, size in zip([entry for entry in index if entry is not None], sizes, strict=True):
            if not isinstance(entry, slice):
                is_checked = isinstance(size, int) and isinstance(entry, int)
                require(-size <= entry < size if is_checked else size != 0)  # type: ignore[operator]
        return index

    def shape(self) -> Shape:
        sizes = ranked(self.inputs[0])
        remaining, result = iter(sizes), list[Size | None]()
        for entry in self._index(sizes, 0):
            size = 1 if entry is None else next(remaining)
            if entry is None or entry is ALL:
                result.append(size)
            elif isinstance(entry, slice):
                result.append(_range_size(size, entry))
        return shape_from(result)

    @classmethod
    def example(cls, draft: Draft) -> None:
        (shape, begin, end), random = cls._draft_block(draft), draft.random
        steps = [random.choice([1, 1, 1, 1, 2, 3, -1, -1, -2]) for _ in shape]
        for axis, size in enumerate(shape):
            if steps[axis] < 0:
                begin[axis], end[axis] = end[axis] - 1, begin[axis] - 1 - size
            elif random.random() < 0.25:
                begin[axis], end[axis] = begin[axis] - size, end[axis] + random.choice([0, 5])
        count = random.choice([len(shape), len(shape), random.randint(1, len(shape))])
        for position, values in enumerate([begin, end, steps], 1):
            draft.operand(position, value=values[:count])
        for mask in ("begin_mask", "end_mask", "shrink_axis_mask"):
            draft.attr(mask, 0, 0, 1, random.randrange(2**count))
        for mask in ("ellipsis_mask", "new_axis_mask"):
            draft.attr(mask, 0, 0, 0, 1 << random.randrange(count))


def _bound(bounds: Elements, operand: int, position: int) -> int | Computed:
    bound = bounds[position]
    return bound if isinstance(bound, int) else Computed(operand, position, bound)


def _range_size(size: Size, entry: slice) -> Size | None:
    """How many elements a Python slice takes of an axis."""
    computed = [bound for bound in (entry.start, entry.stop) if isinstance(bound, Computed)]
    if isinstance(size, int) and not computed:
        return len(range(size)[entry])
    require(size != 0)
    if any(bound.size is None for bound in computed):
        return None
    start, stop = (
        bound.size if isinstance(bound, Computed) else bound for bound in (entry.start, entry.stop)
    )
    step = entry.step or 1
    if (step == 1 and start in (None, 0) and stop in (None, size)) or (step, start, stop) == (-1, None, None):
        return size
    return derived("slice", size, start, stop, step)


class Split(Indexing):
    """Ops that cut a tensor into several along one axis."""

    @decoded
    def axis(self) -> int:
        """The axis that it cuts, counted from the front."""
        return axis_in(self.inputs[2 if self.source == 0 else 0], len(ranked(self.inputs[self.source])))

    def _index(self, sizes: Sizes, output: int) -> Index:
        axis = known(self.axis)
        lengths: Any = [ranked(part)[axis] for part in self.outputs[: output + 1]]
        require(all(isinstance(size, int) for size in (sizes[axis], *lengths)))  # the op checks an open size
        return index_along(axis, len(sizes), slice(sum(lengths[:-1]), sum(lengths)))


class EvenSplit(Split, ops="Split"):
    data = slice(1, 2)

    def shape(self) -> list[Shape]:
        sizes, count, axis = ranked(self.inputs[1]), self.attr["num_split"], known(self.axis)
        size = sizes[axis]
        require(count > 0 and (isinstance(size, Symbolic) or size % count == 0))
        return [with_size(sizes, axis, quotient(size, count))] * count

    @classmethod
    def example(cls, draft: Draft) -> None:
        count, shape = draft.attr("num_split", 1, 2, 3), draft.shape(1)
        draft.operand(0, value=draft.axis(len(draft.dims(1, [size * count for size in shape]))))


class UnevenSplit(Split, ops="SplitV"):
    def shape(self) -> list[Shape]:
        sizes, parts, axis = ranked(self.inputs[0]), numbers(self.inputs[1]), known(self.axis)
        require(len(parts) == self.attr["num_split"] > 1 and min(parts) >= 0)
        require(sizes[axis] == sum(parts) or isinstance(sizes[axis], Symbolic))
        return [with_size(sizes, axis, part) for part in parts]

    @classmethod
    def example(cls, draft: Draft) -> None:
        count, shape = draft.attr("num_split", 2, 3), draft.dims(0, draft.shape(1))
        axis = draft.axis(len(shape))
        cuts = sorted(draft.random.randint(0, shape[axis]) for _ in range(count - 1))
        draft.operand(1, value=np.diff([0, *cuts, shape[axis]]))
        draft.operand(2, value=axis)


class Unpack(Split, ops="Unpack"):
    @decoded
    def axis(self) -> int:
        return axis_in(self.attr["axis"], len(ranked(self.inputs[0])))

    def shape(self) -> list[Shape]:
        sizes, axis = ranked(self.inputs[0]), known(self.axis)
        require(sizes[axis] == self.attr["num"] or isinstance(sizes[axis], Symbolic))
        return [sizes[:axis] + sizes[axis + 1 :]] * self.attr["num"]

    def _index(self, sizes: Sizes, output: int) -> Index:
        require(sizes[known(self.axis)] == self.attr["num"])  # the op checks an open size
        return index_along(known(self.axis), len(sizes), output)

    @classmethod
    def example(cls, draft: Draft) -> None:
        shape = draft.dims(0, draft.shape(1))
        draft.attr("num", shape[draft.attr("axis", draft.axis(len(shape)))])
