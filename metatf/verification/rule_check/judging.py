"""Runs one graph and its rewritten copy on many values, and looks for some on which they differ."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from metatf.errors import RunError, TargetError
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits
from metatf.running import runner_for
from metatf.running.arrays import Arrays
from metatf.running.base import Run, Start
from metatf.verification import comparison, moves
from metatf.verification.comparison import Comparison, compare, failure, is_inexact, wide
from metatf.verification.pairing import Pair, Result
from metatf.verification.rule_check import variants
from metatf.verification.rule_check.cases import Case
from metatf.verification.rule_check.trial_values import BROAD, EDGES, EXTREME, ORDINARY, THRESHOLDS, TIES
from metatf.verification.rule_check.trials import Standard, Trials
from metatf.verification.rule_check.twins import Twins
from metatf.verification.tolerances import Tolerances
from metatf.verification.trials import Kind, Trial

_ELEMENTWISE = traits.SHAPE_PRESERVING | traits.BROADCASTING | {"Const", "Placeholder"}
_POLES = {"Div", "RealDiv", "Inv", "Reciprocal", "Xdivy", "Pow", "Sqrt", "Rsqrt", "Log", "Log1p", "Xlogy"}
_POLES |= {"Atan2", "Atanh", "Digamma", "Erfinv", "Lgamma"}
"""Ops that have no finite value, or no finite slope, at some round number."""
_SWEEP = 4096
_FLOAT64_NOISE = 1e-14
_BROAD_RTOL = 1e-6


class Judge(contextlib.ExitStack):
    """Tries one case. `compared` counts the elements that it could compare, `error` is why it could not."""

    def __init__(self, case: Case, standard: Standard, rng: np.random.Generator) -> None:
        super().__init__()
        self.standard, self.rng, self.compared = standard, rng, 0
        self.error: str | None = None
        self.notes: list[str] = []
        self._is_sweep = _takes_any_shape(case)
        self.case = _over_vectors(case) if self._is_sweep else case
        self._twins = self.enter_context(Twins(self.case, tf.float64))
        # Some kernels exist for 16 and 32 bits only, such as oneDNN's convolution with channels first.
        self._float32_twins = self.enter_context(Twins(self.case, tf.float32))

    def counter_example(self) -> tuple[Arrays, Comparison] | None:
        """Inputs on which the two differ, as plain as they can be made."""
        try:
            first = self.enter_context(runner_for(self.case.before, self.case.args, optimize=False))
        except TargetError as error:
            self.error = str(error)
            return None
        try:
            second = self.enter_context(
                runner_for(self.case.after, self.case.args, optimize=False, like=first)
            )
            self._pair = Pair(first, second)
        except TargetError as error:
            return {}, failure("output", f"only the rewritten graph fails. {error}")
        for style, feeds in self._trials():
            if (found := self._difference(feeds, style)) is not None:
                return self._simplified(feeds, style, found)
        if self.case.is_example and self.compared:
            with contextlib.suppress(TargetError):
                return self._with_moved_variables() or self._with_grappler()
        return None

    def _with_moved_variables(self) -> tuple[Arrays, Comparison] | None:
        """An example's own weights may hide a fault, as a bias of zeros hides its sign."""
        pair, signed = self._pair, self.standard.values != "positive"
        for kind, start in moves.moves(pair, moves.checksums(pair.before), signed):
            if kind is Kind.MOVED and (found := self._in_use(pair, start, "with the variables moved")):
                return found
        return None

    def _with_grappler(self) -> tuple[Arrays, Comparison] | None:
        with contextlib.closing(Pair.of(self.case.before, self.case.after, self.case.args, True)) as pair:
            return self._in_use(pair, {}, "with Grappler on")

    def _in_use(self, pair: Pair, start: Start, how: str) -> tuple[Arrays, Comparison] | None:
        """A gross difference on the example's own inputs, where the original is finite."""
        run = Run.of(pair.before, pair.before.feeds, start)
        tolerances = Tolerances(self.standard.rtol or None, self.standard.atol)
        for result in pair.values(run, pair.run_after(run.feeds, start)):
            found = tolerances.compare(result, Trial(Kind.RANGE, run), pair.before)
            if not found.ok and (result.initial is None or not isinstance(result.after, str)):
                return run.feeds, dataclasses.replace(found, name=f"{found.name} ({how})")
        return None

    def _trials(self) -> Iterator[tuple[str, Arrays]]:
        runner = self._pair.before
        try:
            shapes = self.case.shapes or {name: value.shape for name, value in runner.feeds.items()}
        except TargetError as error:
            self.error = str(error)
            return
        if runner.given or not runner.inputs:
            yield "signed", runner.feeds
        if runner.inputs:
            trials = Trials(self._pair, shapes, self.standard, self.rng)
            yield from trials.of_each_style()
            if not self._is_sweep:  # whose open shapes are not what the rule saw
                yield from trials.of_other_sizes()
        if runner.inputs and not self.compared:
            with contextlib.suppress(TargetError):
                yield "positive", runner.sample("unit")  # such as indices, which must be in range

    def _difference(self, feeds: Arrays, style: str) -> Comparison | None:
        pair, gradients = self._pair, []
        wants_gradients = self.standard.gradients and style in (*ORDINARY, TIES, EXTREME)
        try:
            values = pair.values(Run.of(pair.before, feeds), pair.run_after(feeds))
            if wants_gradients:
                gradients = pair.gradients(pair.before.gradients(feeds), pair.gradients_after(feeds))
        except TargetError as error:
            self.error = str(error)
            return None
        found = [self._value(result, feeds, style) for result in values]
        if style == EXTREME:
            found += [_not_nan(result) for result in gradients if self._are_finite_in_float64(values, feeds)]
        else:
            is_strict = self.standard.is_strict and style != TIES
            found += [self._but_for_rounding(result, feeds, style, is_strict) for result in gradients]
        self.compared += sum(each.compared for each in found)
        return next((each for each in found if not each.ok), None)

    def _tolerances(self, value: np.ndarray, style: str) -> tuple[float, float]:
        rtol = self.standard.rtol
        if rtol is None:
            rtol = comparison.default_rtol(value)
            rtol = max(rtol, _BROAD_RTOL) if style == BROAD else rtol
        return rtol, rtol / 10 if self.standard.atol is None else self.standard.atol

    def _value(self, result: Result, feeds: Arrays, style: str) -> Comparison:
        is_float32 = result.before.dtype == np.float32 and not isinstance(result.after, str)
        if self.standard.reference and is_float32:
            with contextlib.suppress(RunError):  # it has state, or an op has no kernel for float64
                return self._against_reference(
                    result, functools.partial(self._twins.exact, result), feeds, style
                )
        if style == EXTREME:
            if is_float32:
                self.notes.append(
                    "Some instances cannot run in float64, and were tried on ordinary values only."
                )
            return Comparison(result.name, 0.0)
        if self.standard.is_strict:
            return self._against_original(result, feeds, style, is_strict=True)
        return self._but_for_rounding(result, feeds, style, is_strict=False)

    def _but_for_rounding(self, result: Result, feeds: Arrays, style: str, is_strict: bool) -> Comparison:
        found = self._against_original(result, feeds, style, is_strict)
        if found.ok or found.problem or self.standard.rtol == 0 or not is_inexact(result.before):
            return found
        for twins in [self._twins, self._float32_twins] if result.before.itemsize < 4 else [self._twins]:
            with contextlib.suppress(RunError):
                slack = twins.rounding(result, feeds, *self._tolerances(result.before, style))
                return self._against_original(result, feeds, style, is_strict, slack)
        return found

    def _against_original(
        self, result: Result, feeds: Arrays, style: str, is_strict: bool, slack: np.ndarray | float = 0.0
    ) -> Comparison:
        name, before, after = result.name, result.before, result.after
        if isinstance(after, str):
            return failure(name, after)
        rtol, atol = self._tolerances(before, style)
        where = True if is_strict else self._domain(before, after, style)
        found = compare(name, before, after, rtol, atol + slack, where)
        if found.ok or not rtol or found.problem or style in EDGES:
            return found
        noise = comparison.rounding_noise(result.rerun, feeds, before)
        if style in (TIES, THRESHOLDS):
            # Nudging the inputs breaks the tie, and the jump that follows is no noise.
            largest = np.abs(wide(before)[np.isfinite(wide(before))]).max(initial=1)
            noise = np.minimum(noise, 8 * rtol * largest)
        return compare(name, before, after, rtol, atol + slack + noise, where)

    def _domain(self, before: np.ndarray, after: np.ndarray, style: str) -> np.ndarray | bool:
        """Where a rule that holds for real numbers is judged."""
        if not is_inexact(before):
            return True
        where = np.isfinite(wide(before))
        # `1 / (1 / x)` is finite at 0, but only by way of an infinity.
        passes_a_pole = style == TIES and any(op.type in _POLES for op in self._pair.before.ops)
        if (
            (passes_a_pole or style in (BROAD, THRESHOLDS))
            and is_inexact(after)
            and after.shape == before.shape
        ):
            where &= np.isfinite(wide(after))
        return where

    def _against_reference(
        self, result: Result, exact: Callable[[Arrays], np.ndarray], feeds: Arrays, style: str
    ) -> Comparison:
        truth, after = exact(feeds), np.asarray(result.after)
        with np.errstate(all="ignore"):
            rounded = truth.astype(np.float32)
            # On ordinary inputs a `nan` marks the domain. On extreme ones, float64 has given way too.
            where = np.isfinite(rounded) | (style != EXTREME and self.standard.values == "edge")
            if after.shape == truth.shape and style not in ORDINARY and np.isinf(after).any():
                where &= ~(np.isinf(after) & _on_the_edge(exact, feeds, truth))
            rtol, flat_atol = self._tolerances(rounded, style)
            atol = np.asarray(flat_atol)
            if self.standard.atol is None and after.shape == truth.shape:
                # An absolute tolerance must not hide that a small result, which was right, is now lost.
                was_right = np.abs(result.before - truth) <= rtol * np.abs(truth)
                atol = np.where(was_right, np.minimum(atol, np.abs(truth) / 10 + _FLOAT64_NOISE), atol)
        name = f"{result.name} (before in float64)"
        found = compare(name, rounded, after, rtol, atol, where)
        if found.ok or found.problem:
            return found
        return compare(
            name, rounded, after, rtol, atol + comparison.rounding_noise(exact, feeds, truth), where
        )

    def _are_finite_in_float64(self, results: Sequence[Result], feeds: Arrays) -> bool:
        with contextlib.suppress(RunError), np.errstate(all="ignore"):
            return all(
                np.isfinite(self._twins.exact(each, feeds).astype(np.float32)).all() for each in results
            )
        return False

    def _simplified(self, feeds: Arrays, style: str, found: Comparison) -> tuple[Arrays, Comparison]:
        """Rounder and fewer values that still show a difference."""

        def attempt(other: Arrays) -> bool:
            nonlocal feeds, found
            again = self._difference(other, style)
            if again is not None:
                feeds, found = other, again
            return again is not None

        if self._is_sweep and len(found.index) == 1:
            # A kernel may round one way on a lone element and another on a block of them.
            start = found.index[0] // 16 * 16
            for part in (found.index, slice(start, start + 16)):
                if attempt({name: np.asarray(value[part]) for name, value in feeds.items()}):
                    break
        for name in list(feeds):
            if feeds[name].dtype.kind in "fc":
                with np.errstate(all="ignore"):
                    rounder = [np.asarray(np.round(feeds[name], digits)) for digits in (0, 1)]
                if np.isfinite(rounder[1]).all():
                    for value in rounder:
                        if attempt(feeds | {name: value}):
                            break
        return feeds, found


def _on_the_edge(exact: Callable[[Arrays], np.ndarray], feeds: Arrays, truth: np.ndarray) -> np.ndarray:
    """Where the last bit decides the result, as in `log(exp(x) - exp(x))`: `nan`, `-inf` or -35."""
    nearby = comparison.on_nudged_inputs(exact, feeds, count=24)
    is_near = np.any([np.isnan(value) for value in nearby if value.shape == truth.shape], axis=0)
    return np.isnan(truth) | (np.isfinite(truth) & is_near)


def _not_nan(result: Result) -> Comparison:
    """A gradient at extreme inputs has no reference that can be trusted, but it must not be `nan`."""
    if isinstance(result.after, str):
        return failure(result.name, result.after)
    is_lost = np.isnan(wide(result.after)).any()
    return failure(result.name, "it is nan after") if is_lost else Comparison(result.name, 0.0)


def _takes_any_shape(case: Case) -> bool:
    """Whether both graphs work element by element on scalars, so that one run can try thousands."""
    if not case.shapes or any(case.shapes.values()):
        return False
    outputs = tf.nest.flatten([case.before, case.after])
    ops = postorder(outputs)
    if not all(op.type in _ELEMENTWISE and op.outputs[0].shape.dims == () for op in ops):
        return False
    # An input that the rule drops would leave a scalar to compare with a vector.
    inputs = [{op.name for op in postorder([t]) if op.type == "Placeholder"} for t in outputs]
    return all(inputs)


def _over_vectors(case: Case) -> Case:
    unknown = dict.fromkeys(case.shapes)
    before, after = (
        tf.nest.pack_sequence_as(nest, variants.with_shapes(tf.nest.flatten(nest), unknown))
        for nest in (case.before, case.after)
    )
    return Case(before, after, tf.nest.flatten(before), dict.fromkeys(case.shapes, (_SWEEP,)))
