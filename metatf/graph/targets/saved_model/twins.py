"""Finds the variables that a SavedModel stores twice, once for each of TensorFlow's loaders.

That happens where a Keras 3 variable and the `tf.Variable` inside it are both saved, as `export` does in
Keras 3.12. A Session restores the one entry of the checkpoint, and `tf.saved_model.load` the other.
"""

from __future__ import annotations

from collections import Counter

from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObjectGraph
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from metatf.graph.program.state import State
from metatf.graph.targets.bundle import Bundle
from metatf.graph.targets.saved_model.object_table import CHECKPOINT_KEY
from metatf.graph.targets.saved_model.objects import Objects
from metatf.graph.targets.saved_model.state_reading import SavedValue


def twin_keys(objects: Objects, state: State, bundle: Bundle | None) -> dict[str, str]:
    """By node: the key that `tf.saved_model.load` restores a variable from, if a Session uses another."""
    entries = bundle.stored_tensors() if bundle is not None and objects.by_node else {}
    if CHECKPOINT_KEY not in entries:
        return {}
    stored = TrackableObjectGraph.FromString(SavedValue(lambda: entries, CHECKPOINT_KEY).read().item())
    keys = _keys_by_object(objects.graph, stored)
    return {
        name: keys[at]
        for name, at in objects.by_node.items()
        if at in keys and name in state.variables and state.variables[name].key != keys[at]
    }


def shows_twins(objects: Objects, state: State) -> bool:
    """Twins that no signature uses still show: two objects have the name of a node that nothing restores."""
    names = Counter(node.variable.name for node in objects.graph.nodes if node.HasField("variable"))
    return any(names[name] > 1 and variable.key is None for name, variable in state.variables.items())


def _keys_by_object(saved: SavedObjectGraph, stored: TrackableObjectGraph) -> dict[int, str]:
    """The key of each variable. The loader pairs the two graphs' objects by their paths from the root."""
    keys: dict[int, str] = {}
    pairs, seen = [(0, 0)], {0}
    for at, counterpart in pairs:
        node = stored.nodes[counterpart]
        for attribute in node.attributes:
            if attribute.name == "VARIABLE_VALUE":
                keys[at] = attribute.checkpoint_key
        children = {child.local_name: child.node_id for child in node.children}
        for child in saved.nodes[at].children:
            if child.local_name in children and child.node_id not in seen:
                seen.add(child.node_id)
                pairs.append((child.node_id, children[child.local_name]))
    return keys
