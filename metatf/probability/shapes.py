"""Works out the shapes that follow from constant data, as those of `tf.boolean_mask` and `tf.repeat` do."""

from __future__ import annotations

import tensorflow as tf

from metatf.meta import TFlowMetaTensor
from metatf.probability.elements import Graph
from metatf.probability.models import Model, derive, size_of
from metatf.probability.replay import Replay


def with_static_shapes(model: Model) -> Model:
    """The model with its constant indices and sizes folded, if that makes more of its shapes static."""
    unknown = _unknown_shapes(model)
    while unknown and all(spec.shape.is_fully_defined() for spec in model.specs):
        folded = _folded(model)
        if _unknown_shapes(folded) >= unknown:
            break
        model, unknown = folded, _unknown_shapes(folded)
    return model


def _tensors(graph: Graph) -> list[TFlowMetaTensor]:
    return [tensor for op in graph.ops for tensor in op.outputs]


def _unknown_shapes(model: Model) -> int:
    return sum(tensor.dtype.is_floating and size_of(tensor) is None for tensor in _tensors(Graph(model)))


def _folded(model: Model) -> Model:
    graph = Graph(model)
    indices = [tensor for tensor in _tensors(graph) if tensor.dtype.is_integer and tensor.op.flat]
    values = [(tensor, value) for tensor in indices if (value := graph.constant(tensor)) is not None]

    def outputs(state: list[tf.Tensor]) -> list[tf.Tensor]:
        replay = Replay(model, state, effects=True)
        for tensor, value in values:
            replay.bind(tensor, tf.constant(value, tensor.dtype))
        return [replay(model.total)]

    return derive(outputs, model)
