"""A law: an equation, which is a rule in each direction and a miniKanren goal."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from kanren.constraints import ConstrainedState
from unification import reify, unify

from metatf.errors import TermError
from metatf.graph.program import Body
from metatf.meta.logic.substitution import Substitution, variables_in
from metatf.meta.terms import Bindings, Tensor, TensorLike, Term, var
from metatf.rewriting.compiler import as_pattern
from metatf.rewriting.guards import Condition
from metatf.rewriting.rules import Rule
from metatf.rewriting.scope import Scope
from metatf.rewriting.searchers import Relation


class Law:
    """An equation between two terms, for a search to use in both directions.

    Called with two terms, it is a goal: the first is an instance of its left side, and the second is the
    same instance of its right side. Either may be unknown.

    Args:
        left: A term.
        right: A term that equals it, over the same variables or some of them.
        when: A guard that says where the equation holds. It is asked in both directions.
        name: What traces and proofs call the law.

    Attributes:
        forwards: The rule from the left side to the right.
        backwards: The rule from the right side to the left. It is `None` if the right side lacks one of the
            variables, as in `a + b - b = a`, and so does not say what to build.
    """

    def __init__(
        self, left: TensorLike, right: TensorLike, when: Condition | None = None, name: str | None = None
    ) -> None:
        if any(isinstance(side, tuple) or callable(side) for side in (left, right)):
            raise TermError(
                "Each side of a Law is one term. "
                "For a direction that is a function, use Law.from_rules; for several outputs, write a Rule."
            )
        self.name = name or f"{as_pattern(left)!r} = {as_pattern(right)!r}"
        self.forwards = Rule(left, right, when, self.name, same_gradient=True)
        self.backwards: Rule | None = None
        if set(variables_in(as_pattern(left))) <= set(variables_in(as_pattern(right))):
            self.backwards = Rule(right, left, when, self.name, same_gradient=True)

    @classmethod
    def from_rules(cls, forwards: Rule, backwards: Rule | None = None, name: str | None = None) -> Law:
        """The law whose directions are these rules, for an equation that no one pair of terms spells out.

        Args:
            forwards: The rule from the left side to the right.
            backwards: The rule from the right side to the left. Without it, `forwards` serves for both. That
                suits a rule which leads to a normal form, where any two equal terms meet.
            name: A name for the law and both its directions. By default the law has that of `forwards`.
        """
        given = [forwards] if backwards is None or backwards is forwards else [forwards, backwards]
        for rule in given:
            if not isinstance(rule, Rule) or not rule.searcher.is_local:
                raise TermError(f"Each direction of a Law is a Rule that replaces one tensor, not {rule!r}.")
        named = given if name is None else [rule.where(name=name) for rule in given]
        law = cls.__new__(cls)
        law.name, law.forwards, law.backwards = named[0].name, named[0], named[-1]
        return law

    @property
    def rules(self) -> list[Rule]:
        """The law's directions, each once."""
        return [rule for rule in dict.fromkeys([self.forwards, self.backwards]) if rule is not None]

    def __call__(self, left: TensorLike, right: TensorLike) -> Callable[[Bindings], Iterator[Bindings]]:
        def goal(state: Bindings) -> Iterator[Bindings]:
            bindings = state.data if isinstance(state, ConstrainedState) else state
            sides = as_pattern(reify(left, bindings)), as_pattern(reify(right, bindings))
            for pair in self._instances(*sides):
                found = unify(sides, pair, state)
                if found is not False:
                    yield found

        return goal

    def _instances(self, left: Term, right: Term) -> Iterator[tuple[Term, Term]]:
        rule = self.forwards
        if isinstance(left, Tensor) and left.ground:
            yield from ((left, found) for found in _results(rule, left))
        elif isinstance(right, Tensor) and right.ground and self.backwards is not None:
            yield from ((found, right) for found in _results(self.backwards, right))
        elif rule.when is None and not (rule.looks_past_pattern or rule.is_filtered):
            sides = as_pattern(rule.pattern), as_pattern(rule.replacement)
            fresh = {variable: var() for variable in variables_in(sides)}
            yield Substitution(fresh.__getitem__)(sides)
        else:
            raise TermError(
                f"The law {self.name!r} has to look at a tensor, so one of its two terms must be known. "
                "Put the goal that binds it first."
            )

    def __repr__(self) -> str:
        return f"Law({self.name})"


def _results(rule: Rule, tensor: Tensor) -> list[Term]:
    """The distinct terms that a rule offers for a tensor."""
    return list(dict.fromkeys(new for _, new in rule.results(tensor, Scope(Body((tensor,), named=False)))))


Rules = Law | Rule | Relation | Iterable["Rules"]
"""Laws, rules and miniKanren relations, alone or in nested lists."""


def flattened(rules: Rules, expected: str) -> list[Law | Rule | Relation]:
    """The laws, rules and relations in nested lists, in order. `expected` opens the error for all else."""
    if isinstance(rules, Rule) or (callable(rules) and not isinstance(rules, type)):
        return [rules]
    if not isinstance(rules, Iterable) or isinstance(rules, str | bytes):
        raise TermError(f"{expected}, not {rules!r}.")
    return [each for item in rules for each in flattened(item, expected)]


def directions(rules: Rules) -> dict[Rule, Law | Rule]:
    """Each rule that a search can apply, with the law that it is a direction of, or else itself."""
    found: dict[Rule, Law | Rule] = {}
    for item in flattened(rules, "A search takes laws, rules and relations"):
        source = item if isinstance(item, Law | Rule) else Rule.from_relation(item)
        found |= dict.fromkeys(source.rules if isinstance(source, Law) else [source], source)
    return found
