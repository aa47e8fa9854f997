"""Ops that take the elements at the positions that a tensor lists."""

from __future__ import annotations

from metatf.ops.examples import Draft
from metatf.ops.facts import Elements, Facts
from metatf.ops.families.base import Family
from metatf.ops.families.indexing import Index, Indexing, index_along
from metatf.ops.families.operands import axis_in, decoded, entries, known, numbers, ranked, require
from metatf.ops.sizes import Sizes, Symbolic, Undecided, shape_from


class Gather(Indexing, ops="Gather"):
    """Ops that take the positions of one axis that their second operand lists.

    `index` knows only a gather of one constant position.
    """

    @property
    def batch_dims(self) -> int:
        """How many first axes the indices share with the source, as the attr has it."""
        return self.attr.get("batch_dims", 0)

    @decoded
    def axis(self) -> int:
        """The axis that it takes from, counted from the front."""
        axis = self.inputs[2] if len(self.inputs) > 2 else self.batch_dims
        return axis_in(axis, len(ranked(self.inputs[0])))

    def shape(self) -> Sizes:
        sizes, picked, axis = ranked(self.inputs[0]), ranked(self.inputs[1]), known(self.axis)
        require(0 <= self.batch_dims <= min(axis, len(picked)))
        return sizes[:axis] + picked[self.batch_dims :] + sizes[axis + 1 :]

    def _index(self, sizes: Sizes, output: int) -> Index:
        (position,) = numbers(self.inputs[1], 0)
        require(position >= 0 and not self.batch_dims)
        return index_along(known(self.axis), len(sizes), position)

    def entries(self) -> list[Elements]:
        listed, positions = entries(self.inputs[0]), numbers(self.inputs[1], None)
        require(all(0 <= position < len(listed) for position in positions))
        return [tuple(listed[position] for position in positions)]

    @classmethod
    def example(cls, draft: Draft) -> None:
        shape = draft.dims(0, draft.shape(1))
        batch_rank = draft.attr("batch_dims", 0, 0, draft.random.randrange(len(shape))) or 0
        indices_shape = (*shape[:batch_rank], *draft.choices.shape()[:2])
        axis = draft.axis(len(shape)) if cls.arity == 3 else 0
        draft.operand(1, value=draft.choices.rng.integers(0, shape[axis], indices_shape))
        if cls.arity == 3:
            draft.operand(2, value=axis)


Gather.register("GatherV2", max_rank=8)


class ResourceGather(Family, ops="ResourceGather"):
    flops_per_element = 0

    def shape(self) -> Sizes:
        handle, indices = self.inputs
        return Gather(self.type, self.attr, [Facts(None, shape_from(handle.variable)), indices], ()).shape()


class GatherNd(Family, ops="GatherNd"):
    flops_per_element = 0
    moves_elements = True

    def shape(self) -> Sizes:
        *outer, depth = ranked(self.inputs[1], at_least=1)
        if isinstance(depth, Symbolic):
            raise Undecided
        return (*outer, *ranked(self.inputs[0], at_least=depth)[depth:])

    @classmethod
    def example(cls, draft: Draft) -> None:
        shape = draft.dims(0, draft.shape(1))
        spanned = shape[: draft.random.randint(1, len(shape))]
        draft.operand(1, value=draft.choices.rng.integers(0, spanned, (draft.choices.size(), len(spanned))))
