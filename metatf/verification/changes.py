"""Tells, without a run, what is the same in two stored graphs and what has changed."""

from __future__ import annotations

from collections.abc import Iterable

from metatf.graph import TFlowMetaGraph
from metatf.meta.convert.functions import definitions
from metatf.meta.terms.core import op_of
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits
from metatf.running.effects import reads_data
from metatf.running.outputs import Search, own_signatures, signature_tensors


def is_same_function(before: TFlowMetaGraph, after: TFlowMetaGraph, ours: str, theirs: str) -> bool:
    """Whether two functions have the same definitions, and their models the same weights."""
    are_alike = definitions(before.functions, [ours]) == definitions(after.functions, [theirs])
    return are_alike and _has_same_weights(before, after)


def _has_same_weights(before: TFlowMetaGraph, after: TFlowMetaGraph) -> bool:
    assert before.bundle is not None and after.bundle is not None
    # A checkpoint's index has a checksum of every weight.
    indices = [each.files.get("variables/variables.index") for each in (before.bundle, after.bundle)]
    ours, theirs = (index and (index.size, index.version) for index in indices)
    return ours == theirs and before.bundle.checkpoint is after.bundle.checkpoint


def have_same_draws(before: TFlowMetaGraph, after: TFlowMetaGraph, ours: str, theirs: str) -> bool:
    """Whether the random ops of two functions have the same names. Inlining gives them others."""

    def names(graph: TFlowMetaGraph, function: str) -> set[str]:
        nodes = (node for body in definitions(graph.functions, [function]).values() for node in body.node_def)
        return {node.name for node in nodes if node.op in traits.RANDOM}

    return names(before, ours) == names(after, theirs)


def is_lost_to_freezing(before: TFlowMetaGraph, after: TFlowMetaGraph, function: str) -> bool:
    """Whether a function of the first model is for training, and the second has lost variables to train."""
    ours, theirs = (sum(op.type in traits.VARIABLES for op in each.ops) for each in (before, after))
    return theirs < ours and function in before.objects.exports and before.objects.is_for_training(function)


def changed_beside_signatures(before: TFlowMetaGraph, after: TFlowMetaGraph) -> list[str]:
    """The last nodes of what a graph with signatures also computes from data, where they have changed."""
    signatures = own_signatures(before).values()
    if not signatures or before.shell.object_graph_def.nodes:  # An object's further work is in its functions.
        return []
    served = [value for each in signatures for value in signature_tensors(before, each.outputs).values()]
    used = {id(dep) for op in before.ops for dep in op.deps} | set(map(id, postorder(served)))
    has_data = Search(reads_data)
    return changed_steps(before, after, [op.name for op in before.ops if id(op) not in used and has_data(op)])


def changed_steps(before: TFlowMetaGraph, after: TFlowMetaGraph, names: Iterable[str]) -> list[str]:
    """Those of some nodes that both graphs have, and compute differently. A saver's do not count."""
    is_of_saver = Search(lambda op_type, attr: op_type.startswith(("Save", "Restore", "MergeV2")))
    shared = [name for name in names if name in before and name in after and not is_of_saver(before[name])]
    return [name for name in shared if op_of(before[name]) != op_of(after[name])]
