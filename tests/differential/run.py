"""Edits generated programs as functions, graphs and SavedModels, and holds each to the program run eagerly.

    python -m tests.differential.run [COUNT] [--first SEED] [--jobs PROCESSES]

Values, gradients and state come from TensorFlow's own loaders. An edit may be refused; it may not be wrong.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import logging
import multiprocessing
import random
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import tensorflow as tf
from rich.progress import track

from metatf import MetaTFError, RewriteWarning
from tests.differential.edits import EDITS, UNEDITED
from tests.differential.forms import FORMS, SavedModelForm, SavedModelWithoutGradients, observe_eagerly
from tests.differential.programs import Program, State

RIGHT, REFUSED, WRONG = "right", "refused", "wrong"
PROGRAMS_PER_PROCESS = 250
UNFIT = "TensorFlow fails unedited"
# Programs in float64 pass through float32 in their casts, and gradients pass through smaller dtypes still.
TOLERANCES = {tf.float16: 5e-2, tf.float32: 1e-4, tf.float64: 1e-5}


@dataclasses.dataclass(frozen=True)
class Outcome:
    seed: int
    form: str
    edit: str
    verdict: str
    detail: str = ""

    def __str__(self):
        return f"seed {self.seed}, {self.edit} on a {self.form}: {self.verdict}. {self.detail}"


def expected(program, edit):
    state = State(program)
    state.weight.assign(edit.weight(state.weight))

    def function(inputs):
        return edit.outputs(*program(state, edit.inputs(inputs), edit.at_probe))

    found = observe_eagerly(
        list(map(program.feeds, edit.runs)), function, state.weight, lambda: {"total": state.total.numpy()}
    )
    return {name: value for name, value in found.items() if not any(part in name for part in edit.drops)}


def differences(program, wanted, observations):
    for loader, found in observations:
        for name, value in wanted.items():
            if name not in found:
                # A session differentiates no function, and an input or variable may be gone if it is unused.
                if "gradient" not in name:
                    yield f"{loader} gives no {name}"
                continue
            limit = TOLERANCES[program.dtype] * (1 + np.abs(value).max())
            is_alike = found[name].dtype == value.dtype and found[name].shape == value.shape
            if not (is_alike and np.all(np.abs(found[name] - value) <= limit)):
                yield f"In {loader}, {name} is\n{found[name]!r}, not\n{value!r}"


def judge(program, form, edit, wanted):
    """The verdict on one edit of one form, and the reason for it."""
    runs = list(map(program.feeds, edit.runs))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RewriteWarning)
            with form.editing():
                edited = edit.apply(form, runs[0])
            observations = list(form.observations(edited, runs))
    except MetaTFError as error:
        return REFUSED, str(error)
    except Exception:
        return WRONG, traceback.format_exc(limit=-2, chain=False)
    if edit.freezes and form.name == "function":
        # It has no variables, and may lack an assignment that no result needs. The second run tests that.
        wanted = {name: value for name, value in wanted.items() if "total" not in name}
    difference = next(differences(program, wanted, observations), None)
    return (RIGHT, "") if difference is None else (WRONG, difference)


def outcomes(seed, edit=None, forms=FORMS):
    program = Program(seed)
    edit = edit or random.Random(f"edit {seed}").choice([each for each in EDITS if each.suits(program)])
    if not edit.suits(program):
        return
    wanted = expected(program, edit)
    for kind in (kind for kind in forms if edit.forms is None or kind.name in edit.forms):
        with tempfile.TemporaryDirectory() as folder:
            try:
                form = kind(program, folder)
            except Exception as error:
                verdict = WRONG if isinstance(error, MetaTFError) else UNFIT
                yield Outcome(seed, kind.name, edit.name, verdict, repr(error))
                continue
            verdict, detail = judge(program, form, edit, wanted)
            if verdict == WRONG and (reason := _fails_unedited(program, kind, folder)):
                # TensorFlow cannot differentiate every model that it loads. The values can still be right.
                kind = SavedModelWithoutGradients if kind is SavedModelForm else None
                if kind is None or _fails_unedited(program, kind, folder):
                    verdict, detail = UNFIT, reason
                else:
                    verdict, detail = judge(
                        program, kind(program, tempfile.mkdtemp(dir=folder)), edit, wanted
                    )
            yield Outcome(seed, form.name, edit.name, verdict, detail)


def _fails_unedited(program, kind, folder):
    """Why TensorFlow disagrees with itself about this form of the program, if it does."""
    form = kind(program, tempfile.mkdtemp(dir=folder))
    verdict, detail = judge(program, form, UNEDITED, expected(program, UNEDITED))
    return detail if verdict == WRONG else ""


def try_program(edit_name, seed):
    tf.get_logger().setLevel(logging.ERROR)
    logging.getLogger("absl").setLevel(logging.ERROR)
    return list(outcomes(seed, next((edit for edit in EDITS if edit.name == edit_name), None)))


def in_new_processes(function, seeds, jobs):
    """The results in order, up to where a process dies."""
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    with pool, contextlib.suppress(BrokenProcessPool):
        yield from pool.map(function, seeds)


def in_parallel(function, seeds, jobs):
    """TensorFlow never frees some of what it traces, so each batch of seeds gets new processes."""
    while seeds:
        batch, done = seeds[: jobs * PROGRAMS_PER_PROCESS], 0
        for found in in_new_processes(function, batch, jobs):
            done += 1
            yield found
        if done < len(batch):  # The next seed is the first suspect.
            died = [Outcome(seeds[done], "program", "an edit", WRONG, "The process died.")]
            yield from list(in_new_processes(function, [seeds[done]], 1)) or [died]
            done += 1
        seeds = seeds[done:]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", nargs="?", type=int, default=2000, help="how many programs")
    parser.add_argument("--first", type=int, default=0, help="the first program's seed")
    parser.add_argument("--edit", choices=sorted({edit.name for edit in EDITS}), help="apply only this edit")
    parser.add_argument("--verbose", action="store_true", help="give the reason for every refusal too")
    parser.add_argument("--jobs", type=int, default=2, help="how many processes")
    options = parser.parse_args()
    counts = collections.defaultdict(collections.Counter)
    seeds = range(options.first, options.first + options.count)
    tried = in_parallel(functools.partial(try_program, options.edit), seeds, options.jobs)
    for found in track(tried, "Programs", len(seeds), transient=True, disable=not sys.stdout.isatty()):
        for outcome in found:
            for row in outcome.edit, "all":
                counts[row][outcome.verdict] += 1
            if outcome.verdict == WRONG or (options.verbose and outcome.verdict != RIGHT):
                print(outcome, flush=True)
    verdicts = RIGHT, REFUSED, WRONG, UNFIT
    print(f"{options.count:,} programs\n{'':16}", *(f"{v:>8}" for v in verdicts))
    for row in sorted(counts, key=lambda row: (row == "all", row)):
        print(f"{row:16}", *(f"{counts[row][verdict]:8,}" for verdict in verdicts))
    return 1 if counts["all"][WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
