"""A compiled pattern, and the matches that it gives."""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import tensorflow as tf

from metatf import _tf
from metatf.errors import TermError
from metatf.graph.program.body import distinct
from metatf.graph.targets import Target, bodies_of
from metatf.meta.logic.folded_sizes import FOLDED, depends_only_on_shapes
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op, Tensor, Value, op_of
from metatf.meta.terms.dtypes import constant_value
from metatf.meta.terms.keys import identity_of
from metatf.meta.terms.types import Term, Var
from metatf.meta.terms.variables import is_default_var, is_form, is_var, var
from metatf.ops.values import hash_key
from metatf.rewriting import forms
from metatf.rewriting.compiler import Compiler, Written, alternatives, as_pattern, root_types
from metatf.rewriting.machine import BoundConstant, Machine, Registers, bound_term
from metatf.rewriting.scope import Scope
from metatf.rewriting.subject import Subject

_Candidates = dict[Hashable, list[Value]]


class Match(Mapping[Var, Any]):
    """One place where a pattern matches. `m[x]` is what the variable `x` is bound to."""

    __slots__ = ("roots", "subject", "found", "_searcher", "_registers")
    found: Iterable[tuple[Value, ...]]  # the replacements, set by a searcher that finds them too

    def __init__(
        self, roots: tuple[Tensor, ...], searcher: Searcher, registers: Registers, subject: Subject
    ) -> None:
        self.roots = roots
        """The matched tensor's term for each of a rule's patterns; for an op without outputs, the op's."""
        self.subject = subject
        self._searcher = searcher
        self._registers = registers

    @property
    def root(self) -> Tensor:
        """The matched tensor's term."""
        return self.roots[0]

    @property
    def ops(self) -> list[Op]:
        """The ops that the pattern spells out, not those that its variables or numbers stand for."""
        return self._ops_in(self._searcher.matched)

    @property
    def wrappers(self) -> list[Op]:
        """Those of `ops` whose custom gradient is part of the pattern, and so goes with them."""
        return self._ops_in(self._searcher.wrappers)

    def _ops_in(self, registers: Iterable[int]) -> list[Op]:
        ops: list[Op] = []
        for entry in map(self._registers.__getitem__, registers):
            if entry is not None:
                ops += entry if type(entry) is list else [op_of(entry)]
        return list(distinct(ops))

    @property
    def function(self) -> str | None:
        """The name of the library function whose body the match is in; `None` in the main graph."""
        return self.subject.body.function

    @property
    def graph(self) -> tf.Graph | None:
        """The live `tf.Graph` that the match is in; `None` in a stored graph."""
        return self.subject.body.graph

    @property
    def functions(self) -> Mapping[str, object]:
        """The target's function library, by name."""
        body = self.subject.body
        return MappingProxyType(body.library if body.graph is None else _tf.graph_functions(body.graph))

    @property
    def memo(self) -> dict[Hashable, Any]:
        """A dict for rules to keep notes in. All matches of one `rewrite` share it."""
        return self.subject.memo

    def term(self, variable: Var) -> Any:
        """As `m[variable]`, but the tensor rather than the value of a `const`."""
        value = self._registers[self._searcher.slots[variable]]
        if value is None:
            raise KeyError(variable)
        return bound_term(value)

    def is_shared(self, tensor: Term) -> bool:
        """Whether the op of a tensor or variable has more than one use, counting the graph's outputs."""
        return len(self.subject.users(op_of(self.term(tensor) if is_var(tensor) else tensor))) > 1

    def users(self, tensor: Tensor | Var) -> list[Op | None]:
        """The op of each use of a tensor or variable, with `None` for an output of the graph."""
        read: Tensor = self.term(tensor) if is_var(tensor) else tensor
        return [use.op for use in self.subject.users(read.op) if use.output in (read.value_index, None)]

    def is_pure(self, op: Op) -> bool:
        """Whether an op is only a function of its operands, and so may be copied, merged or dropped."""
        return self.subject.is_pure(op)

    def twin(self) -> Tensor | None:
        """A tensor that was matched earlier and is the same pure op on the same inputs as the root."""
        return self.subject.twin(self.root) if type(self.root) is Tensor else None

    def __getitem__(self, variable: Var | str) -> Any:
        variable = var(variable) if isinstance(variable, str) else variable
        is_constant = type(self._registers[self._searcher.slots[variable]]) is BoundConstant
        return constant_value(self.term(variable)) if is_constant else self.term(variable)

    def __contains__(self, variable: object) -> bool:
        slot = self._searcher.slots.get(var(variable) if isinstance(variable, str) else variable)
        return slot is not None and self._registers[slot] is not None

    def __iter__(self) -> Iterator[Var]:
        return (
            variable for variable in self._searcher.slots if variable in self and not is_default_var(variable)
        )

    def __len__(self) -> int:
        return sum(1 for _ in self)

    __eq__, __hash__ = object.__eq__, object.__hash__  # two places with equal bindings are two matches

    def __repr__(self) -> str:
        return f"Match({', '.join([repr(self.root), *(f'{v}={self.term(v)!r}' for v in self)])})"


class Searcher:
    """Finds the matches of one pattern, or of several that share variables. It is one half of a rule."""

    reads_whole_body = False
    """Whether its matches come from a whole body at once, with replacements that go in as they are."""

    def __init__(self, written: Written | tuple[Written, ...]) -> None:
        self.written = written
        self.source: Any = written
        """The argument that makes this again. A pickle holds only that, since compiled code has closures."""
        self.terms = tuple(map(_checked, written if isinstance(written, tuple) else [written]))
        if not self.terms:
            raise TermError("A tuple of patterns must hold at least one.")
        compiler = Compiler()
        self.codes, variables = [], []
        for term in self.terms:
            compiler.used.clear()
            self.codes.append(compiler.compile(term))
            variables.append(list(compiler.used))
        self.size, self.slots = compiler.size, compiler.slots
        self.matched, self.wrappers = compiler.matched, compiler.wrappers
        self._links = [next((slot for slot in own if slot in variables[0]), None) for own in variables]
        """For each pattern, the register of a variable that it shares with the first."""
        roots = alternatives(self.terms[0])
        self.is_root_only = all(
            type(root) is forms.OfType or (is_var(root) and not is_form(root)) for root in roots
        )
        """Whether the first pattern says nothing of the root's operands."""
        self._takes_ops = any(type(root) in (Op, forms.OfType) for root in roots)
        self._type_filters = [(_types_at(root), _operand_types(root)) for root in roots]
        """For each alternative of the first pattern, the types of its root and of its operands."""
        is_open_chain = len(roots) == 1 and type(roots[0]) in forms.CHAINS and roots[0].is_open  # type: ignore[union-attr]
        self.absorbed_by = self.codes[0].types if is_open_chain else None
        """For a sum or product with `rest`, the op types that extend it. Only the longest is matched."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source,)

    @property
    def is_local(self) -> bool:
        """Whether it can be tried at one tensor alone, as a sweep and an e-graph do."""
        return len(self.terms) == 1 and not self.reads_whole_body

    @property
    def outline(self) -> tuple[Term, ...]:
        """Patterns for what it matches, from which `check_rule` builds instances."""
        return self.terms

    def may_be_at(self, op_type: str) -> bool:
        """Whether the first pattern can match an op of this type."""
        return any(types is None or op_type in types for types, _ in self._type_filters)

    def may_match(self, op_type: str, operand_types: Collection[str]) -> bool:
        """Whether the first pattern can match an op of this type over operands of these."""
        return any(
            (types is None or op_type in types) and not any(need.isdisjoint(operand_types) for need in needs)
            for types, needs in self._type_filters
        )

    def matches(self, value: Value, subject: Subject, machine: Machine | None = None) -> Iterable[Match]:
        """Each way in which the first pattern matches `value`."""
        if type(value) is Op and not self._takes_ops:
            return ()
        registers: Registers = [None] * self.size
        registers[0] = value
        ways = (machine or Machine(subject)).run(self.codes[0].instructions, registers)
        roots: tuple[Tensor] = (value,)  # type: ignore[assignment]
        if type(ways) is tuple:  # a pattern without alternatives needs no generator, which is slow to make
            return (Match(roots, self, registers, subject),) if ways else ()
        return (Match(roots, self, found, subject) for found in ways)

    def is_part_of_larger_match(self, op: Op, subject: Subject) -> bool:
        """Whether `op` is used only inside longer sums or products, which are matched instead."""
        if self.absorbed_by is None or op.type not in self.absorbed_by:
            return False
        uses = subject.users(op)
        return bool(uses) and all(
            use.output is not None and use.op is not None and use.op.type in self.absorbed_by for use in uses
        )

    def search(self, scope: Scope) -> Iterator[tuple[Value, Iterator[Match]]]:
        """Each place that the first pattern may match, with the matches that start there."""
        values, may_be_at = scope.body.tensors(), functools.cache(self.may_be_at)
        others = [self._candidates(position, values, scope) for position in range(1, len(self.codes))]
        for value in values:
            op = op_of(value)
            if may_be_at(op.type) and not self.is_part_of_larger_match(op, scope):
                yield value, self._all_at(value, others, scope)

    def _all_at(self, value: Value, others: list[_Candidates], subject: Subject) -> Iterator[Match]:
        machine = Machine(subject)
        for first in self.matches(value, subject, machine):
            yield from self._joined(first, others, machine)

    def _candidates(self, position: int, values: Sequence[Value], subject: Subject) -> _Candidates:
        """The values that one pattern matches alone, indexed by the variable it shares with the first."""
        code, link = self.codes[position], self._links[position]
        found: dict[Hashable, dict[int, Value]] = {}
        for value in values:
            if type(value) is Tensor and (code.types is None or value.op.type in code.types):
                for registers in Machine(subject).attempt(code, value, [None] * self.size):
                    found.setdefault(_link_key(registers, link), {})[id(value)] = value
        return {key: list(group.values()) for key, group in found.items()}

    def _joined(self, match: Match, others: list[_Candidates], machine: Machine) -> Iterator[Match]:
        """Each way to extend a match of the first few patterns to all of them."""
        position = len(match.roots)
        if position == len(self.codes):
            yield match
            return
        taken = set(map(identity_of, match.roots))
        for value in others[position - 1].get(_link_key(match._registers, self._links[position]), ()):
            if identity_of(value) not in taken:
                for found in machine.attempt(self.codes[position], value, match._registers):
                    longer = Match((*match.roots, value), self, found, match.subject)  # type: ignore[arg-type]
                    yield from self._joined(longer, others, machine)


def compiled(written: Written | tuple[Written, ...]) -> Searcher:
    """The searcher for a pattern. A form keeps its own, since a large `any_of` is slow to compile."""
    kept: Any = vars(written) if is_form(written) else {}
    if "compiled" not in kept:
        kept["compiled"] = Searcher(written)
    return kept["compiled"]


def _checked(pattern: Written) -> Term:
    if isinstance(pattern, str):
        raise TermError(
            f"A pattern is a term such as mt.relu(x), with x = var('x'), and not text. "
            f"To match a string constant, write mt({pattern!r})."
        )
    return as_pattern(pattern)


def _types_at(root: Term) -> Container[str] | None:
    """As `root_types`, but an op family stays a family, since it may grow."""
    return root.types if type(root) is forms.OfType else root_types(root)


def _operand_types(root: Term) -> list[frozenset[str]]:
    """For each operand that the root of a pattern spells out, the types that it can have."""
    op = op_of(root)
    needs = []
    for operand in () if op is None else op.flat:
        if (types := root_types(operand)) is not None:
            needs.append(types | FOLDED if depends_only_on_shapes(operand) else types)
    return needs


def binding_key(value: object) -> Hashable:
    """A key for what a variable is bound to, which tells apart tensors and ops that only look alike."""
    if type(value) is tuple:
        return tuple(map(binding_key, value))
    return identity_of(value) if isinstance(value, Tensor | Op) else hash_key(value)


def _link_key(registers: Registers, slot: int | None) -> Hashable:
    value = None if slot is None else registers[slot]
    return identity_of(value) if type(value) is Tensor else None


def place(value: Value) -> str:
    """How a message names the node of a tensor or op."""
    op = op_of(value)
    return repr(op.name) if op.name is not None else repr(value)


@rare_collections()
def find(target: Target, pattern: Written | tuple[Written, ...]) -> list[Match]:
    """Each place in `target` and its functions where `pattern` matches, inputs first.

    A place is listed once, even if commutative operands let it match in several ways. With a tuple of
    patterns, each set of places is.
    """
    searcher = compiled(pattern)
    found: dict[Hashable, Match] = {}
    for body in bodies_of(target):
        for _, matches in searcher.search(Scope(body)):
            for match in matches:
                found.setdefault(frozenset(map(identity_of, match.roots)), match)
                if len(match.roots) == 1:
                    break
    return list(found.values())
