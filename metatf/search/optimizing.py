"""`optimize`: searches each body of a target, and keeps the result only if it is right and better."""

from __future__ import annotations

import contextlib
import functools
import sys
import textwrap
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import tensorflow as tf
from rich.console import Console
from rich.progress import Progress

from metatf._tf import Function, existing_traces
from metatf.errors import EffectError, TargetError, printable_lines
from metatf.graph.targets import Target, bodies_of, is_keras_model, is_python_function, map_bodies
from metatf.meta.facts import facts_of
from metatf.rewriting import Rule, Trace, rewrite
from metatf.rewriting.law import Rules, directions
from metatf.rewriting.trace import Step
from metatf.rules import INFERENCE, LAWS
from metatf.running import ANY_ONE, runner_for
from metatf.search.changes import GraphEdit, agreeing, steps_of, with_changes
from metatf.search.costs import CostName, cost_named
from metatf.search.example_shapes import ExampleShapes, Shape
from metatf.search.judging import Candidate, winner
from metatf.search.scheduling import TargetSearch
from metatf.search.serialized import check_budget

_SEARCHING_SHARE = 0.85
"""The fraction of the budget for searching. The rest is enough to check and time a small target."""
_TIMING_SHARE, _MOST_TIMING_SECONDS = 0.1, 5.0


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

    The shipped laws give only forms that are as accurate as the original on every input. The winner is run
    against the original, without its effects on files, iterators or variables. A change that disagrees is
    dropped, with a warning. If nothing better is left, the original comes back.

    Args:
        target: What `rewrite` takes, or a Python function of tensors, which gives a `tf.function`. Of a
            `tf.function`, the graphs that it has and the one for `inputs` are searched, and no later ones.
        rules: Laws, rules and relations; by default `LAWS`. With the default rules and cost, `INFERENCE`
            is applied first.
        cost: `"time"`, measured here; `"flops"` or `"ops"`; or a function of an op's term.
        inputs: A function's example arguments, or a dict of feeds. By default they are generated.
        budget: The seconds to search for. Checking a large model takes its own time after that.
        trace: A `Trace` to fill with the laws that led to the result, with what was refused, and with notes.
        progress: Whether to show a progress bar on a terminal, and to print the notes to standard error.

    Raises:
        TargetError: if the original does not run on `inputs`.
        RewriteError: if a rule raises.
    """
    check_budget(budget)
    deadline = time.monotonic() + budget * _SEARCHING_SHARE
    applied = list(directions(LAWS if rules is None else rules))
    cost_named(cost, ExampleShapes())
    args = _arguments(inputs)
    original = _traced(target, args)
    candidates = [Candidate("the original", original, [])]
    with _progress_bar(progress) as show:
        if rules is None and cost == "time":
            show("Applying INFERENCE", 0)
            greedy = Trace()
            simpler = rewrite(original, INFERENCE, trace=greedy)
            if greedy.steps:
                candidates.append(Candidate("what INFERENCE gave", simpler, greedy.steps))
        start = candidates[-1]
        shapes, generated = _example_shapes(start.target, args)
        search = TargetSearch(start.target, applied, cost, shapes, functools.partial(show, "Searching"))
        if generated:
            sizes = ", ".join(f"{key} {list(shape)}" for key, shape in generated.items())
            search.trace.notes.append(f"Chosen for generated inputs of these sizes: {sizes}")
        found = search.run(deadline)
        if found is not None:
            steps = start.steps + steps_of(search.changes)
            part = functools.partial(_agreeing_part, start, search.changes, budget)
            candidates.append(Candidate("what the search found", found, steps, True, part))
        show("Checking the result", 1)
        timing = min(budget * _TIMING_SHARE, _MOST_TIMING_SECONDS) if cost == "time" else None
        best = winner(candidates, args, search.trace, timing)
    if progress and search.trace.notes:
        print(printable_lines(search.trace.notes), file=sys.stderr)
    if trace is not None:
        _fill(trace, best.steps, search.trace, applied)
    return best.target


def _agreeing_part(
    start: Candidate, changes: list[GraphEdit], seconds: float, agrees: Callable[[Target], bool]
) -> Candidate | None:
    """`start` with those of the search's changes that agree, if there are any."""
    kept = agreeing(changes, lambda some: agrees(with_changes(start.target, some)), seconds)
    if not kept:
        return None
    name = f"{len(kept)} of the search's {len(changes)} changes"
    return Candidate(name, with_changes(start.target, kept), start.steps + steps_of(kept), is_searched=True)


def _arguments(inputs: Sequence[object] | Mapping[object, object] | None) -> tuple[object, ...]:
    if inputs is None:
        return ()
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)


def _traced(target: Target, args: tuple[object, ...]) -> Target:
    """The target, with a graph for the example arguments if it is a function."""
    if is_keras_model(target):
        target = map_bodies(target, lambda body: body)
    elif is_python_function(target):
        target = tf.function(target)
    if isinstance(target, Function) and (args or not existing_traces(target)):
        try:
            target.get_concrete_function(*args)
        except TypeError as error:
            raise TargetError(
                f"Cannot trace the function with {'these' if args else 'no'} inputs. Pass example arguments, "
                f"in their order, as inputs=(...). {textwrap.shorten(str(error), 200)}"
            ) from error
    return target


def _example_shapes(target: Target, args: tuple[object, ...]) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """The shapes of the example inputs by node, and of the generated ones by key; none if no size is open."""
    inputs = [op for body in bodies_of(target) if body.function is None for op in body.inputs]
    known = [facts_of(op.outputs[0]) for op in inputs]
    dims = [facts.dims for facts in known if facts.dtype not in (tf.resource, tf.string)]
    if all(sizes is not None and None not in sizes for sizes in dims):
        return {}, {}
    names: dict[Hashable, str] = {(id(op), 0): op.name for op in inputs}
    try:
        with runner_for(target, args, signature=ANY_ONE, lean=True, realistic=True) as runner:
            fed = {names.get(runner.origins.get(key), key): it.shape for key, it in runner.feeds.items()}
            return fed, runner.shapes
    except TargetError as error:
        if args and not isinstance(error, EffectError):
            raise
        return {}, {}  # if the search finds a form, checking it reports this error


def _fill(trace: Trace, steps: list[Step], search: Trace, rules: Sequence[Rule]) -> None:
    trace.steps += steps
    trace.counts.update(step.rule.name for step in steps)
    trace.refused += search.refused
    trace.notes += search.notes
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
