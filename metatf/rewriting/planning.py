"""Applies the rules that plan their replacements from a whole body, where no pattern can show them."""

from __future__ import annotations

import time
from collections.abc import Sequence

from metatf.graph.program.body import Body, Editor, tidied
from metatf.graph.program.feeds import is_fed
from metatf.meta.terms.core import Value, op_of
from metatf.meta.terms.keys import identity_of
from metatf.meta.terms.traversal import postorder
from metatf.rewriting.functions import Functions
from metatf.rewriting.identities import Identities, has_identity, not_copied
from metatf.rewriting.rule import Plan, Rule
from metatf.rewriting.rule_set import RuleSet
from metatf.rewriting.scope import Scope
from metatf.rewriting.steps import Steps


def planned(body: Body, rule: Rule, rules: RuleSet, functions: Functions, steps: Steps) -> Body:
    """The body with those of the rule's plans carried out that are safe; `body` itself if there are none."""
    start = time.perf_counter()
    plans = [] if rule.plan is None else list(rule.plan(body, functions))
    if rules.trace is not None:
        rules.trace.times[rule.name] += time.perf_counter() - start
    if not plans:
        return body
    identities = Identities(Scope(body, callees=rules.callees), rules.keeps_gradients)
    free = set(map(id, identities.free_ops()))
    accepted: list[tuple[Value, Value]] = []
    for plan in plans:
        old, new = [pair[0] for pair in plan], [pair[1] for pair in plan]
        ops = list(map(op_of, old))
        if any(id(op) not in free or is_fed(op, body) for op in ops):
            continue
        holder = next((op for op in ops if id(op) in identities.ops), None)
        if holder is not None and any(
            has_identity(op, rules.callees) for op in postorder(new, lambda op: op.source is not None)
        ):
            rules.refuse(rule, old[0], not_copied(holder), body.function)
            continue
        steps.site = ops[0]
        steps.add(rule, old, new)
        accepted += plan
    return _replaced(body, accepted, identities) if accepted else body


def _replaced(body: Body, pairs: Plan, identities: Identities) -> Body:
    """Each new value is over the body's own ops, and so is rebuilt as they are."""
    by_op: dict[int, list[tuple[int | None, Value]]] = {}
    for old, new in pairs:
        key, output = identity_of(old)
        by_op.setdefault(key, []).append((output, new))
    editor, members = Editor(), set(map(id, body.ops))
    for op in identities.free_ops():
        if id(op) not in identities.ops:
            editor.rebuild(op)
        replacements: Sequence[tuple[int | None, Value]] = by_op.get(id(op), ())
        if replacements:
            for fresh in postorder([new for _, new in replacements], lambda op: id(op) in members):
                members.add(id(fresh))
                editor.rebuild(fresh)
            values = {output: editor.value(new) for output, new in replacements}
            if values.keys() == {None}:
                editor.ops[id(op)] = op_of(values.pop(None))
            for output, value in values.items():
                editor.replace(op, output, value)
    return tidied(body, editor.finish(body))
