"""`Adapter`: reads one kind of target as programs, and writes edited programs back as that kind."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from metatf import _tf
from metatf.graph.program import Body, Program, tidied
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.meta.convert.functions import definitions_for
from metatf.meta.terms.core import Tensor, Value

ProgramEdit = Callable[[Program], Program]
Kind = TypeVar("Kind")

LIVE_VALUES = (_tf.SymbolicTensor, tf.Operation)


class Adapter(abc.ABC, Generic[Kind]):
    """A target, seen as programs."""

    stored: TFlowMetaGraph | None = None
    """The graph of a loaded file, a `GraphDef` or a `MetaGraphDef`."""
    function: _tf.Function | None = None
    """The `tf.function` that can trace the target for other arguments."""
    keras_model: tf.Module | None = None
    """The Keras model or layer that `function` calls."""
    is_function = False
    """Whether the target is called with arguments. Any other is run with feeds."""
    is_whole_graph = False
    """Whether the target is a `tf.Graph`, a `TFlowMetaGraph` or a message that holds a graph."""

    def __init__(self, target: Kind) -> None:
        self.target = target

    @abc.abstractmethod
    def programs(self) -> list[Program]:
        """One program; or one for each meta graph of a SavedModel, or each trace of a function."""

    def traces(self) -> list[_tf.ConcreteFunction]:
        """The `ConcreteFunction` behind each program, if the target is a function."""
        return []

    def with_one_trace(self) -> Adapter:
        """The adapter for the only `ConcreteFunction` of a `tf.function`. Any other target gives itself."""
        return self

    @abc.abstractmethod
    def edited(self, change: ProgramEdit) -> Kind:
        """A target of the same kind, with `change` made to each program. It keeps their signatures' keys."""

    def remade(self, change: ProgramEdit) -> Kind:
        """`edited`, for the target's main program alone. `change` may give it other signatures."""
        return self.edited(change)

    def detached(self, change: ProgramEdit) -> Kind:
        """`edited`, but tensors come back in a new graph. Every other kind of target does so anyway."""
        return self.edited(change)

    def bodies(self) -> list[Body]:
        """The main graphs, and then the functions' bodies."""
        lists = [program.bodies() for program in self.programs()]
        functions = {body.function: body for bodies in lists for body in bodies[1:]}
        return [*(bodies[0] for bodies in lists), *functions.values()]

    def results(self) -> Sequence[Value]:
        """What the target computes, for showing it."""
        program = self.programs()[0]
        main = program.main
        if main.has_arguments:
            return main.results or main.effects
        return [value for value in program.results if isinstance(value, Tensor)] or main.outputs

    def meta_graph(self) -> TFlowMetaGraph:
        """The target as a graph of its own."""
        main = self.programs()[0].main
        body = with_names(main)
        versions = main.graph.graph_def_versions if main.graph else {"producer": tf.version.GRAPH_DEF_VERSION}
        shell = MetaGraphDef(graph_def={"versions": versions})
        return TFlowMetaGraph(body.ops, definitions_for(body.ops, {}), shell)


def with_names(body: Body) -> Body:
    """`body`, with a distinct name for each op."""
    return tidied(body, dataclasses.replace(body, named=True))
