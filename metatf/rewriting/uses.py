"""Tracks the uses of each op of a body while a pass rewrites it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from metatf.graph.program import Body
from metatf.meta.terms import Op, Value, identity_of, op_of
from metatf.rewriting.subject import Use


@dataclasses.dataclass(eq=False, slots=True)
class _Edge:
    source: int
    output: int | None
    user: Op | None


class Uses:
    """The edges of a body. An op and the copies that a pass makes of it, which `origins` knows, count as one.

    It builds the edges only when first asked. It also watches the ops that a declining rule asked about, so
    that the engine makes another pass only if their uses change.
    """

    def __init__(self, body: Body, origins: Mapping[int, Op], copies: Mapping[int, Op]) -> None:
        self._body = body
        self._origins, self._copies = origins, copies
        self.replacements: list[tuple[Op, int | None, Value, Sequence[Op]]] = []
        """Replacements not yet counted: an op, its output's index, the new value, and its new ops."""
        self.asked: list[int] = []
        """The ops that the current rule has asked about."""
        self._is_built = False
        self._readers: dict[int, dict[_Edge, None]] = {}
        self._inputs: dict[int, list[_Edge]] = {}
        self._unused: set[int] = set()
        self._watched: set[int] = set()
        self._changed: set[int] = set()

    def of(self, op: Op) -> list[Use]:
        """Each use of an op, as the graph now stands."""
        self._catch_up()
        key = self._key(op)
        self.asked.append(key)
        edges = self._readers.get(key, ())
        return [Use(edge.output, self._copies.get(id(edge.user), edge.user)) for edge in edges]

    def watch_asked(self) -> None:
        """Watch the ops in `asked`: the rule that asked declined, and may accept if their uses change."""
        self._watched.update(self.asked)
        self.asked.clear()

    def has_watched_changes(self) -> bool:
        """Whether the uses of a watched op have changed, and the op is still in the graph."""
        if not self._watched:
            return False
        self._catch_up()
        return not self._changed <= self._unused

    def add(self, ops: Iterable[Op]) -> None:
        """Count the edges of new ops, which are given inputs first, from now on."""
        self._catch_up()
        self._add(ops)

    def _key(self, op: Op) -> int:
        return id(self._origins.get(id(op), op))

    def _catch_up(self) -> None:
        if not self._is_built:
            self._is_built = True
            self._add(self._body.ops)
            body = self._body
            # A constant that is kept only for its name, by a saved function, does not count as used.
            kept = [value for value in body.kept if op_of(value).type != "Const"]
            for value in (*body.results, *body.effects, *kept):
                self._attach([_Edge(self._key(op_of(value)), identity_of(value)[1], None)])
        for replacement in self.replacements:
            self._replace(*replacement)
        self.replacements.clear()

    def _add(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if id(op) not in self._inputs:
                edges = [_Edge(self._key(tensor.op), tensor.value_index, op) for tensor in op.flat]
                edges += [_Edge(self._key(control), None, op) for control in op.control_inputs]
                self._inputs[id(op)] = edges
                self._attach(edges)

    def _replace(self, op: Op, output: int | None, value: Value, fresh: Sequence[Op]) -> None:
        self._add(fresh)
        inside = set(map(id, fresh))  # a replacement may wrap what it replaces
        moves_all = op.has_one_output
        edges = [edge for edge in self._readers.get(id(op), ()) if id(edge.user) not in inside]
        edges = [edge for edge in edges if moves_all or edge.output == output]
        source, new_output = self._key(op_of(value)), identity_of(value)[1]
        for edge in edges:
            del self._readers[id(op)][edge]
            edge.source, edge.output = source, None if edge.output is None else new_output
        self._attach(edges)
        self._drop_if_unused(id(op))

    def _attach(self, edges: list[_Edge]) -> None:
        pending = edges.copy()
        for edge in pending:
            self._readers.setdefault(edge.source, {})[edge] = None
            if edge.source in self._watched:
                self._changed.add(edge.source)
            if edge.source in self._unused:
                self._unused.remove(edge.source)
                pending += self._inputs.get(edge.source, ())

    def _drop_if_unused(self, key: int) -> None:
        pending = [key]
        for key in pending:
            if key in self._watched:
                self._changed.add(key)
            if not self._readers.get(key) and key not in self._unused:
                self._unused.add(key)
                for edge in self._inputs.get(key, ()):
                    del self._readers[edge.source][edge]
                    pending.append(edge.source)
