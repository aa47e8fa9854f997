"""`explain`: why a pattern or rule does or does not apply."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from metatf.errors import TermError, printable_lines
from metatf.graph.program import Body
from metatf.graph.targets import Target, bodies_of, programs_of
from metatf.meta.terms import Value, op_of, rare_collections
from metatf.rewriting.compiler import Written
from metatf.rewriting.engine import Engine
from metatf.rewriting.guards import Decline, guard
from metatf.rewriting.law import Law
from metatf.rewriting.machine import Machine, Miss, TooManyWays
from metatf.rewriting.matching import Match, Searcher, place
from metatf.rewriting.rules import Rule, raised_by
from metatf.rewriting.safety import Refused
from metatf.rewriting.scope import Scope
from metatf.rewriting.searchers import RelationSearcher
from metatf.rewriting.splicing import Splicer
from metatf.rewriting.trace import Trace
from metatf.rewriting.uncopied import UncopiedOps

_PLACES_SHOWN = 3
_EQ_IS_SYNTACTIC = (
    "But eq is syntactic: operands must be in the order written, and a variable that is used twice must be "
    "one tensor, not two equal constants. Use matcho, or merge equal constants first with SIMPLIFY."
)


@rare_collections()
def explain(pattern_or_rule: Written | tuple[Written, ...] | Rule | Law, tensor: Target) -> str:
    """Why a pattern or rule does or does not apply to `tensor`, or to anything in any target.

    It gives the nearest miss: the node, the field, what was wanted and what was there. Where the pattern
    matches, it tells which guard said no, that the function declined, or why the replacement was refused.
    """
    if isinstance(pattern_or_rule, list | tuple) and any(isinstance(each, Rule) for each in pattern_or_rule):
        raise TermError("explain takes one rule at a time. To see what a list did, pass `rewrite` a Trace.")
    given = pattern_or_rule.forwards if isinstance(pattern_or_rule, Law) else pattern_or_rule
    rule, searcher = (given, given.searcher) if isinstance(given, Rule) else (None, Searcher(given))
    if rule is not None and searcher.reads_whole_body:
        return printable_lines(_trial(rule, tensor))
    return printable_lines(dict.fromkeys(_findings(searcher, rule, bodies_of(tensor))))


def _findings(searcher: Searcher, rule: Rule | None, bodies: list[Body]) -> list[str]:
    opening = "The pattern" if rule is None else f"Rule {rule.name!r}"
    lines, main = [], bodies[0]
    if not main.named and searcher.is_local and len(main.outputs) == 1:
        # The tensor itself comes first, even if the pattern does better further down.
        scope, (root,) = Scope(main), main.outputs
        if verdict := _verdict(rule, root, searcher.matches(root, scope), scope):
            return [f"{opening} {verdict}"]
        miss = _nearest_miss(searcher, root, scope)
        if miss is not None and searcher.may_be_at(op_of(root).type):
            lines.append(_does_not_match(opening, place(root), miss))
    verdicts = [
        f"{opening} {verdict}"
        for scope in map(Scope, bodies)
        for at, matches in searcher.search(scope)
        if (verdict := _verdict(rule, at, matches, scope))
    ]
    return lines + (_first_few(verdicts) or _why_no_match(searcher, bodies, opening))


def _trial(rule: Rule, target: Target) -> list[str]:
    """What one pass of a rule does. That is all there is to tell of a rule that reads a whole body."""
    trace = Trace()
    for program in programs_of(target):
        Engine(rule, trace, once=True).rewritten(program)
    places = [place(tf.nest.flatten(step.before)[0]) for step in trace.steps]
    lines = _first_few([f"Rule {rule.name!r} fires at {where}." for where in places])
    lines += [f"Rule {rule.name!r} is refused at {place(at)}: {reason}." for _, at, reason in trace.refused]
    return lines or [f"Rule {rule.name!r} finds nothing to change."]


def _first_few(verdicts: list[str]) -> list[str]:
    more = len(verdicts) - _PLACES_SHOWN
    return [*verdicts[:_PLACES_SHOWN], f"... and at {more} more places."] if more > 0 else verdicts


def _verdict(rule: Rule | None, at: Value, matches: Iterable[Match], scope: Scope) -> str | None:
    """What happens at one place, or `None` if nothing matches there."""
    if rule is None:
        return next((f"{_matches_at(match)}." for match in matches), None)
    first_failure = None
    try:
        for match in matches:
            try:
                reason = _obstacle(rule, match, scope)
            except Decline as decline:
                reason = f"its function declined: {decline}".removesuffix(": ")
            if reason is None:
                return f"{_matches_at(match)}, and fires."
            first_failure = first_failure or f"{_matches_at(match)}, but {reason}."
    except TooManyWays:
        raise
    except Exception as error:
        raise raised_by(rule, at, error) from error
    return first_failure


def _obstacle(rule: Rule, match: Match, scope: Scope) -> str | None:
    """Why a rule does not fire at a match, or `None` if it does."""
    for opening, condition in ("its guard", rule.when), ("it would not pay: its guard", rule.pays):
        if condition is not None and (objection := guard(condition).objection(match, {})):
            return f"{opening} {objection}"
    reason = "keep= accepts none of its replacements" if rule.is_filtered else "its function returned None"
    for new in rule.applier(match):
        try:
            if Splicer(scope).splice(match, new, op_of(match.root), rule) is not None:
                UncopiedOps(scope, rule.same_gradient).check_not_before_a_write(op_of(match.root))
                return None
            reason = "its replacement is what is there already, or an Identity that has to stay"
        except Refused as error:
            reason = f"the replacement is refused: {error}"
    return reason


def _why_no_match(searcher: Searcher, bodies: list[Body], opening: str) -> list[str]:
    if not isinstance(searcher, RelationSearcher):
        return [_nearest_miss_in(searcher, bodies, opening)]
    lines = [f"{opening} does not fire: its relation has no answer for any tensor."]
    if searcher.outline is searcher.terms:
        return lines
    left = Searcher(searcher.outline[0])
    opening = f"Its left side is {left.written!r}. The pattern"
    found = [match for body in bodies for _, matches in left.search(Scope(body)) for match in matches]
    if found:
        return [*lines, f"{opening} {_matches_at(found[0])}.", _EQ_IS_SYNTACTIC]
    return [*lines, _nearest_miss_in(left, bodies, opening)]


def _nearest_miss_in(searcher: Searcher, bodies: list[Body], opening: str) -> str:
    """A sentence on the nearest miss of a pattern that matches nowhere in these bodies."""
    nearest: tuple[str, Miss] | None = None
    for body in bodies:
        if nearest is not None and "internal_grad_fn" in (body.function or ""):
            continue  # a saved gradient repeats its function, under names that the user has never seen
        for value, miss in _misses(searcher, Scope(body)):
            if miss is not None and (nearest is None or miss.progress >= nearest[1].progress):
                nearest = _where(value, body), miss
    if nearest is None:
        return f"{opening} does not match: each part has a place, but no places agree on the variables."
    return _does_not_match(opening, *nearest)


def _misses(searcher: Searcher, scope: Scope) -> list[tuple[Value, Miss | None]]:
    """The nearest miss at each tensor, for the first of the patterns that matches nowhere."""
    for single in map(Searcher, searcher.terms):
        if not any(next(matches, None) is not None for _, matches in single.search(scope)):
            values = scope.body.tensors()
            places = (value for value in values if not single.is_part_of_larger_match(op_of(value), scope))
            return [(value, _nearest_miss(single, value, scope)) for value in places]
    return []


def _nearest_miss(searcher: Searcher, value: Value, scope: Scope) -> Miss | None:
    """Where the first pattern fails at `value`, or `None` if it matches."""
    machine = Machine(scope, explaining=True)
    return machine.nearest if next(iter(searcher.matches(value, scope, machine)), None) is None else None


def _matches_at(match: Match) -> str:
    """The place of a match, and what its named variables stand for."""
    named = [variable for variable in match if not str(variable).startswith("~_")]
    bindings = ", ".join(f"{variable} = {match.term(variable)!r}" for variable in named)
    return f"matches at {_where(match.root, match.subject.body)}" + (f" with {bindings}" if named else "")


def _does_not_match(opening: str, where: str, miss: Miss) -> str:
    return (
        f"{opening} does not match at {where}: "
        f"at {place(miss.at)}, the {miss.field} is {miss.found}, but the pattern wants {miss.wanted}."
    )


def _where(value: Value, body: Body) -> str:
    return place(value) + (f" in the function {body.function!r}" if body.function else "")
