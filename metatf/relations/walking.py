"""Goals that match, search and rewrite graphs, and relate their equal forms."""

from __future__ import annotations

import time
from collections.abc import Iterator

from unification import reify

from metatf.errors import TermError
from metatf.graph.program import Body
from metatf.graph.targets.live_functions import LiveLibrary
from metatf.meta.terms import Tensor, TensorLike, Term, Value, op_of
from metatf.relations.goals import Goal, State, bindings_of, if_unified, known, unknown_in
from metatf.rewriting.compiler import as_pattern, root_types
from metatf.rewriting.egraph import Classes, Saturation, forms, rewritable
from metatf.rewriting.engine import Engine, replace_at
from metatf.rewriting.functions import Functions
from metatf.rewriting.law import Law, Rules, directions, flattened
from metatf.rewriting.matching import binding_key, compiled
from metatf.rewriting.rule_set import RuleSet
from metatf.rewriting.rules import Rule
from metatf.rewriting.safety import Refused
from metatf.rewriting.scope import Scope
from metatf.rewriting.searchers import Relation, name_of

_RULES = "a relation, a Rule, a Law or a list of them"


def matcho(pattern: TensorLike, term: TensorLike) -> Goal:
    """`pattern` matches `term` as it would in a rule. There is one answer for each distinct match."""

    def goal(state: State) -> Iterator[State]:
        tensor = known(term, state, "matcho", "term")
        written = as_pattern(reify(pattern, bindings_of(state)))
        types = root_types(written)
        if types is not None and op_of(tensor).type not in types:
            return
        scope, seen = Scope(Body((tensor,), named=False)), set()
        for match in compiled(written).matches(tensor, scope):
            variables = tuple(match)
            key = variables, binding_key(tuple(map(match.term, variables)))
            if key not in seen:
                seen.add(key)
                yield from if_unified(variables, tuple(match[variable] for variable in variables), state)

    return goal


def subtermo(sub: TensorLike, graph: TensorLike) -> Goal:
    """`sub` is the tensor `graph`, or one that it depends on. Each comes once, outputs first."""

    def goal(state: State) -> Iterator[State]:
        body = Body((known(graph, state, "subtermo", "graph"),), named=False)
        for value in reversed(body.tensors()):
            if type(value) is Tensor:
                yield from if_unified(sub, value, state)

    return goal


def rewriteo(relation: Rules, before: TensorLike, after: TensorLike) -> Goal:
    """`after` is `before` with a relation, rule or law, or one of a list, applied at one place.

    It gives each place and result once. A law applies in both directions. If only `after` is known,
    relations and laws run backwards. An application that a rule would be refused, or that changes nothing,
    is no answer.
    """
    listed = flattened(relation, f"rewriteo takes {_RULES}")
    is_reversible = not any(isinstance(each, Rule) for each in listed)

    def goal(state: State) -> Iterator[State]:
        backwards = is_reversible and bool(unknown_in(before, state)) and not unknown_in(after, state)
        source, result = (after, before) if backwards else (before, after)
        argument = "before (or after)" if is_reversible else "before"
        body = Body((known(source, state, "rewriteo", argument),), named=False)
        rules = [rule for each in listed for rule in _directions(each, state, backwards)]
        for rewritten in _single_steps(rules, body):
            yield from if_unified(result, rewritten, state)

    return goal


def _single_steps(rules: list[Rule], body: Body) -> Iterator[Value]:
    """The body's result after each application of a rule."""
    if any(isinstance(rule.pattern, tuple) for rule in rules):
        raise TermError("rewriteo rewrites one tensor at a time. For a tuple of patterns, use fixpointo.")
    library = LiveLibrary(for_editing=True)
    body = library.prepared_in_place(body)
    rule_set, scope = RuleSet(rules), Scope(body)
    for value in reversed(body.tensors()):
        # Two places may give equal graphs, and both count. One place gives each graph once.
        seen = set()
        for rule in rules:
            for match, new in rule.results(value, scope):
                try:
                    result = replace_at(body, match, new, rule)
                except Refused as error:
                    rule_set.refuse(rule, value, str(error))
                    continue
                if result is not None and new not in seen:
                    seen.add(new)
                    yield library.gradients.restored(result).outputs[0]


def fixpointo(relation: Rules, before: TensorLike, after: TensorLike) -> Goal:
    """`after` is `before` with a relation, rule or law, or a list, applied until none holds anywhere.

    A law applies from left to right. The goal has one answer, which is `before` itself if nothing applies.
    """
    listed = flattened(relation, f"fixpointo takes {_RULES}")

    def goal(state: State) -> Iterator[State]:
        body = Body((known(before, state, "fixpointo", "before"),), named=False)
        rules = [_directions(each, state)[0] for each in listed]
        library = LiveLibrary(for_editing=True)
        settled = Engine(rules).apply(library.prepared_in_place(body), Functions())
        return if_unified(after, library.gradients.restored(settled).outputs[0], state)

    return goal


def equivo(
    rules: Rules, a: TensorLike, b: TensorLike, *, budget: float = 10.0, max_nodes: int = 2000
) -> Goal:
    """`b` is a form of `a` that the laws, rules and relations in `rules` allow.

    The forms come once each, those with the fewest FLOPs first, and `a` is among them. If only `b` is known,
    they are the forms of `b`. The search stops after `budget` seconds, or at `max_nodes` nodes.
    """
    applied = list(directions(rules))

    def goal(state: State) -> Iterator[State]:
        given, other = (b, a) if unknown_in(a, state) and not unknown_in(b, state) else (a, b)
        terms = [known(given, state, "equivo", "first term (or its second)")]
        if not unknown_in(other, state):
            terms.append(known(other, state, "equivo", "second term"))
        body = Body(tuple(terms), named=False)
        classes = Classes(body, rewritable(body), map(_tensor, terms))
        pair = (classes.roots[0], classes.roots[1]) if len(terms) == 2 else None
        stop = Saturation(classes, applied).run(time.monotonic() + budget, max_nodes, pair)
        if pair is None:
            for form in forms(classes, classes.roots[0]):
                yield from if_unified(other, form, state)
        elif stop == "proved":
            yield state

    return goal


def _tensor(term: Value) -> Tensor:
    if not isinstance(term, Tensor):
        raise TermError(f"equivo relates tensors, and {term!r} is an op. Pass one of its outputs.")
    return term


def _directions(given: Law | Rule | Relation, state: State, backwards: bool = False) -> list[Rule]:
    """The rules of a law, a rule or a relation. A relation sees what the query has bound so far."""
    if isinstance(given, Rule):
        return [given]
    if isinstance(given, Law):
        return given.rules

    def in_state(a: Term, b: Term) -> Goal:
        return lambda _: (given(b, a) if backwards else given(a, b))(state)

    return [Rule.from_relation(in_state if state or backwards else given, name_of(given))]
