"""A compiled pattern, and the matches that it gives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from metatf import _tf
from metatf.errors import TermError
from metatf.graph.targets.kinds import adapter_for
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op, Tensor, Value, make_tensor, op_of
from metatf.meta.terms.dtypes import constant_value
from metatf.meta.terms.variables import is_default_var, is_form, is_var, var
from metatf.rewriting import machine
from metatf.rewriting.compiler import CHAINS, Compiler, as_pattern, root_types
from metatf.rewriting.machine import Constant, Open, Registers
from metatf.rewriting.scope import Scope


class Match(Mapping[Any, Any]):
    """One place where a pattern matches. `m[x]` is what the variable `x` is bound to."""

    __slots__ = ("roots", "_pattern", "_registers", "_scope")

    def __init__(self, roots: tuple[Any, ...], pattern: Pattern, registers: Registers, scope: Scope) -> None:
        self.roots = roots
        """The matched tensor's term for each of a rule's patterns."""
        self._pattern = pattern
        self._registers = registers
        self._scope = scope

    @property
    def root(self) -> Any:
        """The matched tensor's term."""
        return self.roots[0]

    @property
    def ops(self) -> list[Op]:
        """The ops that the pattern spells out, not those that its variables or numbers stand for."""
        found = [self._registers[register] for register in self._pattern.matched]
        ops = [
            op_of(item)
            for entry in found
            if entry is not None
            for item in (entry if type(entry) is list else [entry])
        ]
        return list({id(op): op for op in ops}.values())

    @property
    def function(self) -> str | None:
        """The name of the library function whose body the match is in; `None` in the main graph."""
        return self._scope.body.function

    @property
    def graph(self) -> Any:
        """The live `tf.Graph` that the match is in; `None` in a stored graph."""
        return self._scope.body.graph

    @property
    def functions(self) -> Mapping[str, Any]:
        """The target's function library, by name."""
        body = self._scope.body
        return MappingProxyType(body.library if body.graph is None else _tf.graph_functions(body.graph))

    @property
    def memo(self) -> dict[Any, Any]:
        """A dict for rules to keep notes in. All matches of one `rewrite` share it."""
        return self._scope.memo

    def term(self, variable: Any) -> Any:
        """As `m[variable]`, but the tensor rather than the value of a `const`."""
        value = self._registers[self._pattern.slots[variable]]
        if value is None:
            raise KeyError(variable)
        return value.tensor if type(value) is Constant else None if value is Open else value

    def is_shared(self, tensor: Any) -> bool:
        """Whether the op of a tensor or variable has more than one use, counting the graph's outputs."""
        return len(self._scope.users(op_of(self.term(tensor) if is_var(tensor) else tensor))) > 1

    def twin(self) -> Tensor | None:
        """A tensor that was matched earlier and is the same pure op on the same inputs as the root."""
        first = self._scope.first_like(self.root.op) if type(self.root) is Tensor else None
        return None if first is None or first is self.root.op else make_tensor(first, self.root.value_index)

    def __getitem__(self, variable: Any) -> Any:
        variable = var(variable) if isinstance(variable, str) else variable
        term = self.term(variable)
        return (
            constant_value(term) if type(self._registers[self._pattern.slots[variable]]) is Constant else term
        )

    def __iter__(self) -> Iterator[Any]:
        slots = self._pattern.slots.items()
        return (v for v, slot in slots if self._registers[slot] is not None and not is_default_var(v))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Match({', '.join([repr(self.root), *(f'{v}={self.term(v)!r}' for v in self)])})"


class Pattern:
    """One pattern, or several that share variables, compiled."""

    def __init__(self, written: Any) -> None:
        self.terms = tuple(map(_checked, written if isinstance(written, tuple) else [written]))
        if not self.terms:
            raise TermError("A tuple of patterns must hold at least one.")
        compiler = Compiler()
        self.items, variables = [], []
        for term in self.terms:
            compiler.used.clear()
            self.items.append(compiler.item(term))
            variables.append(list(compiler.used))
        self.size, self.slots, self.matched = compiler.size, compiler.slots, compiler.matched
        self.wrappers = compiler.wrappers
        self.types = self.items[0].types
        """The types of op that the first pattern can match, or `None` for any."""
        root = op_of(self.terms[0])
        needs = [root_types(tensor) for tensor in root.flat] if root is not None and self.types else []
        self.operand_types = [types for types in needs if types is not None]
        """For each operand that the root spells out, the types that it can have."""
        self.takes_ops = type(self.terms[0]) is Op
        self._links = [next((s for s in own if s in variables[0]), None) for own in variables]
        form = self.terms[0]
        while is_form(form) and form.kind == "bind":
            form = form.args[1]
        is_open_chain = is_form(form) and any(getattr(arg, "splices", False) for arg in form.args)
        self.absorbed_by = CHAINS.get(form.kind) if is_open_chain else None

    def matches(self, value: Value, scope: Scope) -> Iterator[Match]:
        """Each way in which the one pattern matches `value`."""
        if type(value) is Op and not self.takes_ops:
            return
        registers: Registers = [None] * self.size
        registers[0], scope.attempts = value, 0
        for found in machine.run(self.items[0].steps, registers, scope):
            yield Match((value,), self, found, scope)

    def is_part_of_larger_match(self, op: Op, scope: Scope) -> bool:
        """Whether `op` only adds to a longer sum, which the pattern is tried on instead."""
        if self.absorbed_by is None:
            return False
        users = scope.users(op)
        return bool(users) and all(index is not None and user in self.absorbed_by for index, user in users)

    def search(self, scope: Scope) -> Iterator[Iterator[Match]]:
        """For each place that the first pattern may match, the matches that start there."""
        values = scope.body.tensors()
        others = [self._candidates(position, values, scope) for position in range(1, len(self.items))]
        for value in values:
            op = op_of(value)
            if (self.types is None or op.type in self.types) and not self.is_part_of_larger_match(op, scope):
                yield (m for first in self.matches(value, scope) for m in self._joined(first, others))

    def _candidates(self, position: int, values: Sequence[Value], scope: Scope) -> dict[Any, list[Value]]:
        """The values that one pattern matches alone, by what they bind a variable of the first one to."""
        item, link = self.items[position], self._links[position]
        found: dict[Any, dict[int, Value]] = {}
        for value in values:
            if type(value) is Tensor and (item.types is None or value.op.type in item.types):
                scope.attempts = 0
                for registers in machine.attempt(item, value, [None] * self.size, scope):
                    found.setdefault(_key(registers, link), {})[id(value)] = value
        return {key: list(group.values()) for key, group in found.items()}

    def _joined(self, match: Match, others: list[dict[Any, list[Value]]]) -> Iterator[Match]:
        position = len(match.roots)
        if position == len(self.items):
            yield match
            return
        registers, scope = match._registers, match._scope
        taken = {identity_of(root) for root in match.roots}
        for value in others[position - 1].get(_key(registers, self._links[position]), ()):
            if identity_of(value) not in taken:
                for found in machine.attempt(self.items[position], value, registers, scope):
                    yield from self._joined(Match((*match.roots, value), self, found, scope), others)


def _checked(pattern: Any) -> Any:
    if isinstance(pattern, str):
        raise TermError(
            f"A pattern is a term such as mt.relu(x), with x = var('x'), and not text. "
            f"To match a string constant, write mt({pattern!r})."
        )
    return as_pattern(pattern)


def spelt_out_gradients(match: Match) -> set[int]:
    """The matched ops, by identity, whose custom gradient is part of the pattern, and so goes with them."""
    return {id(op_of(match._registers[register])) for register in match._pattern.wrappers}


def identity_of(value: Any) -> Any:
    """What tells one tensor of a graph from another, however alike."""
    return id(op_of(value)), getattr(value, "value_index", None)


def _key(registers: Registers, slot: int | None) -> Any:
    value = None if slot is None else registers[slot]
    return identity_of(value) if type(value) is Tensor else None


@rare_collections()
def find(target: Any, pattern: Any) -> list[Match]:
    """Each place in `target` and its functions where `pattern` matches, inputs first.

    A place is listed once, even if commutative operands let it match in several ways. With a tuple of
    patterns, each set of places is.
    """
    compiled = Pattern(pattern)
    found: dict[frozenset[Any], Match] = {}
    for body in adapter_for(target).bodies():
        for matches in compiled.search(Scope(body)):
            for match in matches:
                found.setdefault(frozenset(map(identity_of, match.roots)), match)
                if len(match.roots) == 1:
                    break
    return list(found.values())
