"""`optimize`: searches each body of a target, and keeps the result only if it is right and better."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf
from rich.console import Console
from rich.progress import Progress

from metatf import _tf
from metatf.errors import TargetError, warn
from metatf.graph.program.body import Body
from metatf.graph.targets.keras_models import is_keras_model
from metatf.meta.facts import facts_of
from metatf.meta.terms.collector import rare_collections
from metatf.rewriting import Rule, Trace, rewrite
from metatf.rewriting.egraph.bodies import replaced
from metatf.rewriting.law import Rules, directions
from metatf.rewriting.trace import Refusal
from metatf.rules import INFERENCE
from metatf.rules.laws import LAWS
from metatf.running import ANY_ONE, median_seconds, runner_for
from metatf.search.costs import CostName, cost_named
from metatf.search.examples import Examples, Shape, input_shapes
from metatf.search.regions import improved, regions_of
from metatf.search.serialized import check_budget
from metatf.search.shim import Target, bodies_of, map_bodies
from metatf.verification.verifying import quick_verify

_SEARCHING_SHARE = 0.85
"""The rest of the budget is for checking and timing, which a small target needs no more than."""
_LEAST_SECONDS = 1.0
"""What a region gets, however small its share. So the cheapest ones are left out of a short search."""
_LEAST_SPEED_UP = 1.02


class _Candidate(NamedTuple):
    target: Target
    trace: Trace


def optimize(
    target: Target,
    rules: Rules | None = None,
    *,
    cost: CostName = "time",
    inputs: Sequence[object] | Mapping[object, object] | None = None,
    budget: float = 30.0,
    trace: Trace | None = None,
    progress: bool = True,
) -> Target:
    """The cheapest equal form of a target that is found in `budget` seconds. The original never changes.

    The winner is run against the original. If it disagrees, which warns, or is no better, the original
    comes back.

    Args:
        target: What `rewrite` takes, or a Python function of tensors, which gives a `tf.function`. Of a
            `tf.function`, the graphs that it has and the one for `inputs` are searched, and no later ones.
        rules: Laws, rules and relations; by default `LAWS`. With the default rules and cost, `INFERENCE`
            is applied first.
        cost: `"time"`, measured here; `"flops"` or `"ops"`; or a function of an op's term.
        inputs: A function's example arguments, or a dict of feeds. By default they are generated.
        budget: The seconds to search for. Checking a large model takes its own time after that.
        trace: A `Trace` to fill with the laws that led to the result, and with what was refused.
        progress: Whether to show a progress bar on a terminal.

    Raises:
        TargetError: if the original does not run on `inputs`.
        RewriteError: if a rule raises.
    """
    check_budget(budget)
    deadline = time.monotonic() + budget * _SEARCHING_SHARE
    applied = list(directions(LAWS if rules is None else rules))
    cost_named(cost, Examples())
    args = _arguments(inputs)
    original = _traced(target, args)
    candidates = [_Candidate(original, Trace())]
    with _progress_bar(progress) as show:
        if rules is None and cost == "time":
            show("Applying INFERENCE", 0)
            greedy = Trace()
            simpler = rewrite(original, INFERENCE, trace=greedy)
            if greedy.steps:
                candidates.append(_Candidate(simpler, greedy))
        start = candidates[-1]
        search = _Search(bodies_of(start.target), applied, cost, _example_shapes(start.target, args), show)
        found = search.run(start.target, deadline)
        if search.has_gained:
            candidates.append(_Candidate(found, _joined(start.trace, search.trace)))
        show("Checking the result", 1)
        winner = _winner(candidates, args, search.trace, is_timed=cost == "time")
    if trace is not None:
        _fill(trace, winner.trace, search.trace, applied)
    return winner.target


def _arguments(inputs: Sequence[object] | Mapping[object, object] | None) -> tuple[object, ...]:
    if inputs is None:
        return ()
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)


def _traced(target: Target, args: tuple[object, ...]) -> Target:
    """The target, with a graph for the example arguments if it is a function."""
    if is_keras_model(target):
        target = map_bodies(target, lambda body: body)
    elif callable(target) and not isinstance(target, _tf.Function | _tf.ConcreteFunction):
        target = tf.function(target)
    if isinstance(target, _tf.Function) and (args or not _tf.existing_traces(target)):
        try:
            target.get_concrete_function(*args)
        except TypeError as error:
            hint = "these inputs" if args else "no inputs. Pass example arguments as inputs=(...)"
            raise TargetError(f"Cannot trace the function with {hint}: {error}") from error
    return target


def _example_shapes(target: Target, args: tuple[object, ...]) -> dict[str, Shape]:
    """The shape of each input of the main graph in the example run, if any has an open size."""
    inputs = [op for body in bodies_of(target) if body.function is None for op in body.inputs]
    dims = [facts_of(op.outputs[0]).dims for op in inputs if op.dtypes[0] not in (tf.resource, tf.string)]
    if all(sizes is not None and None not in sizes for sizes in dims):
        return {}
    names = {(id(op), 0): op.name for op in inputs}
    try:
        with runner_for(target, args, signature=ANY_ONE) as runner:
            return {
                names.get(runner.origins.get(key), key): value.shape for key, value in runner.feeds.items()
            }
    except TargetError:
        if args:
            raise
        return {}  # the check says why, if there turns out to be anything to check


class _Search:
    """One search of all the bodies of a target, which share the time by what they cost."""

    def __init__(
        self,
        bodies: Sequence[Body],
        rules: Sequence[Rule],
        cost: CostName,
        fed: Mapping[str, Shape],
        show: Callable[[str, float], None],
    ) -> None:
        self.rules, self.cost, self.show = rules, cost, show
        self.shapes = input_shapes(bodies, fed)
        self.trace = Trace()
        self.has_gained = False
        self.deadline: float | None = None
        self.total = self.unsearched = sum(sum(self._plan(body)[1].values()) for body in bodies)

    def _plan(self, body: Body):
        """The cost for a body, and what each of its regions costs as it is, the dearest first."""
        examples = Examples()
        examples.feed(body, self.shapes.get(body.function, {}))
        cost = cost_named(self.cost, examples)
        weights = {region: sum(map(cost, region.ops)) + 1e-12 for region in regions_of(body)}
        return cost, dict(sorted(weights.items(), key=lambda item: -item[1]))

    def run(self, target: Target, deadline: float) -> Target:
        self.deadline = deadline
        try:
            return map_bodies(target, self._searched)
        finally:
            self.deadline = None  # a graph that is traced later could not be checked

    @rare_collections()
    def _searched(self, body: Body) -> Body:
        if self.deadline is None or time.monotonic() >= self.deadline:
            return body
        self.trace.graphs += 1
        cost, weights = self._plan(body)
        now, weight = time.monotonic(), sum(weights.values())
        end = now + self._share(self.deadline - now, weight, self.unsearched)
        pairs = []
        for region, own in weights.items():
            now = time.monotonic()
            self.show("Searching", 1 - self.unsearched / (self.total or 1))
            if now < end:
                pairs += improved(
                    region, self.rules, cost, now + self._share(end - now, own, weight), self.trace
                )
            weight -= own
            self.unsearched -= own
        result = replaced(body, pairs)
        self.has_gained |= result is not body
        return result

    def _share(self, seconds: float, part: float, whole: float) -> float:
        least = _LEAST_SECONDS if part > self.total / 1000 else _LEAST_SECONDS / 10
        return min(seconds, max(seconds * part / max(whole, part, 1e-30), least))


def _winner(
    candidates: list[_Candidate], args: tuple[object, ...], trace: Trace, is_timed: bool
) -> _Candidate:
    """The best candidate that agrees with the first, which is the original. Later ones should be better."""
    original, *others = candidates
    try:
        while others and (problem := _disagreement(original.target, others[-1].target, args)):
            _reject(others.pop(), trace, problem)
            warn(f"optimize dropped the form that it found, because {problem}")
        if not (others and is_timed):
            return others[-1] if others else original
        seconds = median_seconds([it.target for it in (original, *others)], args)
    except TargetError as error:
        if args:
            raise
        _reject(others[-1], trace, f"it cannot be checked: {error}")
        warn(
            f"optimize kept the original, because it cannot run it on generated inputs. Pass inputs=. {error}"
        )
        return original
    best = 0
    for position, candidate in enumerate(others, 1):
        if seconds[position] * _LEAST_SPEED_UP < seconds[best]:
            best = position
        else:
            _reject(
                candidate, trace, f"it is no faster: {seconds[position]:.3g} s against {seconds[best]:.3g} s"
            )
    if 0 < best < len(others) and _disagreement(original.target, candidates[best].target, args):
        return original
    return candidates[best]


def _disagreement(original: Target, candidate: Target, args: tuple[object, ...]) -> str | None:
    runs = [args]
    if args and isinstance(original, _tf.Function) and len(_tf.existing_traces(original)) > 1:
        runs.append(())  # the other graphs were searched too
    reports = (quick_verify(original, candidate, *given) for given in runs)
    return next(
        (f"it does not agree with the original.\n{report}" for report in reports if not report.ok), None
    )


def _reject(candidate: _Candidate, trace: Trace, reason: str) -> None:
    if candidate.trace.steps:
        last = candidate.trace.steps[-1]
        trace.refused.append(Refusal(last.rule, tf.nest.flatten(last.before)[0], reason))


def _joined(first: Trace, second: Trace) -> Trace:
    joined = Trace()
    joined.steps = first.steps + second.steps
    return joined


def _fill(trace: Trace, winning: Trace, search: Trace, rules: Sequence[Rule]) -> None:
    trace.steps += winning.steps
    trace.counts.update(step.rule.name for step in winning.steps)
    trace.refused += search.refused
    trace.graphs += search.graphs or 1
    for name in dict.fromkeys([*trace.counts, *(rule.name for rule in rules)]):
        trace.times[name] += search.times[name]


@contextlib.contextmanager
def _progress_bar(is_wanted: bool) -> Iterator[Callable[[str, float], None]]:
    """A function that shows what is being done, and the fraction of the search that is over."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not (is_wanted and console.is_terminal)) as bar:
        task = bar.add_task("Reading", total=1)
        yield lambda doing, done: bar.update(task, description=doing, completed=done)
