"""Blocks of an argument's elements, and which elements of a model's tensors depend on them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from metatf.extend import Elementwise, Family, Op, Tensor
from metatf.probability.analysis.elements import ModelGraph, inferred
from metatf.probability.analysis.models import Model, Shape, static_shape, static_size
from metatf.probability.analysis.replay import Evaluation, Replay, sources_of
from metatf.probability.vectors import Vector, numbered, updated


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """Some elements of the argument at `position`, as rising flat indices."""

    position: int
    elements: np.ndarray
    width: int
    """The size of the argument's last axis."""

    @classmethod
    def whole(cls, model: Model, position: int) -> Block:
        dims = static_shape(model.arguments[position])
        return cls(position, numbered(dims).ravel(), dims[-1] if dims else 1)

    @property
    def columns(self) -> np.ndarray:
        """The indices that the elements have along the argument's last axis."""
        return np.unique(self.elements % self.width)

    def in_columns(self, columns: np.ndarray) -> Block:
        return Block(self.position, self.elements[np.isin(self.elements % self.width, columns)], self.width)

    def without(self, other: Block) -> Block:
        return Block(self.position, np.setdiff1d(self.elements, other.elements, True), self.width)

    def filled(self, state: list[tf.Tensor], values: Vector) -> list[tf.Tensor]:
        """`state` with other values in this block."""
        part = updated(state[self.position], self.elements, values)
        return [*state[: self.position], part, *state[self.position + 1 :]]


@dataclasses.dataclass(frozen=True, eq=False)
class Span:
    """For each element of a tensor, the first and the last element of a block that it depends on.

    They are `inf` and `-inf` if it depends on none. The arrays broadcast to the tensor's shape.
    """

    first: np.ndarray
    last: np.ndarray

    @classmethod
    def empty(cls, dims: Shape) -> Span:
        return cls(np.full(dims, np.inf), np.full(dims, -np.inf))

    def __or__(self, other: Span) -> Span:
        return Span(np.minimum(self.first, other.first), np.maximum(self.last, other.last))

    def flat(self, dims: Shape) -> Span:
        return Span(np.broadcast_to(self.first, dims).ravel(), np.broadcast_to(self.last, dims).ravel())

    @property
    def reached(self) -> np.ndarray:
        return self.last >= 0


_NOWHERE = Span.empty(())
_EVERYWHERE = Span(np.array(0.0), np.array(1.0))


class Dependence:
    """Which elements of each tensor depend on a block, or on an op for which `also` holds.

    `term in dependence` says whether any does, and `dependence[term]` which. It errs only towards too many.
    """

    def __init__(self, graph: ModelGraph, block: Block, also: Callable[[Op], bool] = lambda _: False) -> None:
        self._graph, self._block, self._also = graph, block, also
        self._spans = inferred(lambda term: span if (span := self._follow(term)).reached.any() else _NOWHERE)

    def __contains__(self, term: Tensor) -> bool:
        return self[term] is not _NOWHERE

    def __getitem__(self, term: Tensor) -> Span:
        return self._spans(term)

    def _follow(self, term: Tensor) -> Span:
        op, elements = term.op, self._block.elements
        if op is self._graph.model.arguments[self._block.position].op:
            own = Span.empty(static_shape(term))
            own.first.flat[elements] = own.last.flat[elements] = np.arange(len(elements))
            return own
        if self._also(op):
            return _EVERYWHERE
        spans = [self[tensor] for tensor in sources_of(term) if tensor in self]
        if not spans:
            return _NOWHERE
        is_uniform = all(span is _EVERYWHERE for span in spans)
        has_one_operand = len(op.flat[Family.of(op.type).data]) == 1
        if not (is_uniform and has_one_operand) and (copies := self._graph.copies(term)) is not None:
            result = Span.empty(static_shape(term))
            for copy in copies:
                source = self[copy.source].flat(static_shape(copy.source))
                result.first.flat[copy.targets] = source.first[copy.origins]
                result.last.flat[copy.targets] = source.last[copy.origins]
            return result
        if is_uniform:
            return _EVERYWHERE
        if op.type in Elementwise.types and static_size(term) is not None:
            return functools.reduce(Span.__or__, spans)
        return Span(np.array(min(s.first.min() for s in spans)), np.array(max(s.last.max() for s in spans)))


class Focus:
    """A model as a function of one block. `inside` follows the block, and `outside` all else that varies."""

    def __init__(self, graph: ModelGraph, block: Block) -> None:
        self.graph, self.model, self.block = graph, graph.model, block
        self.argument, self.size = graph.model.arguments[block.position], len(block.elements)
        others = Block.whole(graph.model, block.position).without(block)
        self.inside, self.outside = Dependence(graph, block), Dependence(graph, others, graph.is_unknown)

    def evaluation(self, values: np.ndarray | float) -> Evaluation:
        """The model at some values of the block, for the tensors that depend on nothing else."""
        state = [np.zeros(spec.shape, float if spec.dtype.is_floating else int) for spec in self.model.specs]
        state[self.block.position].flat[self.block.elements] = values
        return Evaluation(self.model, state)


class PartialEvaluation:
    """Gives the tensors of a model with a block held at one value: as arrays where they are then constant."""

    def __init__(self, focus: Focus, value: float, state: list[tf.Tensor], effects: bool = False) -> None:
        self._outside, self._fixed = focus.outside, focus.evaluation(value)
        self.replay = Replay(focus.model, focus.block.filled(state, np.full(focus.size, value)), effects)

    def __call__(self, term: Tensor) -> Vector:
        return self.replay(term) if term in self._outside else self._fixed(term)
