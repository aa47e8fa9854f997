"""`verify`: runs two targets on the same inputs, and says where they differ."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from metatf.errors import RunError
from metatf.ops import traits
from metatf.running import Runner, samples
from metatf.running.base import Arrays, generator, identical, listed
from metatf.verification import comparison
from metatf.verification.comparison import Comparison, compare, failure
from metatf.verification.pairing import Pair

_LISTED_VALUES = 64


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Verification:
    """What `verify` found. It is true if `ok`, and prints as a short report.

    Attributes:
        outputs: For each output, changed variable and gradient, its worst comparison over all runs.
        worst: The one of those that is furthest from agreeing.
        inputs: The inputs on which it was.
        runs: How many sets of inputs were compared.
        doubts: Why agreement means little, if so: random ops, or outputs that ignore the inputs.
        notes: The doubts, and then what was left out or made up.
    """

    outputs: Mapping[str, Comparison]
    worst: Comparison | None
    inputs: Mapping[str, np.ndarray]
    runs: int
    doubts: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether there was something to compare, and all of it agrees."""
        return self.worst is not None and self.worst.ok

    def __bool__(self) -> bool:
        return self.ok

    def as_dict(self) -> dict[str, Any]:
        """The report in values that JSON can hold. An input of over 64 elements has no `values`."""

        def row(found: Comparison) -> dict[str, Any]:
            fields = {key: comparison.jsonable(value) for key, value in vars(found).items()}
            return {"ok": found.ok, **fields}

        def described(value: np.ndarray) -> dict[str, Any]:
            values = {"values": comparison.jsonable(value)} if value.size <= _LISTED_VALUES else {}
            return {"dtype": value.dtype.name, "shape": list(value.shape), **values}

        return {
            "ok": self.ok,
            "runs": self.runs,
            "worst": self.worst and row(self.worst),
            "inputs": {name: described(value) for name, value in self.inputs.items()},
            "outputs": list(map(row, self.outputs.values())),
            "doubts": list(self.doubts),
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        count, runs = len(self.outputs), f"{self.runs} run{'s' * (self.runs != 1)}"
        failed = [found for found in self.outputs.values() if not found.ok and found is not self.worst]
        if self.worst is None:
            lines = ["not ok: there is no output to compare"]
        elif self.ok:
            lines = [f"ok: {count} {'output agrees' if count == 1 else 'outputs agree'} in {runs}"]
            lines += [f"  largest difference: {self.worst}"] * bool(self.worst.excess)
        else:
            lines = [
                f"not ok: {len(failed) + 1} of {count} outputs did not agree in {runs}",
                f"  {self.worst}",
            ]
            lines += [f"    with {name} = {comparison.shown(v)}" for name, v in list(self.inputs.items())[:8]]
            lines += [f"  also: {listed(found.name for found in failed)}"] * bool(failed)
        return "\n".join([*lines, *(f"  note: {note}" for note in self.notes)])


def verify(
    before: Any,
    after: Any,
    *args: Any,
    gradients: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verification:
    """Run two targets on the same inputs, and compare their outputs and what they do to variables.

    Both run as they are written, without Grappler, and variables are left as they were. `nan` and `inf`
    must be in the same places; integers, booleans and strings must be equal.

    Args:
        before: A term, tensor, nest, graph, loaded file, function or Keras model.
        after: Another, of any kind. Inputs and outputs are paired by name, else in order.
        *args: A function's arguments, or for tensors and graphs one dict of feeds. Inputs that are not given
            are generated from the signature, three times over, with a fixed seed.
        gradients: Also compare each output's gradients with respect to the inputs and variables.
        rtol: The relative tolerance: by default 1e-4 for float32, 1e-9 for float64, 1e-2 for float16 and
            5e-2 for bfloat16.
        atol: The absolute tolerance: by default `rtol` times the output's median magnitude.

    Returns:
        A report with `ok`, the `worst` output with its `inputs`, `notes` and `as_dict()`.

    Raises:
        TargetError: if `before` cannot run. If only `after` fails on some inputs, that is a mismatch.
    """
    comparison.check_tolerances(rtol=rtol, atol=atol)
    with Pair(before, after, args) as pair:
        trials = list(_trials(pair.before))
        first_feeds, first = trials[0]
        again = pair.before(first_feeds)
        unsteady = [name for name, value in first.items() if not _agree(value, again[name])]
        worst: dict[str, tuple[Comparison, Arrays]] = {}
        updates = []
        for feeds, _ in trials:
            comparisons = list(_comparisons(pair, feeds, gradients, rtol, atol))
            updates.append(pair.before.updates)
            for found in comparisons:
                if found.name in unsteady and found.problem is None:
                    found = failure(found.name, "it is random, so its values cannot be compared")
                if found.name not in worst or found.excess > worst[found.name][0].excess:
                    worst[found.name] = found, feeds
        doubts = tuple(_doubts(pair.before, trials, unsteady, updates))
        notes = dict.fromkeys([*doubts, *pair.notes, *pair.before.notes])
    top, inputs = max(worst.values(), key=lambda item: item[0].excess, default=(None, first_feeds))
    outputs = {name: found for name, (found, _) in worst.items()}
    return Verification(outputs, top, inputs, len(trials), doubts, tuple(notes))


def _trials(runner: Runner) -> Iterator[tuple[Arrays, Arrays]]:
    """The sets of inputs that `runner` accepts, with its outputs."""
    styles = samples.STYLES if len(runner.given) < len(runner.inputs) else samples.STYLES[:1]
    errors = []
    for seed, style in enumerate(styles):
        feeds = runner.sample(style, seed)
        try:
            yield feeds, runner(feeds)
        except RunError as error:
            errors.append(error)
    if len(errors) == len(styles):
        hint = " Pass inputs that it accepts." * (len(styles) > 1)
        raise RunError(f"{errors[0]}{hint}") from errors[0]


def _comparisons(
    pair: Pair, feeds: Arrays, gradients: bool, rtol: float | None, atol: float | None
) -> Iterator[Comparison]:
    for results in (pair.values, pair.gradients)[: 1 + bool(gradients)]:
        for name, old, new, rerun in results(feeds):
            if isinstance(new, str):
                yield failure(name, new)
                continue
            relative = comparison.default_rtol(old) if rtol is None else rtol
            absolute = relative * comparison.typical_size(old) if atol is None else atol
            found = compare(name, old, new, relative, absolute)
            if not found.ok and atol is None and found.error <= relative:
                # What is left after a cancellation is all noise, and has no size of its own to go by.
                noise = comparison.rounding_noise(rerun, feeds, old).max(initial=0)
                found = compare(name, old, new, relative, absolute + min(noise, relative))
            yield found


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    rtol = comparison.default_rtol(a)
    return identical(a, b) or compare("", a, b, rtol, rtol * comparison.typical_size(a)).ok


def _doubts(
    runner: Runner, trials: Sequence[tuple[Arrays, Arrays]], unsteady: list[str], updates: list[Arrays]
) -> Iterator[str]:
    random = listed(sorted(op.type for op in runner.ops if op.type in traits.RANDOM))
    if unsteady:
        cause = f"random ops ({random})" if random else "state that is not in a variable"
        yield f"The comparison is meaningless for {listed(unsteady)}, which {cause} change from run to run."
    elif runner.seeds_random_ops:
        yield f"Random ops ({random}) were seeded by their names: only one draw of each was compared."
    results = [outputs for _, outputs in trials]
    if undefined := _never_finite(results):
        yield f"No finite value came of {listed(undefined)}. Pass inputs in the domain."
    if spoilt := _never_finite(updates):
        yield f"No finite value was left in the variables {listed(spoilt)}, so agreement there says little."
    results += _on_other_inputs(runner, trials[0][0]) if len(results) == 1 else []
    if results[0] and not runner.inputs:
        yield "The outputs depend on no input tensor, so only constants were compared."
    elif len(results) > 1:
        steady = [name for name in results[0] if name not in undefined and name not in unsteady]
        fixed = [name for name in steady if all(_agree(results[0][name], r[name]) for r in results[1:])]
        if fixed:
            yield f"The inputs tried make no difference to {listed(fixed)}, so agreement there says little."


def _never_finite(runs: Sequence[Arrays]) -> list[str]:
    inexact = [name for name, value in runs[0].items() if comparison.is_inexact(value) and value.size]
    return [
        n for n in inexact if not any(np.isfinite(comparison.wide(run[n])).any() for run in runs if n in run)
    ]


def _on_other_inputs(runner: Runner, feeds: Arrays) -> list[Arrays]:
    """The outputs on some other values, of the shapes of `feeds`."""
    results = []
    for style in ("unit", "signed") if feeds else ():
        other = {
            name: samples.sample(runner.inputs[name].dtype, value.shape, generator(name, 1), style)
            for name, value in feeds.items()
        }
        # A string may be a path, which is no thing to guess.
        other |= {name: value for name, value in feeds.items() if value.dtype == object}
        if not all(identical(other[name], feeds[name]) for name in feeds):
            with contextlib.suppress(RunError):
                results.append(runner(other))
    return results


quick_verify = verify
