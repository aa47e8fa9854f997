"""The name that annotations use for what the library works on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.meta.terms.types import Term

Target: TypeAlias = (
    Term
    | tf.Tensor
    | tf.Operation
    | Sequence["Target"]
    | Mapping[str, "Target"]
    | tf.Graph
    | GraphDef
    | MetaGraphDef
    | TFlowMetaGraph
    | Callable[..., object]
)
"""A term, a tensor, a nest of those, a graph, a loaded file, a traced function or a Keras model."""
