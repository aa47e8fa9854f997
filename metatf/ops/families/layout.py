"""Ops that rearrange, repeat, join or pad elements, and compute nothing."""

from __future__ import annotations

import functools
from typing import ClassVar

import numpy as np

from metatf.ops.examples import Draft
from metatf.ops.facts import Elements
from metatf.ops.families.base import Axes, Family, Variant
from metatf.ops.families.operands import (
    axis_in,
    decoded,
    entries,
    known,
    listed_shape,
    numbers,
    ranked,
    require,
    with_size,
)
from metatf.ops.families.reduction import Reduction, Scan
from metatf.ops.sizes import Shape, Sizes, Undecided, Unranked, agreed_shape, broadcast, total


class Layout(Family):
    """Ops that rearrange, repeat, join or pad the elements of their `data` operands."""

    flops_per_element: ClassVar[float | None] = 0
    moves_elements = is_computable = True


Layout.register("Roll", is_computable=False)


class Transpose(Layout, ops="Transpose"):
    keeps_fill = True
    max_rank = 8

    @decoded
    def order(self) -> tuple[int, ...]:
        """The operand's axis for each axis of the result, counted from the front."""
        listed = numbers(self.inputs[1])
        order = tuple([axis_in(axis, len(listed)) for axis in listed])
        require(len(set(order)) == len(order))
        return order

    def shape(self) -> Sizes:
        order = known(self.order)
        require(order == self.inputs[1].elements)  # TensorFlow's inference rejects some negative axes
        sizes = ranked(self.inputs[0], len(order))
        return tuple([sizes[axis] for axis in order])

    def axis_map(self, axis: int) -> Axes:
        return [known(self.order)[axis]]

    @classmethod
    def example(cls, draft: Draft) -> None:
        random = draft.random

        def permutation(rank: int) -> list[int]:
            same = list(range(rank))
            shuffled = [random.sample(same, rank) for _ in range(3)]
            return random.choice([same, same[::-1], same[:-2] + same[-2:][::-1], *shuffled])

        shape = draft.shape(random.choice([0, 2, 2, 3, 3]))
        if draft.freedom(0) == 0:
            draft.operand(1, value=permutation(len(draft.dims(0, random.sample(shape, len(shape))))))
            return
        order = draft.constant(1, permutation(len(shape)))
        if order is not None:
            shape = shape if len(shape) == order.size else tuple(draft.choices.size() for _ in order.flat)
            draft.operand(0, [shape[axis] for axis in np.argsort(order)])


Variant.register("ConjugateTranspose", like="Transpose")


class Reverse(Layout, Scan, ops="ReverseV2"):
    keeps_fill = True

    def shape(self) -> Sizes:
        sizes = ranked(self.inputs[0])
        require(len(sizes) <= 8 and len(known(self.axes)) == len(numbers(self.inputs[1])))
        return sizes

    def entries(self) -> list[Elements]:
        return [entries(self.inputs[0])[:: -1 if self.axes else 1]]

    @classmethod
    def example(cls, draft: Draft) -> None:
        Reduction.example(draft)


class Repeat(Layout):
    """Ops that repeat their operand along some axes."""

    keeps_fill = True


class BroadcastTo(Repeat, ops="BroadcastTo"):
    def shape(self) -> Shape:
        sizes, wanted = self.inputs[0].sizes, listed_shape(self.inputs[1])
        if isinstance(wanted, Unranked) or sizes is None:
            return wanted
        return agreed_shape(wanted, broadcast(wanted, sizes))

    @classmethod
    def example(cls, draft: Draft) -> None:
        shape = draft.dims(0)
        draft.operand(1, value=np.broadcast_shapes(shape, draft.choices.broadcast_partner([shape])))


class Tile(Repeat, ops="Tile"):
    def shape(self) -> Sizes:
        times = listed_shape(self.inputs[1])
        if isinstance(times, Unranked):
            raise Undecided
        return tuple(size * each for size, each in zip(ranked(self.inputs[0]), times, strict=True))

    def axis_map(self, axis: int) -> Axes | None:
        return [axis] if entries(self.inputs[1])[axis] == 1 else None

    @classmethod
    def example(cls, draft: Draft) -> None:
        most = draft.random.choice([1, 2, 2, 3])
        draft.operand(1, value=[draft.random.randint(1, most) for _ in draft.dims(0)])


class Concat(Layout, ops="ConcatV2"):
    data = slice(-1)
    max_rank = 8

    @decoded
    def axis(self) -> int:
        """The axis along which it joins, counted from the front."""
        return axis_in(self.inputs[-1], len(ranked(self.inputs[0])))

    def shape(self) -> Shape:
        rank, axis = len(ranked(self.inputs[0])), known(self.axis)
        parts = [ranked(part, rank) for part in self.inputs[:-1]]
        require(len(parts) > 1)
        joined = total(sizes[axis] for sizes in parts)
        shapes: list[Shape] = [with_size(sizes, axis, joined) for sizes in parts]
        return functools.reduce(agreed_shape, shapes)

    def entries(self) -> list[Elements]:
        return [tuple(entry for part in self.inputs[:-1] for entry in entries(part))]

    def axis_map(self, axis: int) -> Axes | None:
        return None if axis == known(self.axis) else [axis] * len(self.data_inputs)

    @classmethod
    def example(cls, draft: Draft) -> None:
        shape = draft.shape(1)
        axis = draft.axis(len(shape))

        def other_length(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
            sizes = list(shapes[0])
            sizes[axis] = draft.random.choice([sizes[axis], sizes[axis], draft.choices.size()])
            return tuple(sizes)

        draft.operands(0, shape, other_length)
        draft.operand(1, value=axis)


class Pack(Layout, ops="Pack"):
    data = slice(None)

    def shape(self) -> Shape:
        shape = functools.reduce(agreed_shape, [part.shape for part in self.inputs])
        if isinstance(shape, Unranked):
            return Unranked()
        at = axis_in(self.attr["axis"], len(shape) + 1)
        return (*shape[:at], len(self.inputs), *shape[at:])

    def entries(self) -> list[Elements]:
        return [tuple([entries(scalar, 0)[0] for scalar in self.inputs])]

    def axis_map(self, axis: int) -> Axes | None:
        at = axis_in(self.attr["axis"], len(ranked(self.outputs[0])))
        return None if axis == at else [axis - (axis > at)] * len(self.inputs)

    @classmethod
    def example(cls, draft: Draft) -> None:
        first = draft.operands(0, draft.want.shape[:3])[0]
        draft.attr("axis", 0, draft.axis((first.shape.rank or 0) + 1))


class Pad(Layout, ops="Pad PadV2"):
    """Ops that add elements before and after each axis."""

    data = slice(0, 3, 2)

    @decoded
    def amounts(self) -> list[list[int]]:
        """How many elements it adds before and after each axis."""
        amounts = known(self.inputs[1].value())
        require(amounts.ndim == 2 and amounts.shape[1] == 2 and (amounts >= 0).all())
        return amounts.tolist()

    def shape(self) -> Sizes:
        pairs = zip(ranked(self.inputs[0]), known(self.amounts), strict=True)
        return tuple(total([size, *pair]) for size, pair in pairs)

    def axis_map(self, axis: int) -> Axes | None:
        return None if any(known(self.amounts)[axis]) else [axis]

    @classmethod
    def example(cls, draft: Draft) -> None:
        rank, random = len(draft.dims(0, draft.shape(1))), draft.random
        padded = random.choice([(), range(4), *[(1, 2)] * 4] if rank == 4 else [(), range(4), range(4)])
        amounts = [[random.randint(0, 2) * (axis in padded) for _ in "lr"] for axis in range(rank)]
        draft.operand(1, value=amounts)
        if cls.arity == 3:
            draft.scalar(2, 0, 0, 1)


Pad.register("MirrorPad", is_computable=False, fails_on_empty=True)


class Blocks(Layout, ops="DepthToSpace SpaceToDepth"):
    """Ops that move blocks of pixels into the channels, or back."""

    is_computable = False

    @classmethod
    def example(cls, draft: Draft) -> None:
        block = draft.attr("block_size", 2, 3, 4)
        draft.attr("data_format", "NHWC")
        least = (1, block, block, 1) if draft.type == "SpaceToDepth" else (1, 1, 1, block**2)
        draft.operand(0, [size * draft.random.randint(1, 2) for size in least])
