"""What a pattern's node asks of a graph's node: its name, its device, and its attrs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from metatf.errors import TermError
from metatf.meta.logic.substitution import variables_in
from metatf.meta.logic.unifier import unify_terms
from metatf.meta.terms.attrs import CLOSURE, COLOCATION, CUSTOM_GRADIENT, SHAPE_HINT, Attrs, holds_variable
from metatf.meta.terms.node_def import TFlowMetaNodeDef
from metatf.meta.terms.symbol import TFlowMetaOpDef
from metatf.meta.terms.variables import is_form, is_var
from metatf.ops import traits, values
from metatf.rewriting import machine
from metatf.rewriting.machine import Registers
from metatf.rewriting.scope import Scope

Test = Callable[[Any, Registers, Scope], bool]
Check = tuple[str, Callable[[TFlowMetaNodeDef], Any], Any, Test]
"""A field's name, how to read it from a node, what is wanted there, and the test."""

_BOOKKEEPING = frozenset([SHAPE_HINT, CLOSURE, COLOCATION, CUSTOM_GRADIENT, "_read_only_resource_inputs"])


def node_checks(pattern: TFlowMetaNodeDef, op_type: str, slot_of: Callable[[Any], int]) -> list[Check]:
    """The checks for a node of `op_type`, which is the pattern's type or another version of it."""
    checks: list[Check] = []

    def add(field: str, read: Callable[[TFlowMetaNodeDef], Any], wanted: Any) -> None:
        checks.append((field, read, wanted, _test(wanted, field, pattern, slot_of)))

    def add_attr(key: str, wanted: Any) -> None:
        add(f"attr {key!r}", lambda node: node.attr.get(key), wanted)

    if pattern.name is not None:
        add("name", lambda node: node.name, pattern.name)
    if pattern.device:
        add("device", lambda node: node.device, pattern.device)
    attr = pattern.attr
    written = {} if is_var(attr) else {key: attr[key] for key in attr.given}
    others = attr if is_var(attr) else attr.rest
    schema = TFlowMetaOpDef(op_type).schema
    for key, wanted in written.items():
        is_free = key in attr.free or key in traits.HINT_ATTRS or key in _BOOKKEEPING
        says_nothing = key not in schema.attrs and values.same(wanted, attr.schema.defaults.get(key))
        if holds_variable(wanted) or not (is_free or says_nothing):
            add_attr(key, wanted)
    if others is not None:
        add("attrs", lambda node: node.attr.apart_from(written), others)
        return checks
    for key, default in schema.defaults.items():
        if key not in written and key not in schema.inferred and key not in traits.HINT_ATTRS:
            add_attr(key, default)
    return checks


def _test(wanted: Any, field: str, pattern: TFlowMetaNodeDef, slot_of: Callable[[Any], int]) -> Test:
    if is_form(wanted):
        if wanted.kind not in ("any_of", "bind"):
            raise TermError(f"{wanted} cannot stand for a node's {field}; only any_of and bind can.")
        tests = [_test(_coerced(arg, field, pattern), field, pattern, slot_of) for arg in wanted.args]
        combine = any if wanted.kind == "any_of" else all
        return lambda found, registers, scope: combine(test(found, registers, scope) for test in tests)
    if is_var(wanted):
        slot = slot_of(wanted)
        return lambda found, registers, scope: machine.bind(registers, slot, found, scope)
    if not holds_variable(wanted):
        return lambda found, registers, scope: values.same(found, wanted)
    return unifying_test(wanted, slot_of)


def unifying_test(wanted: Any, slot_of: Callable[[Any], int]) -> Test:
    """The test that `wanted` unifies, for the parts of a pattern that have no meaning beyond their syntax."""
    slots = {variable: slot_of(variable) for variable in variables_in(wanted)}

    def test(found: Any, registers: Registers, scope: Scope) -> bool:
        bound = unify_terms(wanted, found, {})
        return bound is not False and all(
            machine.bind(registers, slot, bound.get(variable), scope) for variable, slot in slots.items()
        )

    return test


def _coerced(value: Any, field: str, pattern: TFlowMetaNodeDef) -> Any:
    if not field.startswith("attr '"):
        return value
    key = field[6:-1]
    return Attrs.of(pattern.attr.op_def, {key: value})[key]
