"""Tells, without a run, what is the same in two stored graphs and what has changed."""

from __future__ import annotations

from metatf.graph import TFlowMetaGraph
from metatf.meta.convert import definitions
from metatf.meta.terms import op_of
from metatf.ops import traits
from metatf.running import steps_of


def is_same_function(before: TFlowMetaGraph, after: TFlowMetaGraph, ours: str, theirs: str) -> bool:
    """Whether two functions have the same definitions, and their models the same weights."""
    if definitions(before.functions, [ours]) != definitions(after.functions, [theirs]):
        return False
    assert before.bundle is not None and after.bundle is not None
    # A checkpoint's index has a checksum of every weight.
    indices = [each.files.get("variables/variables.index") for each in (before.bundle, after.bundle)]
    old, new = (index and (index.size, index.version) for index in indices)
    return old == new and before.bundle.checkpoint is after.bundle.checkpoint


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


def changed_steps(before: TFlowMetaGraph, after: TFlowMetaGraph) -> list[str]:
    """The steps beside the outputs, such as a training op, that both graphs have and compute differently."""
    return [name for name in steps_of(before) if name in after and op_of(before[name]) != op_of(after[name])]
