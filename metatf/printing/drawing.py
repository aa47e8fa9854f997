"""`draw`: a target as a picture."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

from metatf.errors import TargetError
from metatf.graph.program.body import Body, lookup
from metatf.graph.program.dataflow import called_functions
from metatf.graph.targets import Adapter, Target, adapter_for
from metatf.meta.terms import Op, Value, loops, op_of, postorder, rare_collections
from metatf.meta.terms.types import TensorLike, Term
from metatf.printing.egraphs import SerializableEGraph, picture_of_egraph
from metatf.printing.nodes import Edge, OpNode, incoming_edges
from metatf.printing.picture import MAX_NODES, Picture, picture_of
from metatf.rewriting import Match, Rule, find
from metatf.rewriting.compiler import as_pattern

Highlight: TypeAlias = "Term | TensorLike | Rule | Match | Collection[Highlight]"

_Address = tuple[str | None, str | int]
"""An op's function and name, which stay the same when a graph is read again. An unnamed op has its `id`."""


@rare_collections()
def draw(
    target: Target | SerializableEGraph, highlight: Highlight | None = None, *, max_nodes: int = MAX_NODES
) -> Picture:
    """A picture of what `target` computes and of the functions that it calls, grouped by scope.

    Args:
        target: Any target, or an `EGraph`.
        highlight: What to colour: a pattern, a `Rule`, a `Match`, a tensor, the name of a node, a scope or
            an op type, or a list of those. In an e-graph, op types only.
        max_nodes: The most boxes to draw. A larger graph is folded, and opened first around `highlight`.

    Returns:
        A picture, with `source` in the DOT language and `save(path)`. A notebook shows it inline.
    """
    if isinstance(target, SerializableEGraph):
        op_types = [highlight] if isinstance(highlight, str) else highlight or []
        if not isinstance(op_types, list | tuple | set) or not all(isinstance(t, str) for t in op_types):
            raise TargetError(f"In an e-graph, highlight takes op types such as 'MatMul', not {highlight!r}.")
        return picture_of_egraph(target.to_json(), op_types, max_nodes)
    adapter = adapter_for(target)
    bodies: dict[str | None, Body] = {}
    for body in adapter.bodies():
        bodies.setdefault(body.function, body)
    marked = set() if highlight is None else set(_addresses(target, bodies, highlight))
    return picture_of(_nodes(adapter, bodies, marked), max_nodes)


def _address(function: str | None, op: Op) -> _Address:
    return function, op.name or id(op)


def _addresses(target: Target, bodies: dict[str | None, Body], highlight: Highlight) -> Iterator[_Address]:
    main = bodies[None]
    members = set(map(id, main.ops))
    pending = [highlight]
    for item in pending:
        if isinstance(item, list | set) or (isinstance(item, tuple) and not _is_open_pattern(item)):
            pending += item
        elif isinstance(item, Match):
            yield from (_address(item.function, op) for op in (*item.ops, *map(op_of, item.roots)))
        elif isinstance(item, str):
            yield from _named(bodies, item)
        elif isinstance(item, Rule | tuple):
            pending += find(target, item.pattern if isinstance(item, Rule) else item)
        else:
            op = op_of(as_pattern(item))
            if op is not None and op.ground and (id(op) in members or op.name in main.by_name):
                yield _address(None, op)
            else:
                pending += find(target, item)


def _is_open_pattern(items: Sequence[Highlight]) -> bool:
    """Whether a tuple holds patterns that may share variables, and so must be matched together."""
    kinds = Match | Rule | str | list | tuple
    return any(not isinstance(i, kinds) and not getattr(as_pattern(i), "ground", False) for i in items)


def _named(bodies: dict[str | None, Body], text: str) -> list[_Address]:
    """The node of this name, or else the ops in this scope, or else those of this type in any letter case."""
    node = text.partition(":")[0]
    scope = node.rstrip("/") + "/"
    everything = [(function, name) for function, body in bodies.items() for name in body.by_name]
    found: list[_Address] = [(function, name) for function, name in everything if name == node]
    found = found or [(function, name) for function, name in everything if name.startswith(scope)]
    ops = [(function, op) for function, body in bodies.items() for op in body.ops]
    types = sorted({op.type for _, op in ops if op.type.lower() == text.lower()})
    op_type = text if text in types else next(iter(types), None)
    typed = (_address(function, op) for function, op in ops if op.type == op_type)
    # If nothing is found, `lookup` raises an error that suggests the nearest names.
    return found or list(typed) or [_address(None, op_of(lookup(bodies[None].by_name, text)))]


def _nodes(adapter: Adapter, bodies: dict[str | None, Body], marked: set[_Address]) -> list[OpNode]:
    main = bodies[None]
    results = list(adapter.results() if main.named else main.outputs)
    shown = _reached(bodies, results, [])
    if marked and not any(_address(function, op) in marked for function, ops in shown.items() for op in ops):
        # No signature needs the highlighted ops, which may be a saver's, so draw those as results too.
        results += [op for op in main.ops if _address(None, op) in marked]
        shown = _reached(bodies, results, sorted({function for function, _ in marked if function}))
    nodes = {
        id(op): OpNode(op, function, "highlighted" if _address(function, op) in marked else None)
        for function, ops in reversed(shown.items())
        for op in loops.without_markers(ops)
    }
    for node in nodes.values():
        incoming = list(incoming_edges(node.op, bodies[node.function].by_name))
        for callee in (bodies[name] for name in node.op.node_def.callees() if name in bodies):
            incoming += [(op_of(result), "call", 0) for result in callee.outputs[:1]]
        node.edges += [Edge(nodes[id(op)], kind, index) for op, kind, index in incoming if id(op) in nodes]
    return list(nodes.values())


def _reached(
    bodies: dict[str | None, Body], results: list[Value], functions: list[str]
) -> dict[str | None, list[Op]]:
    """By function, the ops behind `results`, and those of `functions` and of all that any of them call."""
    main = postorder(results)
    return {None: main, **{name: bodies[name].ops for name in called_functions(main, bodies, functions)}}
