"""A rule: a searcher that finds matches, an applier that gives their replacements, and two guards."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from metatf.errors import RewriteError, TermError
from metatf.meta.terms import Value, op_of
from metatf.rewriting import appliers, forms, searchers
from metatf.rewriting.appliers import Replacement, ReplacementFunction
from metatf.rewriting.compiler import Written
from metatf.rewriting.guards import Condition, Decline, Guard, guard, until_declined
from metatf.rewriting.matching import Match, Searcher, place
from metatf.rewriting.searchers import Planner, Relation, WrittenTypes, names_op_types, op_types
from metatf.rewriting.subject import Subject

Examples: TypeAlias = Sequence[Sequence[object]]


class Rule:
    """Replaces what `pattern` matches.

    Args:
        pattern: A term, or a tuple of terms to rewrite several tensors at once.
        replacement: A term over the pattern's variables (a tuple, for a tuple of patterns), or a function
            of the `Match`. The function returns one replacement or yields several. It declines by returning
            `None` or by raising `Decline`.
        when: A guard, or any function of the `Match`, that says whether the replacement is valid there.
        name: What traces, warnings and errors call the rule.
        same_gradient: Says that the replacement has the value and the derivative of what it replaces. Other
            rules are refused where a gradient cannot follow them: one already traced, or a custom one.
        pays: A guard that says whether a valid replacement is worth making. A search does not ask it.
        examples: What `check_rule` tries the rule on where its pattern suggests no instance: tuples of a
            function and its `tf.TensorSpec`s.
        first: Gives the rule a pass before all others, so that no time goes into what it would remove.
        looks_into: The op types that the function looks for among the root's operands, or `None` for all. A
            search then also shows it the root over each form of those types that an operand has.
    """

    is_filtered = False  # whether `where` was given `keep`, for `explain` to say so

    def __init__(
        self,
        pattern: Written | tuple[Written, ...] | Searcher,
        replacement: Replacement | ReplacementFunction,
        when: Condition | None = None,
        name: str | None = None,
        *,
        same_gradient: bool = False,
        pays: Condition | None = None,
        examples: Examples = (),
        first: bool = False,
        looks_into: WrittenTypes | None = (),
    ) -> None:
        _check_functions(when=when, pays=pays)
        self.searcher = pattern if isinstance(pattern, Searcher) else Searcher(pattern)
        self.applier = appliers.applier_for(replacement, self.searcher)
        self.pattern = self.searcher.written
        self.replacement = replacement
        self.when = when
        self.pays = pays
        self.looks_past_pattern = appliers.is_function(replacement)
        """Whether a replacement may stand for more ops than the pattern spells out."""
        shown = getattr(replacement, "__name__", "...") if self.looks_past_pattern else repr(replacement)
        self.name = name or f"{self.pattern!r} -> {shown.replace('<lambda>', '...')}"
        self.same_gradient = same_gradient
        self.examples = _checked_examples(examples)
        self.first = first
        self.looks_into = looks_into if looks_into in (None, ()) else op_types(looks_into)

    @classmethod
    def from_relation(
        cls, relation: Relation, name: str | None = None, *, same_gradient: bool = False
    ) -> Rule:
        """The rule that replaces a tensor by the first different answer of `relation(tensor, after)`."""
        searcher, name = searchers.RelationSearcher(relation), name or searchers.name_of(relation)
        return cls(searcher, appliers.as_found, name=name, same_gradient=same_gradient, looks_into=None)

    @classmethod
    def from_plan(
        cls, plan: Planner, name: str, *, same_gradient: bool = False, examples: Examples = ()
    ) -> Rule:
        """The rule that makes the replacements that `plan(body, functions)` gives, which no pattern can show.

        The replacements are terms over the body's own. They go in as they are, so they must carry over the
        control inputs and effects of what they replace.
        """
        searcher = searchers.BodySearcher(plan)
        return cls(searcher, appliers.as_found, name=name, same_gradient=same_gradient, examples=examples)

    def where(
        self,
        when: Condition | None = None,
        *,
        pays: Condition | None = None,
        keep: Callable[[Match, Any], object] | None = None,
        name: str | None = None,
        examples: Examples | None = None,
    ) -> Rule:
        """A copy of the rule that applies in fewer places, such as `law.forwards.where(pays=is_unshared)`.

        Args:
            when: A guard that must hold as well as the rule's own `when`.
            pays: A guard that must hold as well as the rule's own `pays`.
            keep: A function of the match and one replacement, which says whether to offer that replacement.
            name: The name of the copy, by default that of the rule.
            examples: Examples for `check_rule`, in place of the rule's own.
        """
        _check_functions(when=when, pays=pays, keep=keep)
        narrowed = copy.copy(self)
        narrowed.when, narrowed.pays = _both(self.when, when), _both(self.pays, pays)
        if keep is not None:
            narrowed.applier = functools.partial(appliers.kept, keep, self.applier)
            narrowed.is_filtered = True
        narrowed.name = name or self.name
        narrowed.examples = self.examples if examples is None else _checked_examples(examples)
        return narrowed

    def is_valid(self, match: Match) -> bool:
        """Whether `when` allows the replacement."""
        return _holds(self.when, match)

    def applies(self, match: Match) -> bool:
        """Whether the replacement is valid and pays."""
        return (self.when is None or self.is_valid(match)) and (self.pays is None or _holds(self.pays, match))

    def replacements(self, match: Match) -> Iterator[tuple[Value, ...]]:
        """Each tuple of terms that the rule offers in place of the match's roots."""
        return until_declined(self.applier, match)

    def results(self, value: Value, subject: Subject) -> Iterator[tuple[Match, Value]]:
        """Each valid replacement for one tensor, whether or not it pays, with its match."""
        if self.searcher.may_be_at(op_of(value).type):
            for match in filter(self.is_valid, self.searcher.matches(value, subject)):
                yield from ((match, new) for (new,) in self.replacements(match))

    def __repr__(self) -> str:
        return f"Rule({self.name})"


def rule(at: WrittenTypes | Replacement, /, **options: Any) -> Callable[[ReplacementFunction], Rule]:
    """A decorator that makes a `Rule` of a function of the `Match`, with the function's name and docstring.

    The function returns one replacement or yields several. It declines by returning `None` or by raising
    `Decline`.

    Args:
        at: Where to try the function: a pattern, the name of an op type, an op family, or a list of names
            and families. An op that joins a family later is matched too.
        options: The keywords of `Rule`, such as `when`, `pays` and `looks_into`.
    """
    if not names_op_types(at) and (callable(at) or isinstance(at, list)):
        raise TermError(
            f"@rule takes op types or a pattern, as in @rule('MatMul') or @rule(x @ y), not {at!r}. "
            "A list holds at least one op type; for a choice of patterns, use any_of."
        )
    searcher = Searcher(forms.OfType(op_types(at)) if names_op_types(at) else at)

    def decorate(function: ReplacementFunction) -> Rule:
        if not appliers.is_function(function):
            raise TermError(f"@rule decorates a function of the match, not {function!r}.")
        name = getattr(function, "__name__", "").replace("<lambda>", "")
        made = Rule(searcher, function, **{"name": name, **options})
        made.__doc__ = function.__doc__
        if inspect.isfunction(function) and name and function.__globals__.get(name) is not function:
            function.__qualname__ += ".replacement"  # its name now means the rule, and pickle goes by name
        return made

    return decorate


def raised_by(rule: Rule, at: Value, error: Exception) -> RewriteError:
    """The error that reports an exception inside a rule, with the names of the rule and of the node."""
    return RewriteError(f"rule {rule.name!r} raised at {place(at)}: {type(error).__name__}: {error}")


def _holds(condition: Condition | None, match: Match) -> bool:
    try:
        return condition is None or bool(condition(match))
    except Decline:
        return False


def _both(first: Condition | None, second: Condition | None) -> Condition | None:
    """As `first & second`, but a name in a shape of one guard means nothing to the other."""
    if first is None or second is None:
        return second if first is None else first
    a, b = guard(first), guard(second)
    return Guard((a & b).name, lambda m, named: a.objection(m, {}) or b.objection(m, {}))


def _check_functions(**functions: object) -> None:
    for keyword, function in functions.items():
        if function is not None and not callable(function):
            raise TermError(f"{keyword}= takes a function of the match, not {function!r}.")


def _checked_examples(examples: Examples) -> tuple[Sequence[object], ...]:
    listed = tuple(examples) if isinstance(examples, Iterable) else (examples,)
    for example in listed:
        if not isinstance(example, Sequence) or not example or not callable(example[0]):
            raise TermError(
                "examples= takes a list of tuples, each a function and its tf.TensorSpecs, as in "
                f"[(tf.exp, tf.TensorSpec([3]))], but it holds {example!r}."
            )
    return listed
