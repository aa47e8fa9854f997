"""Ops that make a tensor from sizes and scalars, and those that read a tensor's sizes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from metatf.ops.examples import Draft
from metatf.ops.facts import Elements, Facts
from metatf.ops.families.base import Axes, Family
from metatf.ops.families.operands import axis_in, entries, listed_shape, numbers, ranked, require
from metatf.ops.sizes import Shape, Unranked, derived, new_size, product, shape_from

Family.register("Const", flops_per_element=0, max_rank=None)
Family.register("Empty", flops_per_element=0, allocates=True)


class ShapeReader(Family):
    """Ops that give the shape of a tensor, or a number that follows from it."""

    flops_per_element = 0
    reads_only_shapes = allocates = True

    def shape(self) -> Shape | list[Shape]:
        return ()


class ShapeOf(ShapeReader, ops="Shape ShapeN"):
    def shape(self) -> list[Shape]:
        return [(derived("rank", repr(x.shape)) if x.sizes is None else len(x.sizes),) for x in self.inputs]

    def entries(self) -> list[Elements]:
        return list(map(ranked, self.inputs))

    def facts(self, dtypes: Sequence[tf.DType | None]) -> Sequence[Facts]:
        outputs = super().facts(dtypes)
        for output, operand in zip(outputs, self.inputs, strict=True):
            if isinstance(operand.shape, Unranked):
                output.entries = operand.shape
        return outputs


ShapeReader.register("Size", entries=lambda self: [(product(ranked(self.inputs[0])),)])
ShapeReader.register("Rank", entries=lambda self: [(len(ranked(self.inputs[0])),)])


class Fill(Family, ops="Fill"):
    data = slice(1, 2)
    flops_per_element = 0
    moves_elements = keeps_fill = is_computable = allocates = True

    def shape(self) -> Shape:
        require(not self.inputs[1].sizes)
        return listed_shape(self.inputs[0])

    @classmethod
    def example(cls, draft: Draft) -> None:
        draft.operand(0, value=draft.want.shape)
        draft.operand(1, ())


class Range(Family, ops="Range"):
    flops_per_element = 0
    is_computable = True

    def shape(self) -> Shape:
        start, limit, delta = (entries(bound, 0)[0] for bound in self.inputs)
        if isinstance(start, int) and isinstance(limit, int) and isinstance(delta, int):
            require(delta and (limit - start) * delta >= 0 and abs(limit - start) < 2**31)
            return (len(range(start, limit, delta)),)
        if start is None or limit is None or delta is None:
            return (new_size(),)
        return (limit if start == 0 and delta == 1 else derived("range", start, limit, delta),)

    def entries(self) -> list[Elements]:
        return [tuple(range(*(numbers(bound, 0)[0] for bound in self.inputs)))]

    @classmethod
    def example(cls, draft: Draft) -> None:
        random, dtype = draft.random, draft.want.dtype
        start, step = random.choice([0, 0, 1, 3]), random.choice([1, 1, 2, 3])
        values = np.array([start, start + random.randint(1, 7), step])
        if not dtype.is_unsigned:
            values = values * random.choice([1, 1, -1]) - np.array([1, 1, 0]) * random.choice([0, 0, 2])
        for position, value in enumerate(values * random.choice([1, 1, 0.5] if dtype.is_floating else [1])):
            draft.operand(position, value=value)


class OneHot(Family, ops="OneHot"):
    flops_per_element = 0
    is_computable = True

    def shape(self) -> Shape:
        sizes, (depth,) = ranked(self.inputs[0]), entries(self.inputs[1], 0)
        require(self.attr["axis"] >= -1 and not (isinstance(depth, int) and depth < 0))
        at = axis_in(self.attr["axis"], len(sizes) + 1)
        return shape_from([*sizes[:at], depth, *sizes[at:]])

    def axis_map(self, axis: int) -> Axes | None:
        at = axis_in(self.attr["axis"], len(ranked(self.outputs[0])))
        return None if axis == at else [axis - (axis > at)]

    @classmethod
    def example(cls, draft: Draft) -> None:
        random = draft.random
        draft.operand(0, draft.want.shape[:-1], dtype=random.choice([tf.int32, tf.int64]))
        draft.operand(1, value=random.choice([*draft.want.shape[-1:], 3, 10]))
        if random.random() < 0.5:
            draft.operand(2, value=1)
            draft.operand(3, value=0)
        draft.scalar(2, 1, 2)
        draft.scalar(3, 0, 1)
        draft.attr("axis", -1, -1, 0, random.randint(0, len(draft.dims(0))))


class Random(Family, ops="RandomStandardNormal RandomUniform TruncatedNormal"):
    flops_per_element = 0

    def shape(self) -> Shape:
        return listed_shape(self.inputs[0])

    @classmethod
    def example(cls, draft: Draft) -> None:
        draft.operand(0, value=draft.want.shape)


class StatelessRandom(
    Family, ops="StatelessRandomNormalV2 StatelessRandomUniformV2 StatelessTruncatedNormalV2"
):
    flops_per_element = 0

    def shape(self) -> Shape:
        shape, key, counter, algorithm = self.inputs
        require(key.sizes == (1,) and ranked(counter, 1) and algorithm.sizes == ())
        return listed_shape(shape)
