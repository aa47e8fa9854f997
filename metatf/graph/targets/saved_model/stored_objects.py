"""Relates the objects of a SavedModel to its checkpoint, as `tf.saved_model.load` does.

A Session restores what the saver names, and that may be something else. A model may have no saver. A Keras 3
variable has the saver fill a copy that nothing reads, or in Keras 3.12 is stored twice, once for each loader.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import Counter

import numpy as np
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from metatf.graph.program.program import Program
from metatf.graph.program.state import State
from metatf.graph.program.tables import is_mutable_table, restorer_of, restoring_ops
from metatf.graph.targets.bundle import Bundle, StoredTensor
from metatf.graph.targets.saved_model.object_table import (
    CHECKPOINT_KEY,
    VARIABLE_VALUE,
    ObjectTable,
    StoredObject,
)
from metatf.graph.targets.saved_model.objects import Objects, function_names, of_optimizers
from metatf.graph.targets.saved_model.state_reading import SavedValue


class StoredObjects:
    """The checkpoint's entries for each object. The checkpoint is not opened until it is needed."""

    def __init__(self, objects: Objects, bundle: Bundle | None) -> None:
        self.objects = objects
        self.entries = functools.cache((bundle or Bundle()).stored_tensors)

    @functools.cached_property
    def graph(self) -> TrackableObjectGraph:
        if CHECKPOINT_KEY not in self.entries():
            return TrackableObjectGraph()
        return TrackableObjectGraph.FromString(SavedValue(self.entries, CHECKPOINT_KEY).read().item())

    @functools.cached_property
    def counterparts(self) -> dict[int, StoredObject]:
        """What the checkpoint holds of each object. The loader pairs them by their paths from the root."""
        saved, stored = self.objects.graph.nodes, self.graph.nodes
        pairs = {0: 0} if saved and stored else {}
        pending = list(pairs)
        for at in pending:
            children = {child.local_name: child.node_id for child in stored[pairs[at]].children}
            for child in saved[at].children:
                if child.local_name in children and child.node_id not in pairs:
                    pairs[child.node_id] = children[child.local_name]
                    pending.append(child.node_id)
        for at in pending:
            slots = {
                (slot.original_variable_node_id, slot.slot_name): slot.slot_variable_node_id
                for slot in stored[pairs[at]].slot_variables
            }
            for slot in saved[at].slot_variables:
                if (key := (pairs.get(slot.original_variable_node_id), slot.slot_name)) in slots:
                    pairs[slot.slot_variable_node_id] = slots[key]
        return {at: stored[counterpart] for at, counterpart in pairs.items()}

    @functools.cached_property
    def keys(self) -> dict[int, str]:
        """The key of each variable."""
        return {
            at: attribute.checkpoint_key
            for at, node in self.counterparts.items()
            for attribute in node.attributes
            if attribute.name == VARIABLE_VALUE
        }

    def completed(self, state: State) -> State:
        """`state`, with the values of the variables and tables that only the objects restore."""
        if not self.objects.by_node:
            return state
        variables, restorers = dict(state.variables), list(state.restorers)
        fills = [*(each.op for each in restorers), *restoring_ops(self.objects.main.ops)]
        restored = {tensor.op.name for op in fills for tensor in op.flat}
        for name, at in self.objects.by_node.items():
            op = self.objects.main.by_name[name]
            is_variable = name in variables and self.objects.graph.nodes[at].HasField("variable")
            if is_variable and variables[name].key is None and at in self.keys:
                value = SavedValue(self.entries, self.keys[at])
                variables[name] = dataclasses.replace(variables[name], key=value.key, value=value)
            elif is_mutable_table(op) and name not in restored and at in self.counterparts:
                stored = [each.checkpoint_key for each in self.counterparts[at].attributes]
                for stem in dict.fromkeys(re.sub("-(keys|values)$", "", key) for key in stored):
                    keys, values = (SavedValue(self.entries, f"{stem}-{part}") for part in ("keys", "values"))
                    restorers.append(restorer_of(op, keys, values))
        return dataclasses.replace(state, variables=variables, restorers=tuple(restorers))

    def second_keys(self, state: State) -> dict[str, str]:
        """By node: the key that `tf.saved_model.load` restores a variable from, if a Session uses another."""
        return {
            name: self.keys[at]
            for name, at in self.objects.by_node.items()
            if name in state.variables and at in self.keys and state.variables[name].key != self.keys[at]
        }

    def has_unused_duplicates(self, state: State) -> bool:
        """Whether an unserved variable is stored twice: two objects are named as a node with no entry."""
        names = Counter(node.variable.name for node in self.objects.graph.nodes if node.HasField("variable"))
        return any(names[name] > 1 and variable.key is None for name, variable in state.variables.items())

    def drop_frozen_variables(
        self, table: ObjectTable, old: Program, new: Program
    ) -> dict[str, np.ndarray | StoredTensor]:
        """Remove the frozen variables, their copies and their optimizer. Returns the remaining entries."""
        nodes, by_node = table.nodes, self.objects.by_node
        frozen = (old.state.variables.keys() - new.state.variables.keys()) & new.main.by_name.keys()
        keys = {old.state.variables[name].key for name in frozen}
        gone = {by_node[name] for name in frozen if name in by_node}
        gone |= {at for at, key in self.keys.items() if key in keys}
        slots = [slot for node in nodes for slot in node.slot_variables]
        gone |= {slot.slot_variable_node_id for slot in slots if slot.original_variable_node_id in gone}
        bound = {at for entry in table.graph.concrete_functions.values() for at in entry.bound_inputs}
        gone = {at for at in gone if nodes[at].HasField("variable")} - bound
        optimizers = of_optimizers(table.graph)
        # The loader wants all of an optimizer's variables, so it goes whole or stays.
        if gone and optimizers.isdisjoint(bound) and not any(function_names(nodes[at]) for at in optimizers):
            gone |= optimizers
        gone -= {slot.original_variable_node_id for slot in slots if slot.slot_variable_node_id not in gone}
        table.remove(gone)
        table.renumber_variable_lists()
        gone_keys = {self.keys[at] for at in gone if at in self.keys}
        kept = {key: entry for key, entry in self.entries().items() if key not in gone_keys}
        staying = {at: each for at, each in self.counterparts.items() if at not in gone}
        return kept | table.checkpoint_entry(staying)
