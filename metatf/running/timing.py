"""Times several targets against each other."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from metatf.running.choosing import ANY_ONE, runner_for
from metatf.running.runner import Runner
from metatf.running.sandbox import Sandbox

_WARM_UP_RUNS = 2
_FEWEST_ROUNDS = 9
_MOST_ROUNDS = 200


def seconds_by_round(
    targets: Sequence[Any], args: Sequence[Any] = (), *, budget: float = 1.0, lean: bool = False
) -> np.ndarray:
    """The time of each run, under TensorFlow's defaults: a row for each round, a column for each target.

    The targets take turns, so that a busy machine slows them alike, for about `budget` seconds in all.
    `args` are a function's arguments or one dict of feeds. Variables are left as they were. `lean` is
    that of `runner_for`. Inputs that are not given are as large as in use.
    """
    with contextlib.ExitStack() as stack:
        runners: list[Runner] = []
        for target in targets:
            first = runners[0] if runners else None
            runner = stack.enter_context(
                runner_to_time(target, args, like=first, signature=ANY_ONE, lean=lean, realistic=True)
            )
            for _ in range(_WARM_UP_RUNS):
                runner.step()
            runners.append(runner)
        rounds: list[list[float]] = []
        deadline = time.perf_counter() + budget
        while len(rounds) < _FEWEST_ROUNDS or (time.perf_counter() < deadline and len(rounds) < _MOST_ROUNDS):
            rounds.append([_seconds(runner) for runner in runners])
    return np.array(rounds)


def runner_to_time(
    target: Any, args: Sequence[Any] = (), *, as_it_is: bool = False, **options: Any
) -> Runner:
    """As `runner_for`, for steps on the runner's own feeds, and without the cost of watching loops and sizes.

    With `as_it_is`, a function or tensor whose inputs are all given keeps its effects on the outside.
    """
    if as_it_is:
        runner = runner_for(target, args, sandbox=Sandbox(cuts=False, bounds=False), **options)
        if not runner.generated:
            return runner
    runner = runner_for(target, args, **options)
    if not runner.sandbox.watches:
        return runner
    with runner:
        runner()  # It raises if these feeds take too much.
    unwatched = runner_for(target, args, sandbox=Sandbox(bounds=False), **options)
    unwatched.shapes = runner.shapes
    return unwatched


def _seconds(runner: Runner) -> float:
    start = time.perf_counter()
    runner.step()
    return time.perf_counter() - start
