"""Version 1 loops, whose cycles are cut so that terms stay acyclic.

The edge from a `NextIteration` back to its `Merge` becomes a `BACK_EDGE` leaf that names its source. Each
`Exit` waits on a `LOOP_BODY` marker, which waits on every `NextIteration` of the loop, so that a loop's
result still depends on the whole loop. Neither marker is ever written to a graph.
"""

from __future__ import annotations

from collections.abc import Iterable

from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.core import Op, Value
from metatf.meta.terms.node_def import TFlowMetaNodeDef, make_node_def
from metatf.meta.terms.symbol import TFlowMetaOpDef
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits

BACK_EDGE = TFlowMetaOpDef("_BackEdge")
LOOP_BODY = TFlowMetaOpDef("_LoopBody")
MARKERS = frozenset([BACK_EDGE.name, LOOP_BODY.name])


def back_edge(source: str) -> TFlowMetaNodeDef:
    return make_node_def(BACK_EDGE.name, None, Attrs(BACK_EDGE, {"source": source}))


def loop_body() -> TFlowMetaNodeDef:
    return make_node_def(LOOP_BODY.name, None, Attrs(LOOP_BODY, {}))


def without_markers(ops: Iterable[Op]) -> list[Op]:
    """`ops` without the markers."""
    return [op for op in ops if op.type not in MARKERS]


def inside_loops(roots: Iterable[Value]) -> set[int]:
    """The identities of the ops that give their values inside a loop."""
    depth: dict[int, int] = {}
    for op in postorder(roots):
        level = max((depth[id(dep)] for dep in op.deps), default=0)
        depth[id(op)] = level + (op.type in traits.ENTERS) - (op.type in traits.EXITS)
    return {key for key, level in depth.items() if level > 0}
