"""`explain`: why a pattern or rule does or does not apply."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from metatf.errors import TermError, printable_lines
from metatf.graph.program.body import Body
from metatf.graph.targets.kinds import bodies_of, programs_of
from metatf.graph.targets.types import Target
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Value, op_of
from metatf.rewriting import misses
from metatf.rewriting.compiler import Written
from metatf.rewriting.engine import Engine
from metatf.rewriting.guards import Decline, guard
from metatf.rewriting.law import Law
from metatf.rewriting.machine import TooManyWays
from metatf.rewriting.matching import Match, place
from metatf.rewriting.rules import Rule, raised_by
from metatf.rewriting.safety import Refused
from metatf.rewriting.scope import Scope
from metatf.rewriting.searchers import Searcher
from metatf.rewriting.splicing import Splicer
from metatf.rewriting.trace import Trace

_PLACES_SHOWN = 3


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
        miss = searcher.nearest_miss(root, scope)
        if miss is not None and searcher.may_be_at(op_of(root).type):
            lines.append(misses.does_not_match(opening, place(root), miss))
    verdicts = [
        f"{opening} {verdict}"
        for scope in map(Scope, bodies)
        for at, matches in searcher.search(scope)
        if (verdict := _verdict(rule, at, matches, scope))
    ]
    return lines + (_first_few(verdicts) or searcher.why_no_match(bodies, opening))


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
        return next((f"{misses.matches_at(match)}." for match in matches), None)
    first_failure = None
    try:
        for match in matches:
            try:
                reason = _obstacle(rule, match, scope)
            except Decline as decline:
                reason = f"its function declined: {decline}".removesuffix(": ")
            if reason is None:
                return f"{misses.matches_at(match)}, and fires."
            first_failure = first_failure or f"{misses.matches_at(match)}, but {reason}."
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
                return None
            reason = "its replacement is what is there already, or an Identity that has to stay"
        except Refused as error:
            reason = f"the replacement is refused: {error}"
    return reason
