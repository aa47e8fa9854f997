"""Chooses the adapter for a target."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from multipledispatch import Dispatcher
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.targets import adapters
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.meta.terms.collector import rare_collections

_adapter = Dispatcher("adapter")
_adapter.add(((GraphDef, MetaGraphDef),), adapters.StoredAdapter)
_adapter.add((tf.Graph,), adapters.GraphAdapter)
_adapter.add((_tf.ConcreteFunction,), adapters.ConcreteAdapter)
_adapter.add((_tf.Function,), adapters.FunctionAdapter)


@_adapter.register(TFlowMetaGraph)
def _for_meta_graph(graph: TFlowMetaGraph) -> adapters.Adapter:
    is_view = isinstance(graph.source, _tf.ConcreteFunction)
    return adapters.ConcreteViewAdapter(graph) if is_view else adapters.StoredAdapter(graph)


@_adapter.register(object)
def _for_other(target: Any) -> adapters.Adapter:
    # Keras 3 and tf-keras share no base class, and neither should be imported just to ask.
    if not (callable(target) and hasattr(target, "trainable_weights")):
        return adapters.ValuesAdapter(target)

    def call(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    inputs = getattr(target, "_inputs_struct", None)
    inputs = getattr(target, "inputs", None) if inputs is None else inputs
    inputs = inputs[0] if isinstance(inputs, list) and len(inputs) == 1 else inputs
    specs = None if inputs is None else tf.nest.map_structure(_spec_of, inputs)
    return adapters.FunctionAdapter(tf.function(call), specs)


def _spec_of(keras_input: Any) -> tf.TypeSpec:
    if hasattr(keras_input, "type_spec"):  # tf-keras
        return keras_input.type_spec
    kinds = {"sparse": tf.SparseTensorSpec, "ragged": tf.RaggedTensorSpec}
    kind = next((kind for flag, kind in kinds.items() if getattr(keras_input, flag, False)), tf.TensorSpec)
    return kind(keras_input.shape, keras_input.dtype)


def adapter_for(target: Any) -> adapters.Adapter:
    """The adapter for a term, tensor, nest, graph, function or Keras model."""
    return _adapter(target)


@rare_collections()
def meta_graph_of(target: Any) -> TFlowMetaGraph:
    """A target as a `TFlowMetaGraph`."""
    return adapter_for(target).meta_graph()


def names_of(values: Iterable[Any] | str | None) -> list[str]:
    """The names of some tensors, operations, terms or names; or of one."""
    names = [
        value if isinstance(value, str) else getattr(value, "name", None) for value in tf.nest.flatten(values)
    ]
    if values is not None and None in names:
        raise TargetError("Name a node by its name, or by a tensor, operation or term that has one.")
    return [name for name in names if name is not None]
