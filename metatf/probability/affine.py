"""Reads a tensor as an affine function of a block: a sparse matrix whose entries may be tensors."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from metatf.extend import postorder
from metatf.meta import TFlowMetaTensor
from metatf.ops import traits
from metatf.probability.elements import Focus
from metatf.probability.models import Dims, Key, Refusal, dims_of, key_of, place_of
from metatf.probability.replay import with_inputs
from metatf.probability.vectors import Vector, flat, joined, numbered, spread, sum_by, take, times

MAX_ENTRIES = 20_000_000
"""The most entries that a matrix may have, over all chains."""


class NotAffine(Refusal):
    """A tensor depends on the block in some other way."""


@dataclasses.dataclass(frozen=True, eq=False)
class Jump:
    """A linear op: it adds each input element at `origins`, times a factor, to an output at `targets`."""

    targets: np.ndarray
    origins: np.ndarray
    factors: Vector = dataclasses.field(default_factory=lambda: np.ones(1))
    choices: np.ndarray | None = None
    """Which of `factors` goes with each origin, if there are several."""


@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """The slope of each element of a tensor (a row) in each element of a block (a column), sorted by row."""

    rows: np.ndarray
    columns: np.ndarray
    slopes: Vector

    @classmethod
    def sum(cls, parts: Sequence[Linear]) -> Linear:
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

    def where(self, kept: np.ndarray) -> Linear:
        return Linear(self.rows[kept], self.columns[kept], take(self.slopes, np.flatnonzero(kept)))

    def then(self, jump: Jump) -> Linear:
        """The matrix of a linear op's result. Its entries still have to go through `sum`."""
        starts = np.searchsorted(self.rows, jump.origins)
        counts = np.searchsorted(self.rows, jump.origins, side="right") - starts
        choices = np.zeros_like(starts) if jump.choices is None else jump.choices
        if isinstance(jump.factors, np.ndarray):
            counts = counts * (jump.factors[choices] != 0)
        check_size(counts.sum())
        pairs = np.repeat(np.arange(len(counts)), counts)
        entries = starts[pairs] + np.arange(len(pairs)) - (np.cumsum(counts) - counts)[pairs]
        slopes = times(take(self.slopes, entries), take(jump.factors, choices[pairs]))
        return Linear(jump.targets[pairs], self.columns[entries], slopes)

    def apply(self, vector: Vector, height: int) -> Vector:
        """The product with a vector."""
        return sum_by(times(self.slopes, take(vector, self.columns)), self.rows, height)


def check_size(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise Refusal(f"its elements are so entangled that it would take a matrix of {entries:,} entries")


class Affine:
    """The matrices of a model's tensors. `read` gives a tensor's value where the block is zero."""

    def __init__(self, focus: Focus, read: Callable[[TFlowMetaTensor], Vector]) -> None:
        self._focus, self._read = focus, read
        identity = Linear(focus.block.elements, np.arange(focus.size), np.ones(focus.size))
        self._matrices: dict[Key, Linear] = {key_of(focus.argument): identity}

    def difference(self, a: TFlowMetaTensor, b: TFlowMetaTensor | None, dims: Dims) -> Linear:
        """The matrix of `a - b`, broadcast to `dims`.

        Raises:
            NotAffine: if it has none.
        """
        signed = [(t, sign) for t, sign in ((a, 1.0), (b, -1.0)) if t is not None and t in self._focus.inside]
        return Linear.sum([self._of(t).then(_broadcast(t, dims, np.array([sign]))) for t, sign in signed])

    def _of(self, root: TFlowMetaTensor) -> Linear:
        inside = self._focus.inside
        needed, steps = {key_of(root)}, []
        for op in reversed(postorder([root], lambda op: not any(t in inside for t in op.outputs))):
            for term in op.outputs:
                if key_of(term) in needed and key_of(term) not in self._matrices:
                    jumps = [(source, jump) for source, jump in self._jumps(term) if source in inside]
                    needed.update(key_of(source) for source, _ in jumps)
                    steps.append((term, jumps))
        for term, jumps in reversed(steps):
            parts = [self._matrices[key_of(source)].then(jump) for source, jump in jumps]
            self._matrices[key_of(term)] = Linear.sum(parts)
        return self._matrices[key_of(root)]

    def _jumps(self, term: TFlowMetaTensor) -> Iterator[tuple[TFlowMetaTensor, Jump]]:
        """How a tensor follows from each input that it is linear in."""
        op, dims, graph = term.op, dims_of(term), self._focus.graph
        varying = [tensor in self._focus.inside for tensor in op.flat]
        setting = graph.constant(op.flat[1]) if op.type in _WITH_A_SETTING else None
        if (moves := graph.moves(term)) is not None:
            yield from ((move.source, Jump(move.targets, move.origins)) for move in moves)
        elif op.type in traits.SUMS or (op.type == "BiasAdd" and op.node_def.attr["data_format"] == "NHWC"):
            yield from ((tensor, _broadcast(tensor, dims, np.ones(1))) for tensor in op.flat)
        elif op.type in ("Neg", "Sub"):
            yield from ((tensor, _broadcast(tensor, dims, np.ones(1))) for tensor in op.flat[:-1])
            yield op.flat[-1], _broadcast(op.flat[-1], dims, -np.ones(1))
        elif (op.type == "Mul" and sum(varying) == 1) or (op.type == "RealDiv" and not varying[1]):
            source, other = op.flat if varying[0] else op.flat[::-1]
            factors = flat(self._read(other))
            jump = _broadcast(source, dims, factors if op.type == "Mul" else 1 / factors)
            yield source, dataclasses.replace(jump, choices=spread(dims_of(other), dims))
        elif setting is not None:
            yield op.flat[0], _WITH_A_SETTING[op.type](term, setting)
        elif (equation := _equation(term)) is not None and sum(varying) == 1:
            at = varying.index(True)
            targets, *indices = contraction(equation, [dims_of(tensor) for tensor in op.flat])
            factors = (flat(self._read(op.flat[1 - at])), indices[1 - at]) if len(indices) == 2 else ()
            yield op.flat[at], Jump(targets, indices[at], *factors)
        else:
            raise NotAffine(f"it passes through {place_of(term)}, which is not linear in it")


def _broadcast(source: TFlowMetaTensor, dims: Dims, factors: Vector) -> Jump:
    return Jump(np.arange(math.prod(dims)), spread(dims_of(source), dims), factors)


def _reduction(term: TFlowMetaTensor, axes: np.ndarray) -> Jump:
    dims = dims_of(term.op.flat[0])
    reduced = set(np.ravel(axes) % max(len(dims), 1))
    kept = tuple(1 if axis in reduced else size for axis, size in enumerate(dims))
    factor = math.prod(kept) / math.prod(dims) if term.op.type == "Mean" else 1.0
    return Jump(spread(kept, dims), np.arange(math.prod(dims)), np.array([factor]))


def _segment_sum(term: TFlowMetaTensor, segments: np.ndarray) -> Jump:
    width = math.prod(dims_of(term)[1:])
    targets = (segments.reshape(-1, 1).astype(np.int64) * width + np.arange(width)).ravel()
    return Jump(targets[targets >= 0], np.flatnonzero(targets >= 0))


def _cumulative_sum(term: TFlowMetaTensor, axis: np.ndarray) -> Jump:
    lines = np.moveaxis(numbered(dims_of(term)), int(axis), -1)
    check_size(lines.size * lines.shape[-1])
    matrix = with_inputs(term.op, [np.eye(lines.shape[-1]), np.array(0)]).outputs[0].evaluate()
    targets, origins = np.nonzero(matrix)
    return Jump(lines[..., targets].ravel(), lines[..., origins].ravel())


_WITH_A_SETTING = {
    "Cumsum": _cumulative_sum,
    "Mean": _reduction,
    "SegmentSum": _segment_sum,
    "Sum": _reduction,
    "UnsortedSegmentSum": _segment_sum,
}
"""The ops that are linear in their first input, if the second is a constant."""


def _equation(term: TFlowMetaTensor) -> str | None:
    """A product of matrices or tensors, in index notation."""
    op, attr = term.op, term.op.node_def.attr
    if op.type == "Einsum":
        return attr["equation"]
    if op.type == "MatMul":
        left, right = attr["transpose_a"], attr["transpose_b"]
    elif op.type in traits.versions_of("BatchMatMul"):
        left, right = attr["adj_x"], attr["adj_y"]
    else:
        return None
    return f"...{'ji' if left else 'ij'},...{'kj' if right else 'jk'}->...ik"


def contraction(equation: str, shapes: Sequence[Dims]) -> list[np.ndarray]:
    """For each product that an einsum adds up, its flat index in the result and in each operand."""
    operands, result = equation.split("->")

    def axes_of(written: str, rank: int) -> list[str]:
        before, _, after = written.partition("...")
        return [*before, *map(str, range(len(before + after) - rank, 0)), *after]

    axes = [axes_of(written, len(dims)) for written, dims in zip(operands.split(","), shapes, strict=True)]
    sizes: dict[str, int] = {}
    for labels, dims in zip(axes, shapes, strict=True):
        sizes |= {label: max(size, sizes.get(label, 1)) for label, size in zip(labels, dims, strict=True)}
    check_size(math.prod(sizes.values()))
    kept = axes_of(result, len(result.replace("...", "")) + sum(label[0] == "-" for label in sizes))
    grid = dict(zip(sizes, np.indices(tuple(sizes.values()), sparse=True), strict=True))

    def indices(labels: list[str], dims: Dims) -> np.ndarray:
        at = tuple(grid[label] % size for label, size in zip(labels, dims, strict=True))
        return np.broadcast_to(numbered(dims)[at], tuple(sizes.values())).ravel()

    return [indices(kept, tuple(sizes[label] for label in kept)), *map(indices, axes, shapes)]
