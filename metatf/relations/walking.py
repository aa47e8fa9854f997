"""Goals that match, search and rewrite graphs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from unification import reify

from metatf.graph.program.body import Body
from metatf.meta.terms.core import Op, Tensor, op_of
from metatf.meta.terms.variables import is_var
from metatf.ops import values
from metatf.relations.goals import Goal, State, if_unified, known
from metatf.rewriting.compiler import as_pattern, root_types
from metatf.rewriting.engine import Engine, replace_at
from metatf.rewriting.matching import Pattern, identity_of
from metatf.rewriting.rule import Relation, Rule, name_of
from metatf.rewriting.safety import Refused
from metatf.rewriting.scope import Scope


def matcho(pattern: Any, term: Any) -> Goal:
    """`pattern` matches `term` as it would in a rule. There is one answer for each distinct match."""

    def goal(state: State) -> Iterator[State]:
        tensor = known(term, state, "matcho", "term")
        written = as_pattern(reify(pattern, state))
        types = root_types(written)
        if types is not None and op_of(tensor).type not in types:
            return
        compiled = Pattern(written)
        scope, seen = Scope(Body((tensor,), named=False)), set()
        for match in compiled.matches(tensor, scope):
            variables = tuple(match)
            key = variables, _identity(tuple(map(match.term, variables)))
            if key not in seen:
                seen.add(key)
                yield from if_unified(variables, tuple(match[variable] for variable in variables), state)

    return goal


def _identity(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_identity, value))
    return identity_of(value) if type(value) in (Tensor, Op) else values.hash_key(value)


def subtermo(sub: Any, graph: Any) -> Goal:
    """`sub` is the tensor `graph`, or one that it depends on. Each comes once, outputs first."""

    def goal(state: State) -> Iterator[State]:
        body = Body((known(graph, state, "subtermo", "graph"),), named=False)
        for value in reversed(body.tensors()):
            if type(value) is Tensor:
                yield from if_unified(sub, value, state)

    return goal


def rewriteo(relation: Relation, before: Any, after: Any) -> Goal:
    """`after` is `before` with `relation` applied at one place. It gives each place and result once.

    If only `after` is known, the relation runs backwards. An application that a rule would be refused, or
    that changes nothing, is no answer.
    """

    def goal(state: State) -> Iterator[State]:
        if is_var(reify(before, state)) and not is_var(reify(after, state)):
            yield from rewriteo(lambda a, b: relation(b, a), after, before)(state)
            return
        body = Body((known(before, state, "rewriteo", "before (or after)"),), named=False)
        rule, seen = _rule(relation, state), set()
        engine, scope = Engine([rule]), Scope(body)
        for value in reversed(body.tensors()):
            for match in rule.compiled.matches(value, scope):
                for (new,) in rule.replacements(match):
                    try:
                        result = replace_at(body, match, new)
                    except Refused as error:
                        engine.refuse(rule, value, str(error))
                        continue
                    # Two places may give equal graphs, and both count. One place gives each graph once.
                    if result is not None and (identity_of(value), new) not in seen:
                        seen.add((identity_of(value), new))
                        yield from if_unified(after, result.outputs[0], state)

    return goal


def fixpointo(relation: Relation, before: Any, after: Any) -> Goal:
    """`after` is `before` with `relation` applied, inputs first, until it holds nowhere.

    It has one answer, which is `before` itself if the relation never holds.
    """

    def goal(state: State) -> Iterator[State]:
        body = Body((known(before, state, "fixpointo", "before"),), named=False)
        return if_unified(after, Engine([_rule(relation, state)]).apply(body).outputs[0], state)

    return goal


def _rule(relation: Relation, state: State) -> Rule:
    """The relation as a rule that sees what the query has bound so far."""
    if not state:
        return Rule.from_relation(relation)
    return Rule.from_relation(lambda a, b: lambda _: relation(a, b)(state), name_of(relation))
