"""The e-graph itself: terms, their classes of equal values, and the reason for each merge.

A node is an ordinary term over the terms of other nodes, so guards, replacements and facts need nothing
new. Only pure values are nodes. Any other tensor is a leaf, which rules see as a placeholder with its facts.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from metatf.graph.program import Body
from metatf.meta.facts import Facts, facts_of, facts_of_outputs, merge, stand_in
from metatf.meta.terms.core import Op, Tensor, make_tensor
from metatf.meta.terms.keys import Identity, identity_of, is_same
from metatf.meta.terms.rebuilding import with_inputs
from metatf.meta.terms.symbol import remember
from metatf.meta.terms.traversal import postorder, reachable
from metatf.rewriting.rules import Rule
from metatf.rewriting.subject import Use


@dataclasses.dataclass(frozen=True, slots=True)
class Node:
    """One term in an e-graph.

    Attributes:
        term: The term that rules see.
        original: The term that it was first added as. For a leaf, that is the real tensor.
        head: An op's type, its attrs and an output's index; `None` for a leaf.
        operands: The numbers of the nodes that it is written over.
        leaves: A bit for each leaf that it depends on.
    """

    term: Tensor
    original: Tensor
    head: tuple[str, Hashable, int] | None
    operands: tuple[int, ...]
    leaves: int


class Link(NamedTuple):
    """Why two nodes were merged: a rule made the one from the other, or their operands are equal."""

    before: int
    after: int
    rule: Rule | None


def over_operands(tensor: Tensor, operands: Mapping[int, Tensor]) -> Tensor:
    """A node's term with other operands at these positions; the same term if they are no different."""
    flat = tuple(operands.get(position, old) for position, old in enumerate(tensor.op.flat))
    if all(map(is_same, flat, tensor.op.flat)):
        return tensor
    return make_tensor(with_inputs(tensor.op, flat, ()), tensor.value_index)


def _head(tensor: Tensor) -> tuple[str, Hashable, int]:
    op, attr = tensor.op, tensor.op.node_def.attr
    is_weight = op.type == "Const" and attr.holds_weights()  # comparing two weights would read them both
    return op.type, id(attr) if is_weight else attr.essential(), tensor.value_index


class Classes:
    """Terms in classes of equal values. It is a `Subject`, so the one matcher runs on it.

    Nodes are numbered. Each class has the number of one of its nodes, and its members are those of its nodes
    that differ in their op or in the classes of their operands.
    """

    def __init__(self, body: Body, is_node: Callable[[Op], bool], terms: Iterable[Tensor]) -> None:
        self.body = body
        self.memo: dict[Hashable, Any] = {}
        self.is_node = is_node
        """Whether an op may be rewritten, or else is a leaf."""
        self.nodes: list[Node] = []
        self.members: dict[int, list[int]] = {}
        self.facts: dict[int, Facts] = {}
        """The merged facts of the members of each class."""
        self.links: list[Link] = []
        self.size = 0
        """How many members the classes have in all."""
        self.fixed = 0
        """The bits of the leaves that no rule may add to a value or drop from it. Dropping one could lose an
        effect behind it, and adding one that is computed from nodes could make a cycle."""
        self._parents: list[int] = []
        self._numbers: dict[Identity, int] = {}
        self._alive: list[Tensor] = []  # `_numbers` is keyed by `id`, so these must not be freed
        self._by_operands: dict[Hashable, int] = {}
        self._by_classes: dict[Hashable, int] = {}
        self._users: dict[int, list[int]] = {}
        self._stale: list[int] = []
        self._duplicates: set[int] = set()
        self._leaf_count = 0
        self._defaults = 0
        """The bits of the leaves that only look like constants, such as a tensor that a function captures."""
        self.roots = list(map(self.add, terms))
        """The nodes of the terms that it was made from."""
        self.given = len(self.nodes)
        """How many nodes those terms have. Nodes with higher numbers were made by rules."""

    def find(self, number: int) -> int:
        """The class of a node."""
        parents = self._parents
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    def number_of(self, tensor: Tensor) -> int | None:
        """The node of a term that was added."""
        return self._numbers.get(identity_of(tensor))

    def unknown_ops(self, tensor: Tensor) -> list[Op]:
        """The ops behind a term that have no node yet, inputs first."""
        return postorder([tensor], lambda op: (id(op), None) in self._numbers)

    def parts_of(self, tensor: Tensor) -> list[tuple[Tensor, int | None]]:
        """A term's new parts, inputs first, each with the class that it would join. Nothing is added."""
        found: dict[Identity, tuple[Tensor, int | None]] = {}
        for part in (*(operand for op in self.unknown_ops(tensor) for operand in op.flat), tensor):
            if identity_of(part) not in found:
                number = self.number_of(part)
                if number is None:
                    operands = (
                        found.get(identity_of(it), (it, self.number_of(it)))[1] for it in part.op.flat
                    )
                    classes = tuple(None if it is None else self.find(it) for it in operands)
                    number = self._by_classes.get((_head(part), classes))
                found[identity_of(part)] = part, number
        return list(found.values())

    def add(self, tensor: Tensor) -> int:
        """The node of a term, which is added with all its parts if it is new."""
        if self.number_of(tensor) is None:
            for op in postorder([tensor], lambda op: (id(op), None) in self._numbers or not self.is_node(op)):
                for operand in op.flat:
                    self._add_one(operand)
                self._numbers[id(op), None] = -1
        return self._add_one(tensor)

    def _add_one(self, tensor: Tensor) -> int:
        """Add a leaf, or a tensor whose operands have nodes."""
        number = self.number_of(tensor)
        if number is None:
            is_node = (id(tensor.op), None) in self._numbers and self.is_node(tensor.op)
            number = self._interned(tensor) if is_node else self._leaf(tensor)
            self._register(tensor, number)
        return number

    def _register(self, tensor: Tensor, number: int) -> None:
        self._numbers[identity_of(tensor)] = number
        self._numbers[id(tensor.op), None] = -1
        self._alive.append(tensor)

    def _leaf(self, tensor: Tensor) -> int:
        # A rule that looked behind a leaf could drop a control input, a custom gradient or a feed.
        facts = facts_of(tensor)
        self._leaf_count += 1
        if facts.constant is not None and tensor.op.node_def.name in self.body.fed:
            facts = facts.shape_alone()
            self._defaults |= 1 << self._leaf_count
        term = (
            tensor
            if tensor.op.type == "Placeholder" or facts.dtype is None
            else stand_in(facts, tensor.op.name)
        )
        if tensor.op.guarded or any(dep.deps for dep in tensor.op.deps):
            self.fixed |= 1 << self._leaf_count
        return self._new(Node(term, tensor, None, (), 1 << self._leaf_count))

    def _interned(self, tensor: Tensor) -> int:
        op, head = tensor.op, _head(tensor)
        operands = tuple([self._numbers[identity_of(operand)] for operand in op.flat])
        number = self._by_operands.get((head, operands))
        if number is not None:
            return number
        term, leaves = over_operands(tensor, {at: self.nodes[it].term for at, it in enumerate(operands)}), 0
        for operand in operands:
            leaves |= self.nodes[operand].leaves
        if term is not tensor and not leaves & self._defaults:
            remember(term.op, "facts", facts_of_outputs(op))
        number = self._by_operands[head, operands] = self._new(Node(term, tensor, head, operands, leaves))
        for operand in operands:
            self._users[self.find(operand)].append(number)
        self._stale.append(number)
        self.repair()
        return number

    def _new(self, node: Node) -> int:
        number = len(self.nodes)
        self.nodes.append(node)
        self._parents.append(number)
        self.members[number], self.facts[number], self._users[number] = [number], facts_of(node.term), []
        self.size += 1
        self._register(node.term, number)
        return number

    def union(self, before: int, after: int, rule: Rule | None) -> None:
        """Merge the classes of two nodes. `repair` merges what follows from that."""
        kept, gone = self.find(before), self.find(after)
        if kept == gone:
            return
        self.links.append(Link(before, after, rule))
        facts = merge(self.facts.pop(kept), self.facts.pop(gone))
        if len(self._users[kept]) < len(self._users[gone]):
            kept, gone = gone, kept
        self._parents[gone] = kept
        self.facts[kept] = facts
        self.members[kept] = sorted(self.members[kept] + self.members.pop(gone))
        self._stale += self._users[gone]
        self._users[kept] += self._users.pop(gone)

    def repair(self) -> None:
        """Merge the nodes that have come to compute the same from equal operands."""
        while self._stale:
            number = self._stale.pop()
            if number in self._duplicates:
                continue
            node = self.nodes[number]
            key = node.head, tuple(map(self.find, node.operands))
            other = self._by_classes.setdefault(key, number)
            if other != number:
                older, newer = sorted((other, number))
                self._by_classes[key] = older
                self.union(older, newer, None)
                if newer not in self._duplicates:
                    self._duplicates.add(newer)
                    self.members[self.find(newer)].remove(newer)
                    self.size -= 1

    def all_members(self) -> list[int]:
        """The members of all classes, the oldest first."""
        return sorted(number for members in self.members.values() for number in members)

    def below(self, roots: Iterable[int]) -> list[int]:
        """The classes of these nodes, and all that their members depend on."""

        def operands(eclass: int) -> Iterable[int]:
            return (self.find(it) for member in self.members[eclass] for it in self.nodes[member].operands)

        return list(reachable(map(self.find, roots), operands, key=int))

    def forms(self, operand: Tensor) -> Sequence[Tensor]:
        number = self.number_of(operand)
        if number is None:
            return (operand,)
        return [self.nodes[member].term for member in self.members[self.find(number)]]

    def same(self, a: Tensor, b: Tensor) -> bool:
        return self.find(self.add(a)) == self.find(self.add(b))

    def users(self, op: Op) -> Sequence[Use]:
        """No uses: only extraction decides which forms are used."""
        return ()

    def is_pure(self, op: Op) -> bool:
        return self.is_node(op)

    def twin(self, tensor: Tensor) -> None:
        """No twin: equal terms are already one node."""
