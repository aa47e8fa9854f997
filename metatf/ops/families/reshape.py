"""Ops that give their operand another shape, and keep its elements in their order."""

from __future__ import annotations

import math
from collections import Counter

from metatf.ops.examples import Draft
from metatf.ops.facts import Elements
from metatf.ops.families.layout import Layout
from metatf.ops.families.operands import axis_in, entries, ranked, require
from metatf.ops.sizes import Shape, Size, Sizes, Symbolic, Unranked, new_size, product, quotient, shape_from


class Reshape(Layout):
    """Ops that give their operand's elements, in order, another shape."""

    keeps_order = keeps_fill = True
    max_rank = None

    def entries(self) -> list[Elements]:
        return [entries(self.inputs[0], None)]


class ToShape(Reshape, ops="Reshape"):
    def shape(self) -> Shape:
        x, shape = self.inputs
        if isinstance(shape.entries, Unranked):
            return shape.entries
        wanted = entries(shape)
        # An entry that is not known may be -1 as well.
        given = [size for size in wanted if size is not None and size != -1]
        require(wanted.count(-1) <= 1 and not any(isinstance(size, int) and size <= 0 for size in given))
        if x.sizes is None or len(wanted) - len(given) > 1:
            return shape_from(None if size == -1 else size for size in wanted)
        count, others = product(x.sizes), product(given)
        if len(given) == len(wanted):
            require(_may_be_equal(count, others) and _may_be_equal(others, count))
            return tuple(given)
        require(count != 0 and (isinstance(count, Symbolic) or _may_be_equal(others, count)))
        missing = quotient(count, others)
        require(_may_be_equal(count, others * missing))
        # An open size may be 0. The kernel then skips the empty axes on both sides, and divides the rest.
        open_sizes = Counter(size for size in given if isinstance(size, Symbolic))
        is_sure = not open_sizes or (-1 in wanted and open_sizes <= Counter(x.sizes))
        return tuple(
            (missing if is_sure else new_size()) if size is None or size == -1 else size for size in wanted
        )

    @classmethod
    def example(cls, draft: Draft) -> None:
        shape = draft.dims(0)
        shuffled = draft.random.sample(shape, len(shape))
        options = [shape, shape, shuffled, [-1], [math.prod(shape)], [1, *shuffled], [-1, *shuffled[1:]]]
        draft.operand(1, value=draft.random.choice(options))


def _may_be_equal(a: Size, b: Size) -> bool:
    if isinstance(a, Symbolic):
        return isinstance(b, Symbolic) or b % a.coefficient == 0
    return isinstance(b, Symbolic) or a == b


class ExpandDims(Reshape, ops="ExpandDims"):
    def shape(self) -> Sizes:
        sizes = ranked(self.inputs[0])
        at = axis_in(self.inputs[1], len(sizes) + 1)
        return (*sizes[:at], 1, *sizes[at:])

    @classmethod
    def example(cls, draft: Draft) -> None:
        draft.operand(1, value=draft.axis(len(draft.dims(0, draft.want.shape[:3])) + 1))


class Squeeze(Reshape, ops="Squeeze"):
    def shape(self) -> Sizes:
        sizes = ranked(self.inputs[0])
        axes = {axis_in(axis, len(sizes)) for axis in self.attr["squeeze_dims"]}
        if not axes:
            require(all(isinstance(size, int) for size in sizes))
            return tuple(size for size in sizes if size != 1)
        require(all(sizes[axis] == 1 or isinstance(sizes[axis], Symbolic) for axis in axes))
        return tuple(size for axis, size in enumerate(sizes) if axis not in axes)

    @classmethod
    def example(cls, draft: Draft) -> None:
        shape = list(draft.want.shape[:3])
        shape.insert(draft.random.randint(0, len(shape)), 1)
        ones = [axis for axis, size in enumerate(draft.dims(0, shape)) if size == 1]
        draft.attr("squeeze_dims", [], ones, ones[:1], [axis - len(draft.dims(0)) for axis in ones[-1:]])
