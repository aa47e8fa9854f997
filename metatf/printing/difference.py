"""`diff`: the ops that were added, removed and changed between two targets."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from metatf._text import listed
from metatf.errors import printable
from metatf.graph.program import Body
from metatf.graph.targets import Target, bodies_of
from metatf.meta.terms import Op, loops, rare_collections
from metatf.meta.terms.attrs import CUSTOM_GRADIENT, HISTORY, LABEL
from metatf.meta.terms.node_def import TFlowMetaNodeDef
from metatf.ops import values
from metatf.printing.nodes import Edge, OpNode, brief, incoming_edges
from metatf.printing.pairing import BodyPairing, pair_programs
from metatf.printing.picture import MAX_NODES, Picture, picture_of
from metatf.printing.tree import shown_type

_SIGNS = {"removed": "-", "added": "+", "changed": "~"}


@dataclasses.dataclass(frozen=True)
class OpChange:
    """One op that differs. `before` is `None` for an added op, and `after` for a removed one."""

    before: Op | None
    after: Op | None
    function: str | None
    """The library function that the op is in; `None` in the main graph."""
    details: tuple[str, ...] = ()
    """For a changed op, each field with its old and its new value."""

    @property
    def op(self) -> Op:
        """The op as it is now, or was last."""
        return self.after or self.before  # type: ignore[return-value]

    @property
    def kind(self) -> str:
        """`added`, `removed` or `changed`."""
        return "added" if self.before is None else "removed" if self.after is None else "changed"

    def __str__(self) -> str:
        heading = f"{_SIGNS[self.kind]} {shown_type(self.op)} {self.op.name or ''}".rstrip()
        return printable(f"{heading}: {'; '.join(self.details)}" if self.details else heading)


class Diff(Picture):
    """What differs between two targets. It prints as text, is false if nothing does, and is a picture too."""

    def __init__(self, pairings: list[BodyPairing], max_nodes: int) -> None:
        self._pairings = [(p, changes) for p in pairings if (changes := list(_changes(p)))]
        self._max_nodes = max_nodes
        changes = [change for _, found in self._pairings for change in found]
        self.added = [change for change in changes if change.kind == "added"]
        """The `OpChange` of each op that only `after` has."""
        self.removed = [change for change in changes if change.kind == "removed"]
        """The `OpChange` of each op that only `before` has."""
        self.changed = [change for change in changes if change.kind == "changed"]
        """The `OpChange` of each op whose type, name, attrs, inputs or device differ."""

    def __bool__(self) -> bool:
        return bool(self._pairings)

    def _summary(self) -> str:
        if not self:
            return "No op differs."
        return f"{len(self.added):,} added, {len(self.removed):,} removed, {len(self.changed):,} changed"

    def __repr__(self) -> str:
        lines = []
        for _, changes in self._pairings:
            if function := changes[0].function:
                lines += [f"In function {printable(function)}:", *(f"  {change}" for change in changes)]
            else:
                lines += map(str, changes)
        return "\n".join([*lines, self._summary()])

    @functools.cached_property
    def source(self) -> str:  # type: ignore[override]
        """The picture of the changes and their neighbours, in the DOT language."""
        nodes = [node for pairing, changes in self._pairings for node in _nodes(pairing, changes)]
        return picture_of(nodes, self._max_nodes, self._summary()).source

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return super()._repr_mimebundle_() | {"text/plain": repr(self)}


@rare_collections()
def diff(before: Target, after: Target, *, max_nodes: int = MAX_NODES) -> Diff:
    """The ops that were added, removed and changed, in the main graphs and in their functions.

    Ops pair up by name, and otherwise by their place. Constants are compared bit by bit; the values of
    variables are not part of a graph, and are not compared.

    Args:
        before: Any target.
        after: Any target, of the same kind or another.
        max_nodes: The most boxes in the picture.

    Returns:
        An object with the lists `added`, `removed` and `changed`. It prints as text, and has `source` and
        `save(path)` as the result of `draw` has.
    """
    return Diff(pair_programs(bodies_of(before), bodies_of(after)), max_nodes)


def _changes(pairing: BodyPairing) -> Iterator[OpChange]:
    function = pairing.new.function or pairing.old.function
    for op in loops.without_markers(pairing.old.ops):
        if id(op) not in pairing.new_of:
            yield OpChange(op, None, function)
    for op in loops.without_markers(pairing.new.ops):
        was = pairing.old_of.get(id(op))
        if was is None:
            yield OpChange(None, op, function)
        elif was is not op and (details := tuple(_details(pairing, was, op))):
            yield OpChange(was, op, function, details)


def _details(pairing: BodyPairing, was: Op, op: Op) -> Iterator[str]:
    calls = was.op_def.schema.is_function and op.op_def.schema.is_function
    if shown_type(was) != shown_type(op) or (was.type != op.type and not calls):
        types = (was.type, op.type) if shown_type(was) == shown_type(op) else map(shown_type, (was, op))
        yield "type {} -> {}".format(*types)
    # Compare names only where they are kept: a tensor that is rebuilt in its own graph needs a new one.
    if pairing.old.named and pairing.new.named and was.name != op.name:
        yield f"name {was.name} -> {op.name}"
    if was.type == op.type or calls:
        yield from _attr_details(was.node_def, op.node_def)
    if was.node_def.device != op.node_def.device:
        yield f"device {was.node_def.device!r} -> {op.node_def.device!r}"
    old, new = list(incoming_edges(was, pairing.old.by_name)), list(incoming_edges(op, pairing.new.by_name))
    for title, is_control in ("inputs", False), ("control inputs", True):
        before = [edge for edge in old if (edge[1] == "control") == is_control]
        after = [edge for edge in new if (edge[1] == "control") == is_control]
        moved = [(id(pairing.new_of.get(id(source))), output) for source, _, output in before]
        present = [(id(source), output) for source, _, output in after]
        is_same = set(moved) == set(present) if is_control else moved == present
        if not is_same:
            yield f"{title} {_edge_names(before)} -> {_edge_names(after)}"


def _attr_details(old: TFlowMetaNodeDef, new: TFlowMetaNodeDef) -> Iterator[str]:
    if old.attr is new.attr:
        return
    renamed = dict(zip(old.callees(), new.callees(), strict=False))
    for key in sorted({*old.attr.compared(), *new.attr.compared()} - {LABEL, HISTORY}):
        in_both = old.attr.has(key) and new.attr.has(key)
        # Skip a custom gradient's name, which is new in each trace, and equal bytes, to save decoding them.
        if in_both and (key == CUSTOM_GRADIENT or old.attr.encoded(key) == new.attr.encoded(key)):
            continue
        a, b = old.attr.get(key), new.attr.get(key)
        if not values.same(_with_callees(a, renamed), b):
            yield f"{key} {brief(a)} -> {brief(b)}" if brief(a) != brief(b) else f"{key} differs"


def _with_callees(value: values.Attr, renamed: dict[str, str]) -> values.Attr:
    if isinstance(value, values.FunctionRef):
        return dataclasses.replace(value, name=renamed.get(value.name, value.name))
    return tuple(_with_callees(item, renamed) for item in value) if isinstance(value, tuple) else value


def _edge_names(edges: list[tuple[Op, str, int]]) -> str:
    names = [f"{op.name or op.type}{f':{output}' if output else ''}" for op, _, output in edges]
    return f"({listed(names, 6, repeats=True)})"


def _nodes(pairing: BodyPairing, changes: list[OpChange]) -> list[OpNode]:
    """The changed ops of one body and their neighbours, with the edges of both versions."""
    function = changes[0].function
    old, new = loops.without_markers(pairing.old.ops), loops.without_markers(pairing.new.ops)
    nodes = {id(op): OpNode(op, function) for op in new}
    before = {
        id(op): nodes[id(pairing.new_of[id(op)])] if id(op) in pairing.new_of else OpNode(op, function)
        for op in old
    }
    for change in changes:
        node = nodes[id(change.after)] if change.after else before[id(change.before)]
        node.mark = change.kind
        node.notes = tuple(text for text in change.details if not text.startswith(("inputs", "control")))[:4]

    def all_edges(body: Body, of: dict[int, OpNode]) -> dict[tuple[OpNode, Edge], None]:
        return {
            (of[id(op)], Edge(of[id(source)], kind, output)): None
            for op in loops.without_markers(body.ops)
            for source, kind, output in incoming_edges(op, body.by_name)
        }

    was, now = all_edges(pairing.old, before), all_edges(pairing.new, nodes)
    shown: set[OpNode] = set()
    for node, edge in was | now:
        mark = "removed" if (node, edge) not in now else "added" if (node, edge) not in was else None
        if mark or ((node.mark or edge.source.mark) and edge.kind != "control"):
            node.edges.append(edge._replace(mark=mark))
            shown.update((node, edge.source))
    return [node for node in dict.fromkeys([*before.values(), *nodes.values()]) if node.mark or node in shown]
