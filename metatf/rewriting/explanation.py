"""`explain`: why a pattern or rule does or does not apply."""

from __future__ import annotations

from typing import Any

from metatf.graph.program.body import Body
from metatf.graph.targets.kinds import adapter_for
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Value, op_of
from metatf.rewriting.engine import place, raised_by
from metatf.rewriting.guards import guard
from metatf.rewriting.matching import Match, Pattern, find
from metatf.rewriting.rule import Relation, Rule, left_side
from metatf.rewriting.safety import Refused
from metatf.rewriting.scope import Miss, Scope
from metatf.rewriting.splicing import Splicer

_SHOWN = 3
_NO_ANSWER = "its relation has no answer"
_SYNTACTIC = (
    "But eq is syntactic: operands must be in the order written, and a variable that is used twice must be "
    "one tensor, not two equal constants. Use matcho, or merge equal constants first with SIMPLIFY."
)


@rare_collections()
def explain(pattern_or_rule: Any, tensor: Any) -> str:
    """Why a pattern or rule does or does not apply to `tensor`, or to anything in any target.

    It gives the nearest miss: the node, the field, what was wanted and what was there. Where the pattern
    matches, it tells whether the guard said no, the function declined, or the replacement was refused.
    """
    rule = pattern_or_rule if isinstance(pattern_or_rule, Rule) else None
    if rule is not None and rule.relation is not None:
        return _explain_relation(rule, rule.relation, tensor)
    pattern = Pattern(pattern_or_rule) if rule is None else rule.compiled
    subject = "The pattern" if rule is None else f"Rule {rule.name!r}"
    adapter = adapter_for(tensor)
    bodies = adapter.bodies()
    lines = []
    if not bodies[0].named and len(pattern.terms) == 1 and len(bodies[0].outputs) == 1:
        # The tensor itself comes first, even if the pattern does better further down.
        scope, (root,) = Scope(bodies[0], explaining=True), bodies[0].outputs
        matches = list(pattern.matches(root, scope))
        if matches:
            return f"{subject} {_verdict(rule, matches, bodies[0], scope)}"
        if scope.nearest is not None and (pattern.types is None or op_of(root).type in pattern.types):
            lines.append(f"{subject} does not match at {place(root)}: {_describe(scope.nearest)}")
    verdicts, nearest = [], None
    for body in bodies:
        scope = Scope(body)
        for found in pattern.search(scope):
            if matches := list(found):
                verdicts.append(f"{subject} {_verdict(rule, matches, body, scope)}")
        is_saved_gradient = "internal_grad_fn" in (body.function or "")
        for value, miss in () if is_saved_gradient and nearest else _misses(pattern, body):
            if nearest is None or miss.progress >= nearest[1].progress:
                nearest = _where(value, body), miss
    if verdicts:
        return "\n".join([*lines, *_first_few(verdicts)])
    if nearest is None:
        return f"{subject} does not match: each part has a place, but no places agree on the variables."
    line = f"{subject} does not match at {nearest[0]}: {_describe(nearest[1])}"
    return "\n".join(dict.fromkeys([*lines, line]))


def _explain_relation(rule: Rule, relation: Relation, target: Any) -> str:
    """A relation is tried on every tensor, so only the places where it has an answer are of interest."""
    verdicts = []
    for body in adapter_for(target).bodies():
        scope = Scope(body)
        for matches in map(list, rule.compiled.search(scope)):
            verdict = _verdict(rule, matches, body, scope) if matches else _NO_ANSWER
            verdicts += [] if _NO_ANSWER in verdict else [f"Rule {rule.name!r} {verdict}"]
    if verdicts:
        return "\n".join(_first_few(verdicts))
    lines = [f"Rule {rule.name!r} does not fire: {_NO_ANSWER} for any tensor."]
    if (pattern := left_side(relation)) is not None:
        lines.append(f"Its left side is {pattern!r}. {explain(pattern, target)}")
        lines += [_SYNTACTIC] * bool(find(target, pattern))
    return "\n".join(lines)


def _first_few(verdicts: list[str]) -> list[str]:
    more = len(verdicts) - _SHOWN
    return [*verdicts[:_SHOWN], f"... and at {more} more places."] if more > 0 else verdicts


def _where(value: Value, body: Body) -> str:
    return place(value) + (f" in the function {body.function!r}" if body.function else "")


def _misses(pattern: Pattern, body: Body) -> list[tuple[Value, Miss]]:
    """The nearest miss at each tensor, for the first of the patterns that matches nowhere."""
    scope = Scope(body, explaining=True)
    for single in (Pattern(term) for term in pattern.terms) if len(pattern.terms) > 1 else [pattern]:
        found: list[tuple[Value, Miss]] = []
        for value in body.tensors():
            scope.nearest = None
            if single.is_part_of_larger_match(op_of(value), scope) and op_of(value).type in (
                single.types or ()
            ):
                continue
            if next(single.matches(value, scope), None) is not None:
                break
            found += [] if scope.nearest is None else [(value, scope.nearest)]
        else:
            return found
    return []


def _describe(miss: Miss) -> str:
    return f"at {place(miss.at)}, the {miss.field} is {miss.found}, but the pattern wants {miss.wanted}."


def _verdict(rule: Rule | None, matches: list[Match], body: Body, scope: Scope) -> str:
    where = f"matches at {_where(matches[0].root, body)}"
    if rule is None:
        return f"{where}{_bindings(matches[0])}."
    reasons = []
    for match in matches:
        try:
            reason = _obstacle(rule, match, body, scope)
        except Exception as error:
            raise raised_by(rule, match, error) from error
        if reason is None:
            return f"{where}{_bindings(match)}, and fires."
        reasons.append(reason)
    return f"{where}{_bindings(matches[0])}, but {reasons[0]}."


def _obstacle(rule: Rule, match: Match, body: Body, scope: Scope) -> str | None:
    for opening, condition in ("its guard", rule.when), ("it would not pay: its guard", rule.pays):
        if condition is not None and (objection := guard(condition).objection(match, {})):
            return f"{opening} {objection}"
    reason = "its function returned None" if rule.relation is None else _NO_ANSWER
    for new in rule.replacements(match):
        try:
            splicer = Splicer(body, scope, lambda op: False)
            if splicer.splice(match, new, op_of(match.root), rule.relation is not None) is not None:
                return None
            reason = "its replacement is what is there already, or an Identity that has to stay"
        except Refused as error:
            reason = f"the replacement is refused: {error}"
    return reason


def _bindings(match: Match) -> str:
    shown = [
        f"{variable} = {match.term(variable)!r}" for variable in match if not str(variable).startswith("~_")
    ]
    return f" with {', '.join(shown)}" if shown else ""
