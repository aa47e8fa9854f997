"""Index notation: a tensor as a sum over a product of factors, with labels on their axes.

Matrix products, einsums, sums, transposes, reshapes, diagonals and broadcasts are all such products. An axis
has a tuple of labels: none if its size is 1, and several where a reshape has merged axes.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from metatf.extend import Size, Tensor, identity_of
from metatf.rewriting import Decline
from metatf.rules.conditions import WIDE_FLOATS
from metatf.rules.laws.building import fixed, is_broadcast, sizes

Axis = tuple[int, ...]
Axes = tuple[Axis, ...]


def labels_in(axes: Iterable[Axis]) -> list[int]:
    return [label for axis in axes for label in axis]


class Factor(NamedTuple):
    """A tensor in a product, and the labels of its axes."""

    tensor: Tensor
    axes: Axes

    @property
    def labels(self) -> list[int]:
        return labels_in(self.axes)


@dataclasses.dataclass
class Product:
    """`scale` times the product of the factors, summed over each label that the output lacks.

    A label of the output that no factor has is a broadcast. One that a factor has twice is a diagonal.

    Attributes:
        sizes: The size of each label.
        averaged: The summed labels of open size that the result is also divided by.
        labels_units: Whether an axis of size 1 gets a label too, so that a vector stays a matrix.
    """

    dtype: tf.DType
    factors: list[Factor]
    output: Axes
    sizes: dict[int, Size]
    scale: float = 1.0
    averaged: Axis = ()
    labels_units: bool = False

    @classmethod
    def of(cls, tensor: Tensor, labels_units: bool = False) -> Product:
        """The product whose one factor is `tensor`."""
        if tensor.dtype not in WIDE_FLOATS:
            raise Decline("the tensor is neither float32 nor float64")
        product = cls(tensor.dtype, [], (), {}, labels_units=labels_units)
        product.output = tuple(map(product.new_axis, sizes(tensor)))
        product.factors.append(Factor(tensor, product.output))
        return product

    def copy(self) -> Product:
        result = Product(**vars(self))
        result.factors, result.sizes = [*self.factors], {**self.sizes}
        return result

    def new_axis(self, *equal_sizes: Size) -> Axis:
        """An axis with a new label. Its size is the first of `equal_sizes`, or a number among them."""
        size = next((size for size in equal_sizes if isinstance(size, int)), equal_sizes[0])
        if size == 1 and not self.labels_units:
            return ()
        label = max(self.sizes, default=-1) + 1
        self.sizes[label] = size
        return (label,)

    def size(self, axis: Iterable[int]) -> Size:
        return math.prod(self.sizes[label] for label in axis)

    def used_labels(self) -> set[int]:
        """The labels that some factor has."""
        return {label for factor in self.factors for label in factor.labels}

    def broadcast_labels(self) -> set[int]:
        """The labels of the output along which some factor may have the size 1, and be broadcast.

        A product of inputs with open batch sizes has one. Only ops that broadcast may work along it.
        """
        return {
            axis[0]
            for factor in self.factors
            for axis, size in zip(factor.axes, sizes(factor.tensor), strict=True)
            if len(axis) == 1 and is_broadcast(self.sizes[axis[0]]) and size != self.sizes[axis[0]]
        }

    def operand_axes(self, operand: Sequence[Size], result: Sequence[Size], axes: Sequence[Axis]) -> Axes:
        """The axes of an operand that is broadcast to a result, given the sizes of both.

        An open size may be 1. So it has to equal the result's, unless its label is one of `broadcast_labels`.
        """
        extra = len(result) - len(operand)
        found = []
        for size, whole, axis in zip(operand, result[extra:], axes[extra:], strict=True):
            if size not in (whole, 1):
                is_kept = len(axis) == 1 and axis in self.output and labels_in(axes).count(axis[0]) == 1
                if not (is_kept and is_broadcast(self.size(axis))):
                    raise Decline("an open size may or may not be broadcast")
            found.append(() if size == 1 else axis)
        return tuple(found)

    def with_operand(self, position: int, operand: Tensor) -> Product:
        """A copy in which an operand that is broadcast to one factor takes that factor's place."""
        result, (tensor, axes) = self.copy(), self.factors[position]
        result.factors[position] = Factor(operand, self.operand_axes(sizes(operand), sizes(tensor), axes))
        return result

    def relabel(self, old: int, new: Axis) -> None:
        """Put the labels `new` wherever `old` stands."""

        def changed(axes: Axes) -> Axes:
            return tuple(tuple(labels_in(new if it == old else (it,) for it in axis)) for axis in axes)

        self.factors = [Factor(factor.tensor, changed(factor.axes)) for factor in self.factors]
        self.output, (self.averaged,) = changed(self.output), changed((self.averaged,))
        del self.sizes[old]

    def regrouped(self, labels: Sequence[int], shape: Sequence[Size]) -> Axes:
        """The axes of a shape that has the same elements in the same order. It may split labels."""
        remaining, axes = list(labels), list[Axis]()
        for size in shape:
            axes.append(())
            while (have := self.size(axes[-1])) != size:
                if not remaining:
                    raise Decline("the sizes of the two shapes do not line up")
                label = remaining[0]
                if isinstance(size, int) and fixed(have) * fixed(self.sizes[label]) > size:
                    if label in labels_in(axes):
                        raise Decline("the reshape would split a diagonal")
                    parts = self._split(label, size, fixed(have))
                    remaining = labels_in(parts if it == label else (it,) for it in remaining)
                axes[-1] += (remaining.pop(0),)
        if remaining:
            raise Decline("the sizes of the two shapes do not line up")
        return tuple(axes)

    def _split(self, label: int, wanted: int, have: int) -> Axis:
        major, size = wanted // have, fixed(self.sizes[label])
        if wanted % have or size % major:
            raise Decline("the new axes cut across the old ones")
        parts = self.new_axis(major) + self.new_axis(size // major)
        self.relabel(label, parts)
        return parts

    def drop_unused_labels(self) -> None:
        """Drop the labels that neither a factor nor the output has. A sum over one only scales the result."""
        for label in sorted(self.sizes.keys() - self.used_labels() - set(labels_in(self.output))):
            size = self.sizes.pop(label)
            if label in self.averaged:
                raise Decline("a mean over an open size that no factor has is nan if that size is 0")
            self.scale *= fixed(size)
        if not 1e-30 < abs(self.scale) < 1e30:
            raise Decline("the product's scale is extreme")

    def key(self) -> Hashable:
        """What two products share if they differ only in their scale and in the names of their labels."""
        names: dict[int, int] = {}

        def renamed(axes: Axes) -> Hashable:
            return tuple(
                tuple((names.setdefault(label, len(names)), self.sizes[label]) for label in axis)
                for axis in axes
            )

        output = renamed(self.output)
        factors = tuple((identity_of(factor.tensor), renamed(factor.axes)) for factor in self.factors)
        return self.dtype, output, factors, renamed((self.averaged,))
