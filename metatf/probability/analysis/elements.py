"""What is known of each tensor of a model: what it depends on, its value, and whose elements it copies."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import numpy as np
import tensorflow as tf

from metatf.extend import Family, Op, Tensor, identity_of, postorder, value_of
from metatf.probability.analysis.models import Model, static_shape, static_size
from metatf.probability.analysis.replay import Evaluation, Replay, applied, sources_of
from metatf.probability.vectors import Vector, numbered

_Property = TypeVar("_Property")


def inferred(infer: Callable[[Tensor], _Property]) -> Callable[[Tensor], _Property]:
    """`infer`, cached, and run on a tensor's ancestors first: it can then ask of inputs without recursing."""
    found: dict[int, tuple[Op, list[_Property]]] = {}

    def lookup(term: Tensor) -> _Property:
        if id(term.op) not in found:
            for op in postorder([term], lambda op: id(op) in found):
                found[id(op)] = op, list(map(infer, op.outputs))
        return found[id(term.op)][1][term.value_index]

    return lookup


@dataclasses.dataclass(frozen=True, eq=False)
class LinearMap:
    """Adds each element of `source` at `origins`, times a factor, to a result at `targets`: flat indices."""

    source: Tensor
    targets: np.ndarray
    origins: np.ndarray
    factors: Vector = dataclasses.field(default_factory=lambda: np.ones(1))
    choices: np.ndarray | None = None
    """Which of `factors` goes with each origin, if there are several."""

    @property
    def factor_indices(self) -> np.ndarray:
        return np.zeros_like(self.origins) if self.choices is None else self.choices


class ModelGraph:
    """Answers questions about the tensors of a model, and about new terms over them."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.ops = postorder(model.outputs)
        self.tensors = [tensor for op in self.ops for tensor in op.outputs]
        self._data = {id(term.op) for term, tensor in model.captures if _is_data(tensor)}
        self._unknowns = inferred(self._find_unknowns)
        self._evaluation = Evaluation(model, ())
        self._copies: dict[Hashable, tuple[Tensor, list[LinearMap] | None]] = {}

    def is_unknown(self, op: Op) -> bool:
        """Whether an op is an argument, a variable or a random draw. Captured data is known."""
        return not op.op_def.schema.pure and id(op) not in self._data

    def _find_unknowns(self, term: Tensor) -> dict[int, Op]:
        """The unknown ops that a tensor depends on, by identity."""
        parts = [part for part in map(self._unknowns, sources_of(term)) if part]
        parts += [{id(term.op): term.op}] if self.is_unknown(term.op) else []
        return functools.reduce(dict.__or__, parts) if parts else {}

    def is_random(self, terms: Iterable[Tensor]) -> bool:
        """Whether some tensors may differ between two runs at one state."""
        ops = (op for term in terms for op in self._unknowns(term).values())
        return any(op.op_def.schema.random or op.op_def.schema.has_effect for op in ops)

    def names_in(self, term: Tensor) -> str:
        """For a message, the first few arguments that a tensor depends on: "`mu` and `tau`"."""
        named = zip(self.model.names, self.model.arguments, strict=True)
        names = [f"`{name}`" for name, argument in named if id(argument.op) in self._unknowns(term)]
        return " and ".join(names if len(names) < 4 else [", ".join(names[:2]), "others"])

    def constant(self, term: Tensor) -> np.ndarray | None:
        """The value of a tensor that is the same in every run."""
        value = value_of(term)
        # The facts know nothing of captured data, nor of ops whose size depends on values, such as `Where`.
        return self._evaluation(term) if value is None and not self._unknowns(term) else value

    def constant_or_nan(self, term: Tensor) -> np.ndarray:
        """The value of a tensor of floats, with NaN for elements that may change between runs."""
        value = self.constant(term)
        return np.full(static_shape(term), np.nan) if value is None else value.astype(float)

    def number(self, term: Tensor) -> float | None:
        """The one value that all the elements of a constant have."""
        value = self.constant(term)
        is_uniform = value is not None and value.size and np.all(value == value.flat[0])
        return float(value.flat[0]) if is_uniform else None  # type: ignore[union-attr]

    def copies(self, term: Tensor) -> list[LinearMap] | None:
        """Where each element comes from, if the op only copies. An element that no map reaches is zero."""
        if identity_of(term) not in self._copies:
            self._copies[identity_of(term)] = term, self._find_copies(term)
        return self._copies[identity_of(term)][1]

    def _find_copies(self, term: Tensor) -> list[LinearMap] | None:
        op, size = term.op, static_size(term)
        if size is None or not sources_of(term):
            return None
        family, source = Family.of(op.type), sources_of(term)[0]
        is_float_cast = op.type == "Cast" and {source.dtype, term.dtype} <= {tf.float32, tf.float64}
        keeps_order = family.keeps_order or op.type in ("IdentityN", "Sum") or is_float_cast
        if keeps_order and static_size(source) == size:
            return [LinearMap(source, np.arange(size), np.arange(size))]
        if not family.moves_elements:
            return None
        # Run the op itself on the elements' numbers. They count from 1, since it may pad with zeros.
        copied = range(len(op.flat))[family.data]
        inputs, ranges, start = [], [], 1
        for position, tensor in enumerate(op.flat):
            if position in copied and (count := static_size(tensor)) is not None:
                inputs.append(np.asarray(start + numbered(static_shape(tensor)), np.float64))
                ranges.append((tensor, start, start + count))
                start += count
            elif position not in copied and (value := self.constant(tensor)) is not None:
                inputs.append(value)
            else:
                return None
        numbers = applied(op, inputs).outputs[term.value_index].evaluate().astype(np.int64).ravel()
        maps = []
        for tensor, start, end in ranges:
            targets = np.flatnonzero((numbers >= start) & (numbers < end))
            maps.append(LinearMap(tensor, targets, numbers[targets] - start))
        return maps


def with_static_shapes(model: Model) -> Model:
    """The model with its constant indices folded, for as long as that makes more of its shapes static.

    TensorFlow does not infer the shapes that follow from constant data, as those of `tf.boolean_mask` do.
    """
    graph = ModelGraph(model)
    while _open_shapes(graph) and all(spec.shape.is_fully_defined() for spec in model.specs):
        folded = ModelGraph(model.derived(functools.partial(_with_folded_indices, graph)))
        if _open_shapes(folded) >= _open_shapes(graph):
            break
        graph = folded
    return graph.model


def _open_shapes(graph: ModelGraph) -> int:
    return sum(tensor.dtype.is_floating and static_size(tensor) is None for tensor in graph.tensors)


def _with_folded_indices(graph: ModelGraph, state: list[tf.Tensor]) -> list[tf.Tensor]:
    replay = Replay(graph.model, state, effects=True)
    for tensor in graph.tensors:
        if tensor.dtype.is_integer and tensor.op.flat and (value := graph.constant(tensor)) is not None:
            replay.bind(tensor, np.asarray(value, tensor.dtype.as_numpy_dtype))
    return [replay(graph.model.total)]


def _is_data(captured: tf.Tensor) -> bool:
    return not tf.is_symbolic_tensor(captured) and captured.dtype not in (tf.resource, tf.variant)
