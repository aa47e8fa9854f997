"""Reads and edits a target of any kind, through the adapter for that kind."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.program import Body, Program
from metatf.graph.targets.adapter import Adapter
from metatf.graph.targets.function_adapters import ConcreteAdapter, ConcreteViewAdapter, FunctionAdapter
from metatf.graph.targets.graph_adapters import GraphAdapter, StoredAdapter
from metatf.graph.targets.keras_inputs import at_inference, is_keras_model
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.graph.targets.types import Target
from metatf.graph.targets.value_adapter import ValuesAdapter
from metatf.meta.terms import Value, rare_collections

SomeTarget = TypeVar("SomeTarget", bound=Target)


def adapter_for(target: Target) -> Adapter:
    """The adapter for a term, tensor, nest, graph, function or Keras model."""
    if isinstance(target, TFlowMetaGraph) and isinstance(target.source, _tf.ConcreteFunction):
        return ConcreteViewAdapter(target)
    if isinstance(target, TFlowMetaGraph | GraphDef | MetaGraphDef):
        return StoredAdapter(target)
    if isinstance(target, tf.Graph):
        return GraphAdapter(target)
    if isinstance(target, _tf.ConcreteFunction):
        return ConcreteAdapter(target)
    if isinstance(target, _tf.Function):
        return FunctionAdapter(target)
    if is_keras_model(target):
        return FunctionAdapter(tf.function(at_inference(target)), target)
    return ValuesAdapter(target)


def is_python_function(target: object) -> bool:
    """Whether `target` can be called, but is no `tf.function`, `ConcreteFunction` or Keras model."""
    is_traced = isinstance(target, _tf.Function | _tf.ConcreteFunction) or is_keras_model(target)
    return callable(target) and not is_traced


@rare_collections()
def programs_of(target: Target) -> list[Program]:
    """A target's program; or one for each meta graph of a SavedModel, or each trace of a function."""
    return adapter_for(target).programs()


@rare_collections()
def bodies_of(target: Target) -> list[Body]:
    """A target's main graphs, and then the bodies of its functions."""
    return adapter_for(target).bodies()


@rare_collections()
def edit(target: SomeTarget, change: Callable[[Program], Program]) -> SomeTarget:
    """A new target of the same kind, with `change` made to each of its programs."""
    return adapter_for(target).edited(change)


def map_bodies(target: SomeTarget, change: Callable[[Body], Body], keep: Iterable[str] = ()) -> SomeTarget:
    """A new target of the same kind, with `change` made to each body. The nodes named in `keep` stay."""
    names = list(keep)

    def changed(body: Body) -> Body:
        new = change(body)
        if not isinstance(new, Body):
            raise TargetError(f"A pass must return a body, such as `editor.finish(body)`, but gave {new!r}.")
        return new

    return edit(target, lambda program: program.keeping(names).map(changed))


@rare_collections()
def meta_graph_of(target: Target) -> TFlowMetaGraph:
    """A target as a `TFlowMetaGraph`."""
    return adapter_for(target).meta_graph()


def with_source(result: SomeTarget, source: Target) -> SomeTarget:
    """`result`, which remembers that it was also made from `source`, so that `save` protects that folder."""
    other = source.bundle if isinstance(source, TFlowMetaGraph) else None
    if not (isinstance(result, TFlowMetaGraph) and result.bundle and other and other.folder):
        return result
    sources = (*result.bundle.sources, *other.sources, other.folder)
    return cast(SomeTarget, result.with_bundle(dataclasses.replace(result.bundle, sources=sources)))


def names_of(values: Iterable[str | Value | tf.Tensor] | str | Value | None) -> list[str]:
    """The names of some tensors, operations, terms or names; or of one."""
    names = [
        value if isinstance(value, str) else getattr(value, "name", None) for value in tf.nest.flatten(values)
    ]
    if values is not None and None in names:
        raise TargetError("Name a node by its name, or by a tensor, operation or term that has one.")
    return [name for name in names if name is not None]
