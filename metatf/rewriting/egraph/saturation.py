"""Applies rules to an e-graph, round after round, keeping each old form beside the new."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Literal, cast

from metatf.meta.facts import Facts, facts_of, value_of
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op, Tensor, Value
from metatf.meta.terms.dtypes import constant, type_problem, with_dtype
from metatf.meta.terms.keys import identity_of
from metatf.meta.terms.variables import var
from metatf.rewriting.egraph.classes import Classes, over_operands
from metatf.rewriting.machine import TooManyWays
from metatf.rewriting.matching import Match, binding_key
from metatf.rewriting.rules import Rule, raised_by
from metatf.rewriting.trace import Refusal, Trace

Stop = Literal["saturated", "budget", "max_nodes", "proved"]
"""Why a saturation stopped."""

Judge = Callable[[Rule, int, Tensor], str | None]
"""Given a rule, a node and the rule's new form of it, says why that form is unwanted, if it is."""

_FIRST_ALLOWANCE = 200
"""How many nodes one rule may add in a round. It doubles whenever the rule uses it up, so that a rule which
multiplies forms cannot starve the others, and still has its turn."""
_FOLDED_ELEMENTS = 64

FOLDING = Rule(var("constant"), lambda match: None, name="compute a constant", same_gradient=True)
"""The reason for merging a small value that the facts know with its constant."""


class Saturation:
    """Applies rules to one e-graph. It remembers what it has tried, so that `run` can be called again."""

    def __init__(self, classes: Classes, rules: Sequence[Rule], judges: Sequence[Judge] = ()) -> None:
        self.classes, self.judges = classes, judges
        self.rules = [rule for rule in rules if rule.searcher.is_local]
        self.refused: dict[Rule, Refusal] = {}
        """The first refusal of each rule."""
        self.times: defaultdict[str, float] = defaultdict(float)
        self._allowance = dict.fromkeys(self.rules, _FIRST_ALLOWANCE)
        self._tried: set[Hashable] = set()
        self._folded = 0

    @rare_collections()
    def run(self, deadline: float, max_nodes: int, goal: tuple[int, int] | None = None) -> Stop:
        """Go on until nothing is new, a limit is reached, or the two nodes of `goal` are equal."""
        classes = self.classes
        while True:
            progress = len(classes.links)
            left = dict(self._allowance)
            for _ in self._round(left):
                if goal is not None and classes.find(goal[0]) == classes.find(goal[1]):
                    return "proved"
                if classes.size >= max_nodes:
                    return "max_nodes"
                if time.monotonic() >= deadline:
                    return "budget"
            spent = [rule for rule, count in left.items() if count <= 0]
            for rule in spent:
                self._allowance[rule] *= 2
            if not spent and len(classes.links) == progress:
                return "saturated"

    def report(self, trace: Trace) -> None:
        """Add to a trace the rules' time since the last report, and their first refusals."""
        for name, seconds in self.times.items():
            trace.times[name] += seconds
        self.times.clear()
        known = {refusal.rule for refusal in trace.refused}
        trace.refused += [refusal for rule, refusal in self.refused.items() if rule not in known]

    def _round(self, left: dict[Rule, int]) -> Iterator[None]:
        """Try each rule at each node, and yield after each try, so that `run` can check its limits."""
        classes = self.classes
        rules_at = functools.cache(
            lambda name: [rule for rule in self.rules if rule.searcher.may_be_at(name)]
        )
        self._fold_constants()
        yield
        for number in classes.all_members():
            for rule in rules_at(classes.nodes[number].term.op.type):
                if left[rule] <= 0:
                    continue
                start = time.perf_counter()
                for match, results in self._new_matches(rule, number):
                    size = classes.size
                    self._apply(rule, match, results)
                    left[rule] -= classes.size - size
                    yield
                    if left[rule] <= 0:
                        break
                self.times[rule.name] += time.perf_counter() - start
        self._fold_constants()
        yield

    def _new_matches(self, rule: Rule, number: int) -> Iterator[tuple[Match, list[tuple[Value, ...]]]]:
        """Each match at a node that the rule has not seen, with the replacements that it offers for that."""
        for root in self._roots_to_try(rule, number):
            # Where the pattern is only its root, new forms of the operands cannot give it another match.
            if rule.searcher.is_root_only and not self._is_new((rule, identity_of(root), None)):
                continue
            try:
                for match in rule.searcher.matches(root, self.classes):
                    bound = (binding_key(match.term(variable)) for variable in match)
                    if self._is_new((rule, identity_of(root), *map(id, match.ops), tuple(bound))):
                        yield match, list(rule.replacements(match)) if rule.is_valid(match) else []
            except TooManyWays:
                continue
            except Exception as error:
                raise raised_by(rule, root, error) from error

    def _is_new(self, attempt: Hashable) -> bool:
        """Whether this is the first time that an attempt comes up."""
        is_new = attempt not in self._tried
        self._tried.add(attempt)
        return is_new

    def _roots_to_try(self, rule: Rule, number: int) -> Iterator[Tensor]:
        """A node's term, and then that term over each form of an operand that the rule `looks_into`."""
        classes, node = self.classes, self.classes.nodes[number]
        yield node.term
        types = rule.looks_into
        for position, operand in enumerate(node.operands if types is None or types else ()):
            for other in classes.members[classes.find(operand)][:]:
                form = classes.nodes[other].term
                is_wanted = other != operand and (types is None or form.op.type in types)
                if is_wanted and self._is_new((rule, number, position, other)):
                    yield classes.nodes[classes.add(over_operands(node.term, {position: form}))].term

    def _apply(self, rule: Rule, match: Match, results: list[tuple[Value, ...]]) -> None:
        classes = self.classes
        root = classes.add(match.root)
        for (result,) in results:
            new = with_dtype(result, match.root.dtype) if match.root.dtype is not None else result
            reason = self._objection(root, new)
            for judge in self.judges:
                reason = reason or judge(rule, root, cast(Tensor, new))
            if reason is not None:
                self.refused.setdefault(rule, Refusal(rule, classes.nodes[root].original, reason))
                continue
            after = classes.add(cast(Tensor, new))
            if classes.find(after) != classes.find(root):
                classes.union(classes.add(_instance(match, classes)), after, rule)
                classes.repair()

    def _objection(self, root: int, new: Value) -> str | None:
        """Why a term cannot join the class of a node, if it cannot."""
        classes = self.classes
        if not isinstance(new, Tensor):
            return f"the replacement is a {new.type} op, not a tensor"
        fresh = classes.unknown_ops(new)
        for op in fresh:
            if not classes.is_node(op):
                return f"the replacement has a new {op.type}, which is no pure function of its operands"
            if all(operand.dtype is not None for operand in op.flat) and (problem := type_problem(op)):
                return problem
        leaves = 0
        for tensor in (new, *(operand for op in fresh for operand in op.flat)):
            number = classes.number_of(tensor)
            leaves |= 0 if number is None else classes.nodes[number].leaves
        changed = leaves ^ classes.nodes[root].leaves
        if changed & classes.fixed:
            return "the replacement would not wait for the same effects, or would lose a custom gradient"
        return _shape_problem(facts_of(classes.nodes[root].term), facts_of(new), has_same_leaves=not changed)

    def _fold_constants(self) -> None:
        classes = self.classes
        while self._folded < len(classes.nodes):
            number, node = self._folded, classes.nodes[self._folded]
            self._folded += 1
            if node.operands and not node.leaves & classes.fixed:
                value = value_of(node.term, _FOLDED_ELEMENTS)
                if value is not None and value.size <= _FOLDED_ELEMENTS:
                    classes.union(number, classes.add(constant(value)), FOLDING)
                    classes.repair()


def _shape_problem(old: Facts, new: Facts, has_same_leaves: bool) -> str | None:
    """Why two values cannot be equal, or may not be, by their dtypes and shapes."""
    if new.problem and not old.problem:
        return f"TensorFlow rejects the replacement: {new.problem}"
    if old.dtype is not None and new.dtype is not None and old.dtype != new.dtype:
        return f"the replacement has dtype {new.dtype.name}, not {old.dtype.name}"
    if old.shape == new.shape:
        return None
    if old.dims is not None:
        fits = new.dims is not None and len(new.dims) == len(old.dims)
        if not (
            fits and all(size in (None, other) for size, other in zip(old.dims, new.dims or (), strict=True))
        ):
            return f"the replacement has shape {new.dims}, not {old.dims}"
    if has_same_leaves or old.dtype is None:
        return None
    return "the replacement leaves out an operand whose open sizes may broadcast it"


def _instance(match: Match, classes: Classes) -> Tensor:
    """The term that a match saw: its root over the forms that the matcher chose. A proof starts from it."""
    unused: list[Op] = [op for op in match.ops if op is not match.root.op]
    bound = [value for value in map(match.term, match) if isinstance(value, Tensor)]

    def form_for(operand: Tensor) -> tuple[Tensor, bool]:
        forms = {id(form.op): form for form in classes.forms(operand)}
        for position, op in enumerate(unused):
            if id(op) in forms:
                del unused[position]
                return forms[id(op)], True
        return next((value for value in bound if classes.same(value, operand)), operand), False

    def over_forms(tensor: Tensor) -> Tensor:  # it goes no deeper than the pattern
        chosen = list(map(form_for, tensor.op.flat))
        operands = (over_forms(form) if is_matched else form for form, is_matched in chosen)
        return over_operands(tensor, dict(enumerate(operands)))

    return over_forms(match.root) if match.ops else match.root
