"""`check_rule`: applies a rule to instances of its own pattern, and compares the values."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar, cast

import numpy as np
import tensorflow as tf

from metatf.errors import RewriteWarning, TargetError, TermError, printable, printable_lines
from metatf.graph.targets import Target, adapter_for
from metatf.meta.terms import Printer
from metatf.rewriting import Rule
from metatf.rewriting.law import Law
from metatf.verification import comparison
from metatf.verification.comparison import Comparison, failure
from metatf.verification.rule_check.cases import Case, Cases, Example
from metatf.verification.rule_check.counter_examples import outcome_of
from metatf.verification.standards import Standard

T = TypeVar("T")

_BATCHES = (16, 32, 64)
"""How many instances are made at a time. Most wrong rules fail on the first few."""


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class CounterExample:
    """A graph and inputs on which a rule goes wrong."""

    before: Target
    after: Target | None
    """What the rule made of `before`; `None` if it raised."""
    inputs: Mapping[str, np.ndarray]
    difference: Comparison

    def __repr__(self) -> str:
        lines = [
            f"{label} {', '.join(Printer(adapter_for(target).results()[:8]).lines())}"
            for label, target in (("before:", self.before), ("after: ", self.after))
            if target is not None
        ]
        lines += [f"with {name} = {comparison.shown(value)}" for name, value in self.inputs.items()]
        return printable_lines([*lines, str(self.difference)])


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RuleCheck:
    """What `check_rule` found. It is true if `ok`, and prints as a short report.

    Attributes:
        rule: The rule or law.
        tried: How many instances and examples it was applied to.
        fired: How many of those it changed.
        refused: On how many `rewrite` refused its replacement, which is safe but warns.
        compared: How many changed ones ran and gave values to compare.
        counter_example: The smallest that went wrong, if any.
        missed: How many of the given examples it changed, that gave nothing to compare.
        notes: Why instances were refused, or could not be built or run.
    """

    rule: Rule | Law
    tried: int
    fired: int
    refused: int
    compared: int
    counter_example: CounterExample | None
    notes: tuple[str, ...]
    missed: int = 0

    @property
    def ok(self) -> bool:
        """Whether the rule fired, and never changed a value, with each example that it changed compared."""
        return self.compared > 0 and self.counter_example is None and not self.missed

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        name = f"{'rule' if isinstance(self.rule, Rule) else 'law'} {self.rule.name!r}"
        if self.counter_example is not None:
            verb = "raises" if self.counter_example.after is None else "changes a result"
            lines = [f"not ok: {name} {verb}", *str(self.counter_example).splitlines()]
        elif self.ok:
            lines = [f"ok: {name} fired on {self.fired} of {self.tried} instances and kept their values"]
        elif self.missed:
            lines = [f"not ok: {name} could not be checked on every example. Pass them with arguments."]
        elif not self.tried:
            lines = [f"not ok: {name} was not checked. Pass examples= that it rewrites."]
        elif self.fired:
            lines = [f"not ok: {name} fired on {self.fired} instances, but none gave a value to compare"]
        else:
            lines = [
                f"not ok: {name} never fired on {self.tried} instances. Pass examples= that it rewrites."
            ]
        return "\n  ".join(map(printable, [*lines, *(f"note: {note}" for note in self.notes)]))


def check_rule(
    rule: Rule | Law,
    *,
    values: str = "edge",
    reference: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    gradients: bool = False,
    dtypes: Iterable[tf.DType | str] | None = None,
    examples: Iterable[Example] = (),
    seed: int = 0,
) -> RuleCheck:
    """Apply a rule to small instances of its own pattern, and compare the values before and after.

    The instances vary in rank, in broadcasting and unknown shapes, in dtype, and in the constants and attrs
    that the pattern leaves open. Passing is evidence, not proof.

    Args:
        rule: A rule, or a law, which is checked in both directions.
        values: `"edge"` includes huge and tiny numbers, the ends of integer ranges, `inf` and `nan`. For
            a rule that holds for real numbers, `"ordinary"` keeps to moderate ones, and judges only where
            the original is finite; `"positive"` also leaves out zero and negative ones. All include ties.
        reference: `"float64"` judges the rewritten float32 graph against the original in float64, at inputs
            that overflow or cancel in float32. It is for rules whose point is to differ.
        rtol: The relative tolerance, by default that of `verify`. With `rtol=0`, values must be equal.
        atol: The absolute tolerance, by default a tenth of `rtol`.
        gradients: Also compare gradients, on ordinary values and at ties.
        dtypes: The dtypes to try, in place of a range of floats, integers, complex64 and bool.
        examples: Further instances: targets, or tuples of a function and its `tf.TensorSpec`s or arguments.
        seed: The seed of all random choices.

    Returns:
        A report with `ok`, `fired` and a `counter_example`. A rule that never fired is not `ok`.
    """
    if not isinstance(rule, Rule | Law):
        raise TermError(f"check_rule takes one Rule or Law, not a {type(rule).__name__}.")
    if values not in ("edge", "ordinary", "positive"):
        raise TargetError(f"values is 'edge', 'ordinary' or 'positive', not {values!r}.")
    if reference not in (None, "float64"):
        raise TargetError(f"reference is 'float64' or None, not {reference!r}.")
    standard = Standard(rtol, atol, gradients, values, reference)
    chosen_dtypes = None if dtypes is None else _dtypes(dtypes)
    examples = _as_list(examples)
    directions = [rule] if isinstance(rule, Rule) else rule.rules
    checks = [
        _RuleTest(Cases(each, chosen_dtypes, standard.constant_styles, seed), standard, seed)
        for each in directions
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RewriteWarning)
        for check in checks:
            check.judge(check.own_cases(examples))
        if isinstance(rule, Rule) or len(checks) == 1:
            return dataclasses.replace(checks[0].report(), rule=rule)
        # One side of a law may suggest no instance, but the other side's results are instances of it.
        for check, other in zip(checks, reversed(checks), strict=True):
            check.judge(check.cases_from_results(other.passed[: _BATCHES[-1]]))
    return _both_directions(rule, [check.report() for check in checks])


class _RuleTest:
    """Judges the cases of one rule, until one goes wrong."""

    def __init__(self, cases: Cases, standard: Standard, seed: int) -> None:
        self._cases, self._standard, self._seed = cases, standard, seed
        self.passed: list[Case] = []
        self._found: CounterExample | None = None
        self._errors: list[str] = []
        self._given: list[Case] = []
        self._missed = 0
        self._notes: list[str] = []

    def own_cases(self, examples: Sequence[Example]) -> Iterator[Case]:
        self._given = [case for example in examples for case in self._cases.of_example(example)]
        if self._cases.missed_an_example:
            self._notes.append("The rule did not fire on every example.")
        for count in _BATCHES:
            yield from self._cases.generated(count)
        yield from self._given
        for example in self._cases.rule.examples:
            yield from self._cases.of_example(example)

    def cases_from_results(self, others: Sequence[Case]) -> Iterator[Case]:
        for other in others:
            if other.shapes:
                yield from self._cases.of_terms(tf.nest.flatten(other.after), other.shapes)
            else:
                yield from self._cases.of_example(other.after)

    def judge(self, cases: Iterator[Case]) -> None:
        while self._found is None and self._cases.raised is None and (case := next(cases, None)):
            seed = self._seed * 2**16 + len(self.passed) + len(self._errors)
            outcome = outcome_of(case, self._standard, seed)
            self._notes += outcome.notes
            if outcome.difference is not None:
                self._found = CounterExample(case.before, case.after, *outcome.difference)
            elif outcome.compared:
                self.passed.append(case)
            else:
                self._errors.append(outcome.error)
                if any(case is given for given in self._given):
                    self._missed += 1
                    self._notes.append(
                        f"An example was not compared. {outcome.error or 'It is never finite.'}"
                    )

    def report(self) -> RuleCheck:
        cases, found, notes = self._cases, self._found, list(dict.fromkeys(self._notes))
        compared = len(self.passed) + (found is not None)
        if cases.raised is not None:
            target, error = cases.raised
            found = CounterExample(target, None, {}, failure("error", f"{type(error).__name__}: {error}"))
        if cases.refusals and found is None:
            notes.append(f"Refused on {len(cases.refusals)} instances, such as: {cases.refusals[0]}.")
        if self._standard.reference and cases.refusals and found is None and all(map(_is_wide, self.passed)):
            notes.append('reference="float64" judges float32 instances, and the rule changed none of those.')
            compared = 0
        if not compared:
            notes += [error for error in self._errors if error][:1]
        if cases.unfit and not cases.tried:
            notes.append(f"No instance could be built: {cases.unfit.most_common(1)[0][0]}.")
        counts = cases.tried, cases.fired, len(cases.refusals), compared
        return RuleCheck(cases.rule, *counts, found, tuple(notes), self._missed)


def _is_wide(case: Case) -> bool:
    return all(getattr(term, "dtype", None) == tf.float64 for term in adapter_for(case.before).results())


def _both_directions(law: Law, reports: Sequence[RuleCheck]) -> RuleCheck:
    """The report of the direction that failed, a counter-example first; else the sum of both."""
    failed = [(name, r) for name, r in zip(("forwards", "backwards"), reports, strict=True) if not r.ok]
    if failed:
        direction, report = min(failed, key=lambda item: item[1].counter_example is None)
        notes = (f"That is the law used {direction}.", *report.notes)
        return dataclasses.replace(report, rule=law, notes=notes)
    first, second = reports
    return RuleCheck(
        rule=law,
        tried=first.tried + second.tried,
        fired=first.fired + second.fired,
        refused=first.refused + second.refused,
        compared=first.compared + second.compared,
        counter_example=None,
        notes=tuple(dict.fromkeys(first.notes + second.notes)),
    )


def _as_list(items: Iterable[T]) -> list[T]:
    """The items as a list. One given bare is taken as a list of one."""
    is_one = not isinstance(items, Iterable) or tf.is_tensor(items) or isinstance(items, Mapping | str)
    return [cast(T, items)] if is_one else list(items)


def _dtypes(dtypes: Iterable[tf.DType | str]) -> list[tf.DType]:
    try:
        found = [tf.as_dtype(dtype) for dtype in _as_list(dtypes)]
    except TypeError as error:
        raise TargetError(f"dtypes takes a list of dtypes: {error}") from error
    if not found:
        raise TargetError("dtypes needs at least one dtype.")
    return found
