"""What a pattern's node asks of a graph's node: its name, its device, and its attrs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from metatf.errors import TermError
from metatf.meta.logic.calls import calls_the_same
from metatf.meta.logic.substitution import variables_in
from metatf.meta.logic.unifier import unify_terms
from metatf.meta.terms.attrs import CLOSURE, COLOCATION, CUSTOM_GRADIENT, SHAPE_HINT, Attrs, holds_variable
from metatf.meta.terms.node_def import TFlowMetaNodeDef
from metatf.meta.terms.symbol import TFlowMetaOpDef
from metatf.meta.terms.types import Var
from metatf.meta.terms.variables import is_form, is_var
from metatf.ops import traits, values
from metatf.rewriting.forms import AnyOf, Bind
from metatf.rewriting.machine import Machine, Registers

SlotOf = Callable[[Var], int]
"""Gives the register of a variable."""

_BOOKKEEPING = frozenset([SHAPE_HINT, CLOSURE, COLOCATION, CUSTOM_GRADIENT, "_read_only_resource_inputs"])


@dataclasses.dataclass(frozen=True)
class Equals:
    wanted: object

    def passes(self, found: object, registers: Registers, machine: Machine) -> bool:
        return values.same(found, self.wanted)


@dataclasses.dataclass(frozen=True)
class Binds:
    slot: int

    def passes(self, found: object, registers: Registers, machine: Machine) -> bool:
        return machine.bind(registers, self.slot, found)


@dataclasses.dataclass(frozen=True)
class Unifies:
    """For the parts of a pattern that have no meaning beyond their syntax."""

    wanted: object
    slots: tuple[tuple[Var, int], ...]

    @classmethod
    def of(cls, wanted: object, slot_of: SlotOf) -> Unifies:
        return cls(wanted, tuple((variable, slot_of(variable)) for variable in variables_in(wanted)))

    def passes(self, found: object, registers: Registers, machine: Machine) -> bool:
        bound = unify_terms(self.wanted, found, {})
        if bound is False:
            return False
        return all(machine.bind(registers, slot, bound.get(variable)) for variable, slot in self.slots)


@dataclasses.dataclass(frozen=True)
class Several:
    """Tests of which all must pass, or else the first that does."""

    tests: tuple[Test, ...]
    needs_all: bool

    def passes(self, found: object, registers: Registers, machine: Machine) -> bool:
        if self.needs_all:
            return all(test.passes(found, registers, machine) for test in self.tests)
        for test in self.tests:
            tried = registers.copy()  # a test that fails leaves no variable bound
            if test.passes(found, tried, machine):
                registers[:] = tried
                return True
        return False


@dataclasses.dataclass(frozen=True)
class CallsTheSame:
    """For an attr that names functions, which each trace names anew. It tests the whole node."""

    written: TFlowMetaNodeDef
    key: str

    def passes(self, found: object, registers: Registers, machine: Machine) -> bool:
        return isinstance(found, TFlowMetaNodeDef) and calls_the_same(self.written, found, self.key)


Test = Equals | Binds | Unifies | Several | CallsTheSame


@dataclasses.dataclass(frozen=True)
class Check:
    """Tests a field of a node: its "name", its "device", an "attr" or "function", or its other "attrs"."""

    field: str
    wanted: object
    test: Test
    key: str = ""
    apart_from: tuple[str, ...] = ()

    def read(self, node: TFlowMetaNodeDef) -> object:
        if self.field == "function":
            return node
        if self.key:
            return node.attr.get(self.key)
        return node.attr.apart_from(self.apart_from) if self.field == "attrs" else getattr(node, self.field)

    @property
    def label(self) -> str:
        return f"attr {self.key!r}" if self.key else self.field


def node_checks(pattern: TFlowMetaNodeDef, op_type: str, slot_of: SlotOf) -> tuple[Check, ...]:
    """The checks for a node of `op_type`, which is the pattern's type or another version of it."""
    attr, schema = pattern.attr, TFlowMetaOpDef(op_type).schema
    written = {} if is_var(attr) else {key: attr[key] for key in attr.given}
    others = attr if is_var(attr) else attr.rest

    def test_of(wanted: object, key: str) -> Test:
        if type(wanted) is AnyOf or type(wanted) is Bind:
            parts = [Attrs.of(attr.op_def, {key: part})[key] if key else part for part in wanted.args]
            return Several(tuple(test_of(part, key) for part in parts), needs_all=type(wanted) is Bind)
        if is_form(wanted):
            raise TermError(f"{wanted} cannot stand for a node's name or attr; only any_of and bind can.")
        if is_var(wanted):
            return Binds(slot_of(wanted))
        return Unifies.of(wanted, slot_of) if holds_variable(wanted) else Equals(wanted)

    def check(field: str, wanted: object, key: str = "") -> Check:
        return Check(field, wanted, test_of(wanted, key), key, tuple(written) if field == "attrs" else ())

    checks = []
    if pattern.name is not None:
        checks.append(check("name", pattern.name))
    if pattern.device:
        checks.append(check("device", pattern.device))
    for key, wanted in written.items():
        is_free = key in attr.free or key in traits.HINT_ATTRS or key in _BOOKKEEPING
        says_nothing = key not in schema.attrs and values.same(wanted, attr.schema.defaults.get(key))
        if key in schema.function_attrs and not holds_variable(wanted):
            checks.append(Check("function", wanted, CallsTheSame(pattern, key), key))
        elif holds_variable(wanted) or not (is_free or says_nothing):
            checks.append(check("attr", wanted, key))
    if others is not None:
        return (*checks, check("attrs", others))
    for key, default in schema.defaults.items():
        if key not in written and key not in schema.inferred and key not in traits.HINT_ATTRS:
            checks.append(check("attr", default, key))
    return tuple(checks)
