"""Takes out of a frozen model's objects the variables that have become constants."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from metatf.errors import TargetError
from metatf.graph.program.program import Program
from metatf.graph.targets.bundle import StoredTensor
from metatf.graph.targets.saved_model.object_table import ObjectTable
from metatf.graph.targets.saved_model.objects import function_names, of_optimizers
from metatf.graph.targets.saved_model.stored_objects import StoredObjects


def drop_frozen_variables(
    table: ObjectTable, stored: StoredObjects, old: Program, new: Program
) -> dict[str, np.ndarray | StoredTensor]:
    """Remove the frozen variables, their copies and their optimizer. Returns the checkpoint that is left."""
    nodes, by_node = table.nodes, stored.objects.by_node
    frozen = (old.state.variables.keys() - new.state.variables.keys()) & new.main.by_name.keys()
    keys = {old.state.variables[name].key for name in frozen}
    gone = {by_node[name] for name in frozen if name in by_node}
    gone |= {at for at, key in stored.keys.items() if key in keys}
    slots = [slot for node in nodes for slot in node.slot_variables]
    gone |= {slot.slot_variable_node_id for slot in slots if slot.original_variable_node_id in gone}
    bound = {at for entry in table.graph.concrete_functions.values() for at in entry.bound_inputs}
    gone = {at for at in gone if nodes[at].HasField("variable")} - bound
    optimizers = of_optimizers(table.graph)
    # The loader wants all of an optimizer's variables, so it goes whole or stays.
    if gone and optimizers.isdisjoint(bound) and not any(function_names(nodes[at]) for at in optimizers):
        gone |= optimizers
    gone -= {slot.original_variable_node_id for slot in slots if slot.slot_variable_node_id not in gone}
    _remove(table, gone)
    return stored.entries_for(table.graph, gone)


def _remove(table: ObjectTable, variables: Collection[int]) -> None:
    """Remove the objects, and renumber lists such as `trainable_variables`. A gap would load as `None`."""
    table.remove(variables)
    lists = {c.node_id for node in table.nodes for c in node.children if c.local_name.endswith("variables")}
    for node in (table.nodes[at] for at in lists):
        if node.user_object.identifier == "trackable_list_wrapper":
            for position, child in enumerate(node.children):
                child.local_name = str(position)


def follow_assets(before: MetaGraphDef, shell: MetaGraphDef) -> None:
    """Point each asset's object at its file's position in the list of assets, which was written anew."""
    files = [asset.filename for asset in shell.asset_file_def]
    for asset in (node.asset for node in shell.object_graph_def.nodes if node.HasField("asset")):
        file = before.asset_file_def[asset.asset_file_def_index]
        if file.filename not in files:
            raise TargetError(f"The model's folder lacks its asset {file.filename!r}. Put the file back.")
        asset.asset_file_def_index = files.index(file.filename)
