"""Compiles what a pattern asks of a node apart from its inputs: its name, its device and its attrs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from metatf.errors import TermError
from metatf.meta.logic.calls import calls_the_same
from metatf.meta.logic.substitution import variables_in
from metatf.meta.logic.unifier import unify_terms
from metatf.meta.terms import Var, is_form, is_var
from metatf.meta.terms.attrs import CLOSURE, COLOCATION, CUSTOM_GRADIENT, SHAPE_HINT, Attrs, holds_variable
from metatf.meta.terms.node_def import TFlowMetaNodeDef
from metatf.meta.terms.symbol import TFlowMetaOpDef
from metatf.ops import synonyms, values
from metatf.rewriting.forms import AnyOf, Bind
from metatf.rewriting.machine import Machine, Registers

SlotOf = Callable[[Var], int]
"""Gives the register of a variable."""

Test = Callable[[Any, Registers, Machine], bool]
"""Whether a value from the graph is what the pattern wants. It may bind variables."""

_BOOKKEEPING = frozenset([SHAPE_HINT, CLOSURE, COLOCATION, CUSTOM_GRADIENT, "_read_only_resource_inputs"])


class AttrCheck(NamedTuple):
    """Reads one field of a node and tests it. `label` and `wanted` are for `explain`."""

    label: str
    wanted: object
    read: Callable[[TFlowMetaNodeDef], object]
    test: Test


def unifies_with(wanted: object, slot_of: SlotOf) -> Test:
    """The test for a part of a pattern that has no meaning beyond its syntax."""
    if is_var(wanted):
        slot = slot_of(wanted)
        return lambda found, registers, machine: machine.bind(registers, slot, found)
    slots = {variable: slot_of(variable) for variable in variables_in(wanted)}

    def test(found: object, registers: Registers, machine: Machine) -> bool:
        bound = unify_terms(wanted, found, {})
        return bound is not False and all(machine.bind(registers, slots[v], bound.get(v)) for v in slots)

    return test


def _passes_any(tests: Sequence[Test], found: object, registers: Registers, machine: Machine) -> bool:
    for test in tests:
        tried = registers.copy()  # a test that fails must leave no variable bound
        if test(found, tried, machine):
            registers[:] = tried
            return True
    return False


def node_checks(pattern: TFlowMetaNodeDef, op_type: str, slot_of: SlotOf) -> tuple[AttrCheck, ...]:
    """The checks for a node of `op_type`, which is the pattern's type or another version of it."""
    attr, schema = pattern.attr, TFlowMetaOpDef(op_type).schema
    written = {} if is_var(attr) else {key: attr[key] for key in attr.given}
    others = attr if is_var(attr) else attr.rest

    def test_of(wanted: object, key: str = "") -> Test:
        if type(wanted) is AnyOf or type(wanted) is Bind:
            parts = [Attrs.of(attr.op_def, {key: part})[key] if key else part for part in wanted.args]
            tests = [test_of(part, key) for part in parts]
            if type(wanted) is AnyOf:
                return partial(_passes_any, tests)
            return lambda *arguments: all(test(*arguments) for test in tests)
        if is_form(wanted):
            raise TermError(f"{wanted} cannot stand for a node's name or attr; only any_of and bind can.")
        if holds_variable(wanted):
            return unifies_with(wanted, slot_of)
        return lambda found, *_: values.same(found, wanted)

    def attr_check(key: str, wanted: object) -> AttrCheck:
        label = f"attr {key!r}"
        if key in schema.function_attrs and key in written and not holds_variable(wanted):
            # Each trace names its functions anew, so their bodies are compared.
            return AttrCheck(label, wanted, lambda node: node, lambda n, *_: calls_the_same(pattern, n, key))
        return AttrCheck(label, wanted, lambda node: node.attr.get(key), test_of(wanted, key))

    checks = []
    for field, wanted in ("name", pattern.name), ("device", pattern.device or None):
        if wanted is not None:
            checks.append(AttrCheck(field, wanted, attrgetter(field), test_of(wanted)))
    for key, wanted in written.items():
        is_free = key in attr.free or key in synonyms.HINT_ATTRS or key in _BOOKKEEPING
        says_nothing = key not in schema.attrs and values.same(wanted, attr.schema.defaults.get(key))
        if key in schema.function_attrs or holds_variable(wanted) or not (is_free or says_nothing):
            checks.append(attr_check(key, wanted))
    if others is not None:
        return (*checks, AttrCheck("attrs", others, lambda n: n.attr.without(written), test_of(others)))
    for key, default in schema.defaults.items():
        if key not in written and key not in schema.inferred and key not in synonyms.HINT_ATTRS:
            checks.append(attr_check(key, default))
    return tuple(checks)
