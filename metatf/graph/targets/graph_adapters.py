"""The adapters for whole graphs, stored and live."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TypeAlias

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from metatf import _tf
from metatf.graph.program.body import Body, whole_graph
from metatf.graph.program.program import Program, applied
from metatf.graph.targets import references
from metatf.graph.targets.adapter import LIVE_VALUES, Adapter, ProgramEdit
from metatf.graph.targets.live_functions import LiveLibrary
from metatf.graph.targets.live_state import with_live_values
from metatf.graph.targets.meta_graph import TFlowMetaGraph, import_meta_graph
from metatf.graph.targets.protos import copy_without
from metatf.graph.targets.python_gradients import with_python_gradients
from metatf.graph.targets.saved_model.state_reading import read_state
from metatf.graph.targets.stored_edits import edit_meta_graph, follow_edit
from metatf.meta.convert import live
from metatf.meta.convert.building import Builder

StoredTarget: TypeAlias = TFlowMetaGraph | GraphDef | MetaGraphDef


class StoredAdapter(Adapter[StoredTarget]):
    """A `TFlowMetaGraph`, `GraphDef` or `MetaGraphDef`."""

    stored: TFlowMetaGraph
    is_whole_graph = True

    def __init__(self, target: StoredTarget) -> None:
        super().__init__(target)
        self.stored = target if isinstance(target, TFlowMetaGraph) else TFlowMetaGraph.from_proto(target)

    def programs(self) -> list[Program]:
        bundle = self.stored.bundle
        others = bundle.others if bundle and bundle.edits_others else ()
        return [self.stored.program(), *(each.program(is_primary=False) for each in others)]

    def bodies(self) -> list[Body]:
        lists = [program.bodies() for program in self.programs()]
        return [*(bodies[0] for bodies in lists), *(body for bodies in lists for body in bodies[1:])]

    def meta_graph(self) -> TFlowMetaGraph:
        return self.stored

    def edited(self, change: ProgramEdit, edits_others: bool = True) -> StoredTarget:
        edited = edit_meta_graph(self.stored, partial(with_python_gradients, change), edits_others)
        if self.stored is self.target:
            return edited
        return edited.as_meta_graph_def() if isinstance(self.target, MetaGraphDef) else edited.as_graph_def()

    def remade(self, change: ProgramEdit) -> StoredTarget:
        return self.edited(change, edits_others=False)


class GraphAdapter(Adapter[tf.Graph]):
    """A `tf.Graph`, with its collections."""

    is_whole_graph = True

    def __init__(self, target: tf.Graph) -> None:
        super().__init__(target)
        self.ops = live.read(target.get_operations(), refresh=True)
        self.shell = MetaGraphDef(graph_def={"versions": target.graph_def_versions})
        with target.as_default():  # a variable cannot describe itself in eager mode
            for key in target.get_all_collection_keys():
                if _tf.get_collection_proto_type(key) or _all_in_graph(target.get_collection(key)):
                    _tf.add_collection_def(self.shell, key, graph=target)

    def _program(self, for_editing: bool = False) -> Program:
        known = TFlowMetaGraph(self.ops, {}, self.shell)
        pinned = [known[name] for name in references.pinned_names(self.shell) if name in known]
        main, library = whole_graph(self.ops, pinned, graph=self.target), LiveLibrary(for_editing)
        main = library.prepared(main)
        state = with_live_values(read_state(main, library, self.shell, None, {}), main)
        return Program(main, library, state=state)

    def programs(self) -> list[Program]:
        return [self._program()]

    def meta_graph(self) -> TFlowMetaGraph:
        functions = {name: _tf.definition(f) for name, f in _tf.graph_functions(self.target).items()}
        return TFlowMetaGraph(self.ops, functions, self.shell, source=self.target)

    def edited(self, change: ProgramEdit) -> tf.Graph:
        old = self._program(for_editing=True)
        new, shell = applied(change, old), copy_without(self.shell)
        assert isinstance(new.library, LiveLibrary)
        graph = tf.Graph()
        graph.seed = self.target.seed
        new.library.built(follow_edit(shell, old, new), Builder(graph, self.target.graph_def_versions))
        shell.ClearField("signature_def")
        import_meta_graph(shell, graph)
        self._copy_plain_collections(graph)
        return graph

    def _copy_plain_collections(self, graph: tf.Graph) -> None:
        """Copy the collections that a `MetaGraphDef` cannot hold, or in which it loses the variables."""
        restored = [item for key in graph.collections for item in graph.get_collection(key)]
        variables = {item.name: item for item in restored if isinstance(item, tf.Variable)}
        for key in self.target.get_all_collection_keys():
            items = self.target.get_collection(key)
            if key not in self.shell.collection_def:
                graph.get_collection_ref(key)[:] = items
            elif any(isinstance(item, tf.Variable) for item in items):
                # Outside TensorFlow's own keys, a variable is stored as its tensor.
                graph.get_collection_ref(key)[:] = [
                    variables.get(t.name, t) for t in graph.get_collection(key)
                ]


def _all_in_graph(items: Iterable[object]) -> bool:
    return all(isinstance(item, (tf.Variable, *LIVE_VALUES)) for item in items)
