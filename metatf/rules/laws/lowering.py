"""Writes index notation as TensorFlow's fastest ops, in the cheapest order of contraction."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence

import opt_einsum

from metatf.extend import Contraction, Tensor, is_same
from metatf.meta import mt
from metatf.rewriting import Decline
from metatf.rules.conditions import MOST_BROADCAST_AXES
from metatf.rules.laws.building import (
    GUESSED_SIZE,
    guessed_count,
    index,
    reshaped,
    scalar,
    stretched,
    with_units,
)
from metatf.rules.laws.notation import Axes, Factor, Product, labels_in

_EXHAUSTIVE = 5
"""Up to this many factors, every order of contraction is tried, outer products included."""


def lowered(product: Product, guesses: Mapping[int, int] | None = None) -> Tensor:
    """The term for a product. Its order of contraction is the best if open labels have the guessed sizes."""
    return _Lowering(product).whole(guesses or {}, stretch=True)


def lowered_unbroadcast(product: Product) -> Tensor:
    """As `lowered`, but an axis along which the result only repeats has the size 1."""
    return _Lowering(product).whole({}, stretch=False)


def as_einsum(product: Product) -> Tensor:
    """A product of two factors as one `Einsum`."""
    lowering = _Lowering(product)
    kept = [label for label in labels_in(product.output) if label in product.used_labels()]
    return lowering.finished(lowering.einsum(product.factors, kept), stretch=True)


def _single(labels: Iterable[int]) -> Axes:
    return tuple((label,) for label in labels)


def _among(labels: Iterable[int], others: Collection[int]) -> tuple[int, ...]:
    return tuple(label for label in dict.fromkeys(labels) if label in others)


@functools.lru_cache(maxsize=4096)
def _contraction_order(
    inputs: tuple[frozenset[int], ...], output: frozenset[int], label_sizes: tuple[tuple[int, int], ...]
) -> Sequence[tuple[int, ...]]:
    # Along an axis of size 1, an outer product would tie with a matrix product.
    is_exhaustive = len(inputs) <= _EXHAUSTIVE and all(size > 1 for _, size in label_sizes)
    search = opt_einsum.paths.optimal if is_exhaustive else opt_einsum.paths.dynamic_programming
    return search(list(inputs), output, dict(label_sizes))


class _Lowering:
    """The steps from the factors of one product to its term. Each gives a factor for what it has built."""

    def __init__(self, product: Product) -> None:
        self.product = product
        self.output = labels_in(product.output)
        self.broadcast = product.broadcast_labels()

    def count(self, factor: Factor) -> int:
        return guessed_count(self.product.sizes[label] for label in factor.labels)

    def whole(self, guesses: Mapping[int, int], stretch: bool) -> Tensor:
        product = self.product
        factors = list(map(self.diagonal, product.factors))
        if any(sum(label in factor.labels for factor in factors) != 1 for label in product.averaged):
            raise Decline("a mean over an open size needs that axis in exactly one factor")
        for position, factor in enumerate(factors):
            needed = self.needed(factors[:position] + factors[position + 1 :])
            factors[position] = self.summed(factor, needed)
        if product.scale != 1 or not factors:
            factors.append(Factor(scalar(product.scale, product.dtype), ()))
        sizes = tuple(
            (key, size if isinstance(size, int) else guesses.get(key, GUESSED_SIZE))
            for key, size in product.sizes.items()
        )
        inputs = tuple(frozenset(factor.labels) for factor in factors)
        output = frozenset(self.output) & product.used_labels()
        for step in _contraction_order(inputs, output, sizes) if len(factors) > 1 else ():
            first, second = (factors[position] for position in sorted(step))
            factors = [factor for position, factor in enumerate(factors) if position not in step]
            factors.append(self.contracted(first, second, self.needed(factors)))
        return self.finished(factors[0], stretch)

    def needed(self, others: Iterable[Factor]) -> set[int]:
        return {*self.output, *(label for factor in others for label in factor.labels)}

    def finished(self, factor: Factor, stretch: bool) -> Tensor:
        """A factor that has only labels of the output, in the output's shape."""
        axes = self.product.output
        if any(len(axis) > 1 and _among(axis, self.broadcast) for axis in axes):
            raise Decline("an axis that may be broadcast cannot be merged with another")
        if not stretch:
            axes = tuple(axis if _among(axis, factor.labels) else () for axis in axes)
        labels = labels_in(axes)
        if len(labels) == len(factor.labels):
            return self.arranged(factor, axes)
        is_tiled = any(0 < len(_among(axis, factor.labels)) < len(axis) for axis in axes)
        wide = _single(labels) if is_tiled else axes
        if len(wide) > MOST_BROADCAST_AXES:
            raise Decline("the result has too many axes to broadcast")
        narrow = self.arranged(factor, tuple(_among(axis, factor.labels) for axis in wide))
        return self.reshaped(Factor(stretched(narrow, list(map(self.product.size, wide))), wide), axes)

    def reshaped(self, factor: Factor, axes: Axes) -> Tensor:
        """A factor with its labels, in their order, grouped into other axes."""
        if [axis for axis in factor.axes if axis] != [axis for axis in axes if axis]:
            return reshaped(factor.tensor, list(map(self.product.size, axes)))
        dropped, added = ([at for at, axis in enumerate(side) if not axis] for side in (factor.axes, axes))
        return with_units(factor.tensor, dropped, added)

    def arranged(self, factor: Factor, axes: Axes) -> Tensor:
        """A factor with its labels in another order and grouping."""
        have, wanted = factor.labels, labels_in(axes)
        if have != wanted:
            if len(have) > MOST_BROADCAST_AXES + 1:
                raise Decline("a factor has too many axes to transpose")
            flat = self.reshaped(factor, _single(have))
            factor = Factor(mt.transpose(flat, index(tuple(map(have.index, wanted)))), _single(wanted))
        return self.reshaped(factor, axes)

    def diagonal(self, factor: Factor) -> Factor:
        """A factor with each of its labels once."""
        labels = list(dict.fromkeys(factor.labels))
        if len(labels) == len(factor.labels):
            return factor
        if labels == labels_in(factor.axes[:-1]) and factor.axes[-1] == factor.axes[-2]:
            return Factor(mt.matrixdiagpart(factor.tensor), factor.axes[:-1])
        return self.einsum([factor], labels)

    def einsum(self, factors: Sequence[Factor], labels: Sequence[int]) -> Factor:
        if len(factors) > 1 and self.broadcast.intersection(*(factor.labels for factor in factors)):
            raise Decline("a named axis of an einsum does not broadcast")
        operands = [self.reshaped(factor, _single(factor.labels)) for factor in factors]
        result = Contraction.einsum(mt, operands, [factor.labels for factor in factors], labels)
        return Factor(result, _single(labels))

    def summed(self, factor: Factor, needed: Collection[int]) -> Factor:
        """A factor, summed over the labels that are not needed."""
        averaged = set(_among(factor.labels, self.product.averaged))
        for labels, reduce in (averaged, mt.mean), ({*factor.labels} - {*needed} - averaged, mt.sum):
            if not labels:
                continue
            if any(0 < len(_among(axis, labels)) < len(axis) for axis in factor.axes):
                factor = Factor(self.reshaped(factor, _single(factor.labels)), _single(factor.labels))
            gone = tuple(position for position, axis in enumerate(factor.axes) if _among(axis, labels))
            kept = tuple(axis for position, axis in enumerate(factor.axes) if position not in gone)
            factor = Factor(reduce(factor.tensor, index(gone)), kept)
        return factor

    def contracted(self, a: Factor, b: Factor, needed: Collection[int]) -> Factor:
        """The product of two factors, summed over the labels that are not needed."""
        if {*a.labels, *b.labels} <= {*needed} or {*a.labels} == {*b.labels}:
            return self.summed(self.multiplied(a, b), needed)
        return self.matrix_product(*self.left_and_right(a, b, needed), needed)

    def left_and_right(self, a: Factor, b: Factor, needed: Collection[int]) -> tuple[Factor, Factor]:
        """The order of two factors of a matrix product that leaves the least to transpose or reshape."""
        for vector, matrix in (a, b), (b, a):
            if {*vector.labels} <= {*matrix.labels}:
                is_row = bool(vector.axes[-1]) and (() in vector.axes or matrix.labels[-1] in needed)
                return (vector, matrix) if is_row else (matrix, vector)
        # The last product follows the order of the output. An earlier one avoids transposing its operands.
        order = self.output if {*needed} <= {*self.output} else ()
        first = next((label for label in order if (label in a.labels) != (label in b.labels)), None)
        is_swapped = (
            a.labels[-1] in needed and b.labels[-1] not in needed if first is None else first in b.labels
        )
        return (b, a) if is_swapped else (a, b)

    def multiplied(self, a: Factor, b: Factor) -> Factor:
        """The product of two factors, element by element, in the layout of the larger."""
        if self.count(a) < self.count(b):
            a, b = b, a
        if is_same(a.tensor, b.tensor) and a.axes == b.axes:
            return Factor(mt.square(a.tensor), a.axes)
        labels = _among([*a.labels, *b.labels], self.product.sizes)
        fits = all(len(_among(x, b.labels)) in (0, len(x)) for x in a.axes)
        merges_broadcast = any(len(x) > 1 and _among(x, self.broadcast) for x in a.axes)
        if len(labels) == len(a.labels) and fits and not merges_broadcast:
            axes = a.axes
        else:
            axes = _single(_among(self.output, labels) if {*labels} <= {*self.output} else labels)
        if len(axes) > MOST_BROADCAST_AXES:
            raise Decline("the product has too many axes to broadcast")
        operands = []
        for factor in a, b:
            own = tuple(_among(axis, factor.labels) for axis in axes)
            # Broadcasting supplies leading axes of size 1, as long as one operand has the full rank.
            while factor is b and len(own) > len(b.axes) and not own[0]:
                own = own[1:]
            operands.append(self.arranged(factor, own))
        return Factor(mt.mul(*operands), axes)

    def matrix_product(self, a: Factor, b: Factor, needed: Collection[int]) -> Factor:
        shared = _among(max(a, b, key=self.count).labels, {*a.labels} & {*b.labels})
        batch = _single(_among(shared, needed))
        inner = tuple(label for label in shared if label not in needed)
        rows, columns = (tuple(label for label in side.labels if label not in shared) for side in (a, b))
        open_labels = [it for it in {*a.labels, *b.labels} if not isinstance(self.product.sizes[it], int)]
        if len(open_labels) > 1 and max(map(len, (inner, rows, columns))) > 1:
            # No constant shape merges or splits these axes.
            labels = [*labels_in(batch), *rows, *columns]
            return self.einsum([a, b], _among(self.output, labels) if {*labels} <= {*self.output} else labels)
        operands, flips = [], []
        for factor, first, second in (a, rows, inner), (b, inner, columns):
            flipped = (*batch, second, first)
            is_flipped = factor.labels == labels_in(flipped) and (
                factor.axes == flipped or bool(first and second)
            )
            flips.append(is_flipped)
            operands.append(self.arranged(factor, flipped if is_flipped else (*batch, first, second)))
        left, right = operands
        return Factor(Contraction.matmul(mt, left, right, flips, bool(batch)), (*batch, rows, columns))
