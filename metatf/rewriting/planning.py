"""Applies the rules that plan their replacements from a whole body, where no pattern can show them."""

from __future__ import annotations

import time

from metatf.graph.program.body import Body, may_be_a_shape
from metatf.graph.program.feeds import is_fed
from metatf.graph.program.replacing import Plan, with_plans_applied
from metatf.meta.terms.core import op_of
from metatf.meta.terms.traversal import postorder
from metatf.rewriting.rule_set import RuleSet
from metatf.rewriting.rules import Rule
from metatf.rewriting.safety import Refused, check_old_gradients
from metatf.rewriting.scope import Scope
from metatf.rewriting.step_counter import StepCounter
from metatf.rewriting.uncopied import UncopiedOps, has_identity, not_copied


def planned(rule: Rule, rules: RuleSet, scope: Scope, steps: StepCounter) -> Body:
    """The body with those of the rule's plans carried out that are safe; the same body if there are none."""
    body, start = scope.body, time.perf_counter()
    matches = [match for _, found in rule.searcher.search(scope) for match in found if rule.applies(match)]
    plans = [(match.roots, new) for match in matches for new in rule.replacements(match)]
    if rules.trace is not None:
        rules.trace.times[rule.name] += time.perf_counter() - start
    if not plans:
        return body
    uncopied = UncopiedOps(scope, rules.keeps_gradients)
    free = set(map(id, uncopied.free_ops()))
    accepted: list[Plan] = []
    for old, new in plans:
        ops = list(map(op_of, old))
        if any(id(op) not in free or is_fed(op, body) for op in ops):
            continue
        uncopied_op = next((op for op in ops if id(op) in uncopied.ops), None)
        if uncopied_op is not None and any(
            has_identity(op, rules.callees) for op in postorder(new, lambda op: op.source is not None)
        ):
            rules.refuse(rule, old[0], not_copied(uncopied_op), body.function)
            continue
        try:
            for op in () if rule.same_gradient else ops:
                check_old_gradients(scope.gradients, op)
        except Refused as reason:
            rules.refuse(rule, old[0], reason, body.function)
            continue
        steps.site = ops[0]
        steps.add(rule, old, new)
        accepted.append(list(zip(old, new, strict=True)))
    if not accepted:
        return body
    changed = [] if rule.same_gradient else [pair for plan in accepted for pair in plan]
    scope.editor.suspect.update(id(op_of(old)) for old, new in changed if may_be_a_shape(new))
    edited = with_plans_applied(body, accepted, uncopied.free_ops(), uncopied.ops, scope.editor)
    return scope.finished(edited, [op_of(old) for old, _ in changed])
