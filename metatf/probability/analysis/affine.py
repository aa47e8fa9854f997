"""Reads a tensor as an affine function of a block: a sparse matrix whose entries may be tensors."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from metatf.extend import Contraction, Reduction, Tensor, family_of, identity_of, postorder
from metatf.probability.analysis.blocks import Focus
from metatf.probability.analysis.elements import LinearMap, ModelGraph
from metatf.probability.analysis.models import Ineligible, Shape, static_shape
from metatf.probability.analysis.replay import applied
from metatf.probability.vectors import Vector, flat, joined, numbered, spread, sum_by, take, times

MAX_ENTRIES = 20_000_000
"""The most entries that a matrix may have, over all chains."""


class NotAffine(Ineligible):
    """An op is not linear in the inputs that vary. The message is its type."""


@dataclasses.dataclass(frozen=True, eq=False)
class SparseMatrix:
    """The slope of each element of a tensor (a row) in each element of a block (a column), sorted by row."""

    rows: np.ndarray
    columns: np.ndarray
    slopes: Vector

    @classmethod
    def sum(cls, parts: Sequence[SparseMatrix]) -> SparseMatrix:
        """The sum of some matrices, with one entry for each place and none that is a constant zero."""
        if not parts:
            return cls(np.arange(0), np.arange(0), np.zeros(0))
        rows, columns = (np.concatenate([getattr(p, name) for p in parts]) for name in ("rows", "columns"))
        width = columns.max(initial=0) + 1
        places, groups = np.unique(rows * width + columns, return_inverse=True)
        slopes = joined([part.slopes for part in parts])
        is_distinct = len(places) == len(rows)
        slopes = take(slopes, np.argsort(groups)) if is_distinct else sum_by(slopes, groups, len(places))
        total = cls(places // width, places % width, slopes)
        return total.where(np.not_equal(slopes, 0)) if isinstance(slopes, np.ndarray) else total

    def where(self, kept: np.ndarray) -> SparseMatrix:
        return SparseMatrix(self.rows[kept], self.columns[kept], take(self.slopes, np.flatnonzero(kept)))

    def split(self) -> tuple[SparseMatrix, SparseMatrix]:
        """The entries on the diagonal, and the others."""
        return self.where(self.rows == self.columns), self.where(self.rows != self.columns)

    def then(self, linear: LinearMap) -> SparseMatrix:
        """The matrix of a map's result, given this one of its source. It still has to go through `sum`."""
        starts, choices = np.searchsorted(self.rows, linear.origins), linear.factor_indices
        counts = np.searchsorted(self.rows, linear.origins, side="right") - starts
        if isinstance(linear.factors, np.ndarray):
            counts = counts * (linear.factors[choices] != 0)
        check_size(counts.sum())
        pairs = np.repeat(np.arange(len(counts)), counts)
        entries = starts[pairs] + np.arange(len(pairs)) - (np.cumsum(counts) - counts)[pairs]
        slopes = times(take(self.slopes, entries), take(linear.factors, choices[pairs]))
        return SparseMatrix(linear.targets[pairs], self.columns[entries], slopes)

    def apply(self, vector: Vector, height: int) -> Vector:
        """The product with a vector."""
        return sum_by(times(self.slopes, take(vector, self.columns)), self.rows, height)


def check_size(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise Ineligible(f"its elements are so entangled that it would take a matrix of {entries:,} entries")


class AffineAnalysis:
    """The matrices of a model's tensors. `read` gives a tensor's value where the block is zero."""

    def __init__(self, focus: Focus, read: Callable[[Tensor], Vector]) -> None:
        self._graph, self._inside, self._read = focus.graph, focus.inside, read
        own = SparseMatrix(focus.block.elements, np.arange(focus.size), np.ones(focus.size))
        self._matrices = {identity_of(focus.argument): own}

    def difference(self, a: Tensor, b: Tensor | None, dims: Shape) -> SparseMatrix:
        """The matrix of `a - b`, broadcast to `dims`. Raises `NotAffine` if there is none."""
        signed = [(t, sign) for t, sign in ((a, 1.0), (b, -1.0)) if t is not None and t in self._inside]
        return SparseMatrix.sum([self._matrix(t).then(broadcast_map(t, dims, sign)) for t, sign in signed])

    def _matrix(self, root: Tensor) -> SparseMatrix:
        inside, needed, steps = self._inside, {identity_of(root)}, []
        for op in reversed(postorder([root], lambda op: not any(t in inside for t in op.outputs))):
            for term in op.outputs:
                if identity_of(term) in needed and identity_of(term) not in self._matrices:
                    maps = linear_maps(self._graph, term, inside.__contains__, self._read)
                    steps.append((term, maps))
                    needed.update(identity_of(linear.source) for linear in maps)
        for term, maps in reversed(steps):
            parts = [self._matrices[identity_of(linear.source)].then(linear) for linear in maps]
            self._matrices[identity_of(term)] = SparseMatrix.sum(parts)
        return self._matrices[identity_of(root)]


def linear_maps(
    graph: ModelGraph, term: Tensor, varies: Callable[[Tensor], bool], read: Callable[[Tensor], Vector]
) -> list[LinearMap]:
    """How a tensor follows from each input that `varies`. `read` gives the value of one that does not.

    Raises:
        NotAffine: if its op is not linear in those inputs.
    """
    op, dims, family = term.op, static_shape(term), family_of(term.op)
    varying = list(map(varies, op.flat))
    if (copies := graph.copies(term)) is not None:
        return [copy for copy in copies if varies(copy.source)]
    if family.signs is not None:
        signed = zip(op.flat, family.signs, strict=True)
        return [broadcast_map(operand, dims, sign) for operand, sign in signed if varies(operand)]
    if (op.type == "Mul" and sum(varying) == 1) or (op.type == "RealDiv" and not varying[1]):
        source, other = op.flat if varying[0] else op.flat[::-1]
        factors = flat(read(other)) if op.type == "Mul" else 1 / flat(read(other))
        choices = spread(static_shape(other), dims)
        return [dataclasses.replace(broadcast_map(source, dims), factors=factors, choices=choices)]
    summation = _reduction if isinstance(family, Reduction) and family.linear_in else _SUMMATIONS.get(op.type)
    if summation is not None and (setting := graph.constant(op.flat[1])) is not None:
        return [LinearMap(op.flat[0], *summation(term, setting))]
    if isinstance(family, Contraction) and family.labels and family.is_plain and sum(varying) == 1:
        at = varying.index(True)
        targets, *indices = product_indices(*family.labels, list(map(static_shape, op.flat)))
        scaled = (flat(read(op.flat[1 - at])), indices[1 - at]) if len(indices) == 2 else ()
        return [LinearMap(op.flat[at], targets, indices[at], *scaled)]
    raise NotAffine(op.type)


def broadcast_map(source: Tensor, dims: Shape, factor: float = 1) -> LinearMap:
    origins = spread(static_shape(source), dims)
    return LinearMap(source, np.arange(len(origins)), origins, np.full(1, float(factor)))


def _reduction(term: Tensor, axes: np.ndarray) -> tuple[np.ndarray, ...]:
    dims = static_shape(term.op.flat[0])
    reduced = set(np.ravel(axes) % max(len(dims), 1))
    kept = tuple(1 if axis in reduced else size for axis, size in enumerate(dims))
    factor = 1.0 if term.op.type in Reduction.where(totals=True) else math.prod(kept) / math.prod(dims)
    return spread(kept, dims), np.arange(math.prod(dims)), np.array([factor])


def _segment_sum(term: Tensor, segments: np.ndarray) -> tuple[np.ndarray, ...]:
    width = math.prod(static_shape(term)[1:])
    targets = (segments.reshape(-1, 1).astype(np.int64) * width + np.arange(width)).ravel()
    return targets[targets >= 0], np.flatnonzero(targets >= 0)


def _cumulative_sum(term: Tensor, axis: np.ndarray) -> tuple[np.ndarray, ...]:
    lines = np.moveaxis(numbered(static_shape(term)), int(axis), -1)
    check_size(lines.size * lines.shape[-1])
    matrix = applied(term.op, [np.eye(lines.shape[-1]), np.array(0)]).outputs[0].evaluate()
    targets, origins = np.nonzero(matrix)
    return lines[..., targets].ravel(), lines[..., origins].ravel()


_SUMMATIONS = {"Cumsum": _cumulative_sum, "SegmentSum": _segment_sum, "UnsortedSegmentSum": _segment_sum}
"""The targets and origins of further ops that add up their first input as their second says."""


def product_indices(
    operands: Sequence[Sequence[Hashable]], result: Sequence[Hashable], shapes: Sequence[Shape]
) -> list[np.ndarray]:
    """For each product that a contraction adds up, its flat index in the result and in each operand."""
    sizes: dict[Hashable, int] = {}
    for labels, dims in zip(operands, shapes, strict=True):
        sizes |= {label: max(size, sizes.get(label, 1)) for label, size in zip(labels, dims, strict=True)}
    check_size(math.prod(sizes.values()))
    grid = dict(zip(sizes, np.indices(tuple(sizes.values()), sparse=True), strict=True))

    def indices(labels: Sequence[Hashable], dims: Shape) -> np.ndarray:
        at = tuple(grid[label] % size for label, size in zip(labels, dims, strict=True))
        return np.broadcast_to(numbered(dims)[at], tuple(sizes.values())).ravel()

    return [indices(result, tuple(sizes[label] for label in result)), *map(indices, operands, shapes)]
