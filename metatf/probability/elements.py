"""Follows single elements through a model: where an op moves them, and what depends on which."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping

import numpy as np
import tensorflow as tf

from metatf.extend import postorder
from metatf.meta import TFlowMetaOp, TFlowMetaTensor
from metatf.ops import traits
from metatf.probability.models import Dims, Key, Model, count_of, key_of, size_of
from metatf.probability.replay import Evaluation, Replay, operands_of, sources_of, with_inputs
from metatf.probability.vectors import Vector, numbered, updated

ELEMENTWISE = traits.SHAPE_PRESERVING | traits.BROADCASTING | {"AddN", "ClipByValue"}
RESHAPES = frozenset(["ExpandDims", "Identity", "Reshape", "Squeeze"])
_KEEPS_ORDER = RESHAPES | {"CheckNumerics", "EnsureShape", "Snapshot", "StopGradient"}
_MOVES_FIRST_INPUT = """BroadcastTo Gather GatherNd GatherV2 MatrixBandPart Pad ReverseV2 Roll Slice SplitV
    StridedSlice Tile Transpose Unpack"""
_MOVED_INPUTS = dict.fromkeys(_MOVES_FIRST_INPUT.split(), slice(1)) | {
    "ConcatV2": slice(-1),
    "Fill": slice(1, 2),
    "MatrixDiagPartV3": slice(0, 3, 2),
    "Pack": slice(None),
    "PadV2": slice(0, 3, 2),
    "Select": slice(1, 3),
    "SelectV2": slice(1, 3),
    "Split": slice(1, 2),
    "TensorScatterUpdate": slice(0, 3, 2),
}
"""The ops that only copy elements, and the inputs that they copy from. The others say how."""


@dataclasses.dataclass(frozen=True, eq=False)
class Move:
    """The elements of an op's result at `targets` are those of `source` at `origins`, as flat indices."""

    source: TFlowMetaTensor
    targets: np.ndarray
    origins: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """Some elements of one argument, as rising flat indices."""

    position: int
    elements: np.ndarray

    def filled(self, state: list[tf.Tensor], values: Vector | float) -> list[tf.Tensor]:
        """`state` with other values in this block."""
        vector = np.full(len(self.elements), values) if isinstance(values, float) else values
        part = updated(state[self.position], self.elements, vector)
        return [*state[: self.position], part, *state[self.position + 1 :]]


class Graph:
    """The ops that a model's outputs depend on, inputs first, with their constants and moves."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.ops: list[TFlowMetaOp] = []
        self.unknowns: list[TFlowMetaOp] = []
        """The inputs, variables and random draws."""
        self._known: set[int] = set()
        self._varying: set[int] = set()
        self._values = Evaluation(model)
        self._moves: dict[Key, list[Move] | None] = {}
        self.include(model.outputs)

    def include(self, terms: Iterable[TFlowMetaTensor]) -> None:
        """Add the ops of further terms."""
        data = {id(term.op) for term, tensor in self.model.captures if _is_data(tensor)}
        for op in postorder(list(terms), lambda op: id(op) in self._known):
            self._known.add(id(op))
            self.ops.append(op)
            is_unknown = not op.op_def.schema.pure and id(op) not in data
            if is_unknown:
                self.unknowns.append(op)
            if is_unknown or any(id(tensor.op) in self._varying for tensor in operands_of(op)):
                self._varying.add(id(op))

    def is_random(self, terms: Iterable[TFlowMetaTensor]) -> bool:
        """Whether some tensors may differ between two runs at one state."""
        pending, seen = [term.op for term in terms], set()
        for op in pending:
            if id(op) not in seen:
                seen.add(id(op))
                pending += [tensor.op for tensor in operands_of(op)]
        steady = traits.READS | traits.INPUTS
        return any(
            id(op) in seen and op.type not in steady and op.op_def.schema.stateful for op in self.unknowns
        )

    def constant(self, term: TFlowMetaTensor) -> np.ndarray | None:
        """The value of a tensor that is the same in every run."""
        if id(term.op) not in self._known:
            self.include([term])
        return None if id(term.op) in self._varying else self._values(term)

    def number(self, term: TFlowMetaTensor) -> float | None:
        """The one value that all the elements of a constant have."""
        value = self.constant(term)
        return (
            float(value.flat[0])
            if value is not None and value.size and np.all(value == value.flat[0])
            else None
        )

    def follows_from(self, term: TFlowMetaTensor, given: Iterable[TFlowMetaTensor]) -> bool:
        """Whether a tensor is computed from `given` and from constants alone."""
        seen, pending = set(map(key_of, given)), [term]
        for tensor in pending:
            if key_of(tensor) not in seen and id(tensor.op) in self._varying:
                if not tensor.op.op_def.schema.pure:
                    return False
                seen.add(key_of(tensor))
                pending += sources_of(tensor)
        return True

    def whole(self, position: int) -> Block:
        return Block(position, numbered(self.model.arguments[position].shape.dims).ravel())

    def moves(self, term: TFlowMetaTensor) -> list[Move] | None:
        """Where each element comes from, if the op only copies. An element that no move names is zero."""
        if key_of(term) not in self._moves:
            self._moves[key_of(term)] = self._find_moves(term)
        return self._moves[key_of(term)]

    def _find_moves(self, term: TFlowMetaTensor) -> list[Move] | None:
        op, size = term.op, size_of(term)
        if size is None or not op.flat:
            return None
        source = op.flat[term.value_index if op.type == "IdentityN" else 0]
        is_float_cast = op.type == "Cast" and {source.dtype, term.dtype} <= {tf.float32, tf.float64}
        if size_of(source) == size and (
            op.type in _KEEPS_ORDER or op.type in ("IdentityN", "Sum") or is_float_cast
        ):
            return [Move(source, np.arange(size), np.arange(size))]
        if op.type not in _MOVED_INPUTS:
            return None
        # The op itself is run on the elements' numbers. They count from 1, since it may pad with zeros.
        moved = range(len(op.flat))[_MOVED_INPUTS[op.type]]
        inputs, starts, count = [], [], 1
        for position, tensor in enumerate(op.flat):
            if position in moved and size_of(tensor) is not None:
                inputs.append(np.asarray(count + numbered(tensor.shape.dims), np.float64))
                starts.append((tensor, count))
                count += count_of(tensor)
            elif position not in moved and (value := self.constant(tensor)) is not None:
                inputs.append(value)
            else:
                return None
        numbers = with_inputs(op, inputs).outputs[term.value_index].evaluate().astype(np.int64).ravel()
        moves = []
        for tensor, start in starts:
            targets = np.flatnonzero((numbers >= start) & (numbers < start + count_of(tensor)))
            moves.append(Move(tensor, targets, numbers[targets] - start))
        return moves


def _is_data(captured: tf.Tensor) -> bool:
    return not tf.is_symbolic_tensor(captured) and captured.dtype not in (tf.resource, tf.variant)


@dataclasses.dataclass(frozen=True, eq=False)
class Span:
    """For each element of a tensor, the first and the last seed that it depends on: `inf, -inf` for none.

    The arrays broadcast to the tensor's shape.
    """

    first: np.ndarray
    last: np.ndarray

    @classmethod
    def of(cls, dims: Dims, elements: np.ndarray) -> Span:
        """The span of an argument whose `elements` are the seeds."""
        span = cls(np.full(dims, np.inf), np.full(dims, -np.inf))
        span.first.flat[elements] = span.last.flat[elements] = np.arange(len(elements))
        return span

    def __or__(self, other: Span) -> Span:
        return Span(np.minimum(self.first, other.first), np.maximum(self.last, other.last))

    def flat(self, dims: Dims) -> Span:
        return Span(np.broadcast_to(self.first, dims).ravel(), np.broadcast_to(self.last, dims).ravel())

    @property
    def reached(self) -> np.ndarray:
        return self.last >= 0


NOWHERE = Span(np.array(np.inf), np.array(-np.inf))
EVERYWHERE = Span(np.array(0.0), np.array(1.0))


class Reach:
    """The elements of each tensor that depend on some seeds. It errs only towards too many."""

    def __init__(self, graph: Graph, seeds: Mapping[Key, Span]) -> None:
        self._graph = graph
        self._spans = {key: span for key, span in seeds.items() if span.reached.any()}
        for op in graph.ops:
            if any(key_of(tensor) in self._spans for tensor in operands_of(op)):
                for output in op.outputs:
                    if key_of(output) not in seeds and (span := self._follow(output)).reached.any():
                        self._spans[key_of(output)] = span

    @classmethod
    def of(cls, graph: Graph, block: Block) -> Reach:
        argument = graph.model.arguments[block.position]
        return cls(graph, {key_of(argument): Span.of(argument.shape.dims, block.elements)})

    def __contains__(self, term: TFlowMetaTensor) -> bool:
        return key_of(term) in self._spans

    def __getitem__(self, term: TFlowMetaTensor) -> Span:
        return self._spans.get(key_of(term), NOWHERE)

    def _follow(self, term: TFlowMetaTensor) -> Span:
        op = term.op
        spans = [self[tensor] for tensor in op.flat]
        is_uniform = all(span is EVERYWHERE or span is NOWHERE for span in spans)
        if is_uniform and (len(spans) == 1 or _MOVED_INPUTS.get(op.type) == slice(1)):
            return EVERYWHERE
        moves = self._graph.moves(term)
        if moves is not None:
            result = Span.of(term.shape.dims, np.arange(0))
            for move in moves:
                source = self[move.source].flat(move.source.shape.dims)
                result.first.flat[move.targets] = source.first[move.origins]
                result.last.flat[move.targets] = source.last[move.origins]
            return result
        if is_uniform:
            return EVERYWHERE
        if op.type in ELEMENTWISE and size_of(term) is not None:
            return functools.reduce(Span.__or__, spans)
        return Span(np.array(min(s.first.min() for s in spans)), np.array(max(s.last.max() for s in spans)))


class Focus:
    """A model as a function of one block. `inside` follows the block, and `outside` all else that varies."""

    def __init__(self, graph: Graph, block: Block) -> None:
        self.graph, self.block = graph, block
        self.argument = graph.model.arguments[block.position]
        self.size = len(block.elements)
        self.inside = Reach.of(graph, block)

    @functools.cached_property
    def outside(self) -> Reach:
        seeds = {key_of(output): EVERYWHERE for op in self.graph.unknowns for output in op.outputs}
        others = np.setdiff1d(self.graph.whole(self.block.position).elements, self.block.elements)
        return Reach(self.graph, seeds | {key_of(self.argument): Span.of(self.argument.shape.dims, others)})

    def evaluation(self, values: np.ndarray | float) -> Evaluation:
        """The model at some values of the block, for the tensors that depend on nothing else."""
        state = [
            np.zeros(spec.shape, float if spec.dtype.is_floating else int) for spec in self.graph.model.specs
        ]
        state[self.block.position].flat[self.block.elements] = values
        return Evaluation(self.graph.model, state)


class Reader:
    """Gives the tensors of a model with a block held at one value: as arrays where they are then constant."""

    def __init__(self, focus: Focus, value: float, state: list[tf.Tensor], effects: bool = False) -> None:
        self._outside, self._fixed = focus.outside, focus.evaluation(value)
        self.replay = Replay(focus.graph.model, focus.block.filled(state, value), effects)

    def __call__(self, term: TFlowMetaTensor) -> Vector:
        return self.replay(term) if term in self._outside else self._fixed(term)
