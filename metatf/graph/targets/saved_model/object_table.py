"""Adds and removes the objects of a SavedModel. They refer to each other by number, so none may move."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObject, SavedObjectGraph
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from metatf.errors import TargetError
from metatf.graph.targets.protos import copy_without, remove_where, serialized
from metatf.graph.targets.saved_model.objects import function_names

CHECKPOINT_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
VARIABLE_VALUE = "VARIABLE_VALUE"

StoredObject: TypeAlias = TrackableObjectGraph.TrackableObject
"""What a checkpoint holds of one object, such as the key of a variable's value."""


def user_object(identifier: str) -> SavedObject:
    return SavedObject(user_object={"identifier": identifier, "version": {"producer": 1, "min_consumer": 1}})


_VACANT = user_object("metatf_vacant")


class ObjectTable:
    """Edits a `SavedObjectGraph` in place. A removed object leaves a vacant slot, for a new one to take."""

    def __init__(self, graph: SavedObjectGraph) -> None:
        self.graph = graph
        self.nodes = graph.nodes
        self._vacant = [at for at, node in enumerate(graph.nodes) if node == _VACANT][::-1]

    def add(self, node: SavedObject, children: Mapping[str, int] | None = None) -> int:
        """Add an object with these children, and return its number."""
        if not self._vacant:
            self._vacant.append(len(self.nodes))
            self.nodes.add()
        at = self._vacant.pop()
        self.nodes[at].CopyFrom(node)
        for name, child in (children or {}).items():
            self.link(at, name, child)
        return at

    def add_list(self, items: list[int]) -> int:
        return self.add(user_object("trackable_list_wrapper"), {str(i): at for i, at in enumerate(items)})

    def link(self, parent: int, name: str, child: int) -> None:
        self.nodes[parent].children.add(local_name=name, node_id=child)

    def child(self, parent: int, name: str) -> int | None:
        return next((each.node_id for each in self.nodes[parent].children if each.local_name == name), None)

    def remove(self, numbers: Collection[int]) -> None:
        for at in numbers:
            self.nodes[at].CopyFrom(_VACANT)
        self._vacant = sorted({*self._vacant, *numbers}, reverse=True)
        for node in self.nodes if numbers else ():
            for references in node.children, node.dependencies:
                remove_where(references, lambda each: each.node_id in numbers)
            remove_where(node.slot_variables, lambda slot: slot.original_variable_node_id in numbers)
            remove_where(node.slot_variables, lambda slot: slot.slot_variable_node_id in numbers)
        for entry in self.graph.concrete_functions.values():
            if any(at in numbers for at in entry.bound_inputs):
                del entry.bound_inputs[:]  # only a gradient that is kept to be copied has such inputs

    def replace_traces(self, new_names: Mapping[str, str | None]) -> None:
        """Point the function objects at other traces. `None` removes one, and then an empty object."""
        emptied = set()
        for at, node in enumerate(self.nodes):
            old = function_names(node)
            new = [name for name in (new_names.get(each, each) for each in old) if name is not None]
            if old and not new:
                emptied.add(at)
            elif new != old and node.HasField("function"):
                node.function.concrete_functions[:] = new
            elif new != old:
                node.bare_concrete_function.concrete_function_name = new[0]
        self.remove(emptied)

    def renumber_variable_lists(self) -> None:
        """Close the gaps in lists such as `trainable_variables`, since each would load as `None`."""
        children = [child for node in self.nodes for child in node.children]
        lists = {child.node_id for child in children if child.local_name.endswith("variables")}
        for node in (self.nodes[at] for at in lists):
            if node.user_object.identifier == "trackable_list_wrapper":
                for position, child in enumerate(node.children):
                    child.local_name = str(position)

    def renumber_assets(self, before: Sequence[str], after: Sequence[str]) -> None:
        """Point each asset's object at its file's position in a new list of file names."""
        for asset in (node.asset for node in self.nodes if node.HasField("asset")):
            file = before[asset.asset_file_def_index]
            if file not in after:
                raise TargetError(f"The model's folder lacks its asset {file!r}. Put the file back.")
            asset.asset_file_def_index = after.index(file)

    def checkpoint_entry(self, stored: Mapping[int, StoredObject]) -> dict[str, np.ndarray]:
        """The entry in which a checkpoint holds the tree of the objects, and what is `stored` of each."""
        graph = TrackableObjectGraph()
        for at, node in enumerate(self.nodes):
            entry = graph.nodes.add(children=node.children, slot_variables=node.slot_variables)
            if at in stored:
                entry.MergeFrom(copy_without(stored[at], "children", "slot_variables"))
        return {CHECKPOINT_KEY: np.array(serialized(graph), object)}
