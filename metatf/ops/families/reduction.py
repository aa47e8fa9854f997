"""Ops that combine the elements along some axes: reductions, scans, segment sums and `TopKV2`."""

from __future__ import annotations

from typing import ClassVar

from metatf.ops.examples import Draft
from metatf.ops.facts import Elements
from metatf.ops.families.base import Axes, Family
from metatf.ops.families.operands import axis_in, count, decoded, entries, known, numbers, ranked, require
from metatf.ops.shape_arithmetic import is_size
from metatf.ops.sizes import Shape, Sizes, Symbolic, agreed_shape, product, shape_from


class Combining(Family):
    """Ops whose `flops_per_element` are for each element of the first operand."""

    flops_per_element: ClassVar[float | None] = 1

    def flops(self) -> float | None:
        return self.flops_per_element and self.flops_per_element * count(self.inputs[0])


class AlongAxes(Combining):
    """Ops that work along the axes that their second operand names."""

    is_computable = True

    @decoded
    def axes(self) -> tuple[int, ...]:
        """Those axes, counted from the front, in rising order."""
        rank = len(ranked(self.inputs[0]))
        return tuple(sorted({axis_in(axis, rank) for axis in numbers(self.inputs[1], None)}))

    @classmethod
    def example(cls, draft: Draft) -> None:
        draft.operand(1, value=draft.axis(len(draft.dims(0, draft.shape(1)))))


class Reduction(AlongAxes):
    """Ops that give one element for all those along some axes."""

    totals: ClassVar[bool] = False
    """Whether the result grows with the number of elements, as a sum does and a mean does not."""

    @property
    def keeps_rank(self) -> bool:
        """Whether the reduced axes stay, with the size 1."""
        return self.attr.get("keep_dims", False)

    def shape(self) -> Sizes:
        sizes, reduced = ranked(self.inputs[0]), known(self.axes)
        if self.keeps_rank:
            return tuple([1 if axis in reduced else size for axis, size in enumerate(sizes)])
        return tuple([size for axis, size in enumerate(sizes) if axis not in reduced])

    def axis_map(self, axis: int) -> Axes | None:
        reduced = known(self.axes)
        if self.keeps_rank:
            return None if axis in reduced else [axis]
        return [[own for own in range(len(ranked(self.inputs[0]))) if own not in reduced][axis]]

    @classmethod
    def example(cls, draft: Draft) -> None:
        random = draft.random
        rank = len(draft.dims(0, draft.shape(random.choice([0, 1, 1, 1]))))
        chosen = random.sample(range(rank), random.randint(0, rank))
        some = [axis - rank * random.randint(0, 1) for axis in chosen]
        options: list[int | list[int]] = [some, list(range(rank))]
        if rank:
            options += [[-1], draft.axis(rank)]
        draft.operand(1, value=random.choice(options))


Reduction.register("All Any Max Min")
Reduction.register("Mean", linear_in=(0,), max_rank=8)
Reduction.register("Sum", linear_in=(0,), max_rank=8, totals=True)
Reduction.register("EuclideanNorm", flops_per_element=2, totals=True)


class Prod(Reduction, ops="Prod"):
    totals = True

    def entries(self) -> list[Elements]:
        factors = entries(self.inputs[0])
        require(len(numbers(self.inputs[1], None)) == 1 and all(map(is_size, factors)))
        return [(product(map(known, factors)),)]


class ArgExtreme(Reduction, ops="ArgMax ArgMin"):
    def shape(self) -> Sizes:
        require(self.inputs[1].sizes == ())
        return super().shape()

    @classmethod
    def example(cls, draft: Draft) -> None:
        AlongAxes.example(draft)


class L2Loss(Reduction, ops="L2Loss"):
    flops_per_element = 2
    totals = True

    @decoded
    def axes(self) -> tuple[int, ...]:
        return tuple(range(len(ranked(self.inputs[0]))))

    def shape(self) -> Sizes:
        return ()

    @classmethod
    def example(cls, draft: Draft) -> None:
        draft.operand(0)


class Scan(AlongAxes):
    """Ops that keep their operand's shape, and mix its elements along some axes only."""

    def shape(self) -> Shape:
        return self.inputs[0].shape

    def axis_map(self, axis: int) -> Axes | None:
        return None if axis in known(self.axes) else [axis]


Scan.register("Cumsum", linear_in=(0,))
Scan.register("Cumprod")
Scan.register("CumulativeLogsumexp", flops_per_element=5)


class Softmax(Scan, ops="LogSoftmax"):
    flops_per_element = 5

    @decoded
    def axes(self) -> tuple[int, ...]:
        return (len(ranked(self.inputs[0], at_least=1)) - 1,)

    def shape(self) -> Shape:
        require(self.inputs[0].sizes != ())
        return self.inputs[0].shape

    @classmethod
    def example(cls, draft: Draft) -> None:
        draft.operand(0, draft.shape(1))


Softmax.register("Softmax", never_negative=True)


class Segments(
    Combining, ops="SegmentMax SegmentMin UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd"
):
    """Ops that reduce the rows that have the same id. The ids span the first axes of the data."""

    def shape(self) -> Shape:
        data, ids, *given = self.inputs
        sizes, spanned = ranked(data), ranked(ids, None if given else 1)
        agreed_shape(sizes[: len(spanned)], spanned)
        (segments,) = entries(given[0], 0) if given else (None,)
        require(segments is None or is_size(segments))
        return shape_from([segments, *sizes[len(spanned) :]])

    def axis_map(self, axis: int) -> Axes | None:
        return [axis - 1 + len(ranked(self.inputs[1]))] if axis else None

    @classmethod
    def example(cls, draft: Draft) -> None:
        rows = draft.dims(0, draft.shape(1))[0]
        draft.operand(1, value=sorted(draft.random.randrange(3) for _ in range(rows)))
        if cls.arity == 3:
            draft.operand(2, value=3)


Segments.register("SegmentMean SegmentSum UnsortedSegmentSum", linear_in=(0,))


class TopK(Combining, ops="TopKV2"):
    def shape(self) -> list[Shape]:
        (*outer, size), (k,) = ranked(self.inputs[0], at_least=1), entries(self.inputs[1], 0)
        require(not isinstance(k, int) or (k >= 0 and (isinstance(size, Symbolic) or k <= size)))
        return [shape_from([*outer, k])] * 2


Combining.register("BiasAddGrad")
Combining.register("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits", flops_per_element=7)
