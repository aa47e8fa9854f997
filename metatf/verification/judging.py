"""Runs one graph and its rewritten copy on many values, and looks for some on which they differ."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from metatf.errors import RunError, TargetError
from metatf.meta.terms.core import Tensor
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits
from metatf.running import Runner, runner_for
from metatf.running.base import Arrays
from metatf.verification import comparison, trial_values, variants
from metatf.verification.comparison import Comparison, compare, failure, is_inexact, wide
from metatf.verification.op_plans import SQUARE_MATRIX_OPS, Shape
from metatf.verification.pairing import Pair, Result

_ELEMENTWISE = traits.SHAPE_PRESERVING | traits.BROADCASTING | {"Const", "Placeholder", "Equal", "NotEqual"}
_BOUNDED = _ELEMENTWISE | {"AddN", "Sum", "Mean", "Max", "Min", "MatMul", "Transpose", "Reshape"}
"""Ops whose results stay small however large the integers that they are given."""
_SWEEP = 4096
_FLOAT64_NOISE = 1e-14


@dataclasses.dataclass(frozen=True)
class Standard:
    """What a rule is held to. The fields are `check_rule`'s arguments."""

    values: str
    reference: str | None
    rtol: float | None
    atol: float | None
    gradients: bool

    @property
    def is_strict(self) -> bool:
        """Whether the original is the authority on every input, whatever it gives there."""
        return self.values == "edge" and not self.reference

    @property
    def styles(self) -> tuple[str, ...]:
        if self.values == "positive":
            return ("positive",) * 3
        hard = ("extreme" if self.reference else "edge",) * 4 * (self.values == "edge")
        return (*trial_values.ORDINARY, "signed", *hard)


@dataclasses.dataclass(frozen=True)
class Case:
    """A target, and what a rule made of it."""

    before: Any
    after: Any
    terms: Sequence[Tensor] | None
    """The first one's outputs, where they are all that it does."""
    shapes: Mapping[str, Shape] = dataclasses.field(default_factory=dict)
    """Full shapes for a generated graph's inputs, whose static shapes may say less."""
    args: Sequence[Any] = ()


class Judge(contextlib.ExitStack):
    """Tries one case. `compared` counts the elements that it could compare, `error` is why it could not."""

    def __init__(self, case: Case, standard: Standard, rng: np.random.Generator) -> None:
        super().__init__()
        self.standard, self.rng, self.compared = standard, rng, 0
        self.error: str | None = None
        self.notes: list[str] = []
        self._is_sweep = _takes_any_shape(case)
        self.case = _over_vectors(case) if self._is_sweep else case

    def counter_example(self) -> tuple[Arrays, Comparison] | None:
        """Inputs on which the two differ, as plain as they can be made."""
        try:
            self._pair = self.enter_context(Pair(self.case.before, self.case.after, self.case.args))
        except TargetError as error:
            try:
                runner_for(self.case.before, self.case.args).close()
            except TargetError:
                self.error = str(error)
                return None
            return {}, failure("output", f"only the rewritten graph fails. {error}")
        for style, feeds in self._trials():
            if (found := self._difference(feeds, style)) is not None:
                return self._simplified(feeds, style, found)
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
        types = {op.type for op in runner.ops}
        squares = [op.flat[0] for op in runner.ops if op.type in SQUARE_MATRIX_OPS]
        matrices = {op.name for op in postorder(squares)}
        for style in self.standard.styles if runner.inputs else ():
            feeds = {}
            for name, spec in runner.inputs.items():
                dtype, shape = spec.dtype, shapes[name]
                # Only float32 has a reference to be extreme against, and linear algebra has its own extremes.
                is_mild = style == "extreme" and (dtype != tf.float32 or (matrices and name not in matrices))
                own = "wide" if is_mild else style
                if dtype == tf.string or dtype.is_quantized:
                    feeds[name] = runner.sample("signed", int(self.rng.integers(2**31)))[name]
                elif name in matrices and own != "edge" and len(shape) > 1 and shape[-1] == shape[-2]:
                    feeds[name] = trial_values.draw_matrices(dtype, shape, own, self.rng)
                else:
                    feeds[name] = trial_values.draw(dtype, shape, own, self.rng, types <= _BOUNDED)
            yield style, feeds
        if not self.compared and runner.inputs:
            with contextlib.suppress(TargetError):
                yield "positive", runner.sample("unit")  # such as indices, which must be in range

    def _difference(self, feeds: Arrays, style: str) -> Comparison | None:
        try:
            values = self._pair.values(feeds)
            is_ordinary = style in trial_values.ORDINARY
            wants_gradients = self.standard.gradients and (is_ordinary or style == "extreme")
            gradients = self._pair.gradients(feeds) if wants_gradients else []
        except RunError as error:
            self.error = str(error)
            return None
        found = [self._value(result, position, feeds, style) for position, result in enumerate(values)]
        if style == "extreme":
            found += [_finite(result) for result in gradients if self._reference_is_finite(feeds)]
        else:
            found += [self._plain(result, feeds, style) for result in gradients]
        self.compared += sum(each.compared for each in found)
        return next((each for each in found if not each.ok), None)

    def _tolerances(self, value: np.ndarray) -> tuple[float, float]:
        rtol = comparison.default_rtol(value) if self.standard.rtol is None else self.standard.rtol
        return rtol, rtol / 10 if self.standard.atol is None else self.standard.atol

    def _value(self, result: Result, position: int, feeds: Arrays, style: str) -> Comparison:
        is_single = result.before.dtype == np.float32 and not isinstance(result.after, str)
        if self.standard.reference and is_single and self._reference is not None:
            with contextlib.suppress(RunError):  # an op has no kernel for float64
                return self._against_reference(result, lambda f: self._in_float64(f)[position], feeds, style)
        if style == "extreme":
            self.notes += [
                "Some instances cannot run in float64, and were tried on ordinary values only."
            ] * is_single
            return Comparison(result.name, 0.0)
        found = self._plain(result, feeds, style)
        if found.ok or found.problem or self.standard.is_strict or self.standard.rtol == 0:
            return found
        # The original's own rounding error is no fault of the rule's.
        with contextlib.suppress(RunError), np.errstate(all="ignore"):
            if is_inexact(result.before) and self._reference is not None:
                error = np.abs(wide(result.before) - self._in_float64(feeds)[position])
                return self._plain(result, feeds, style, 2 * np.where(np.isfinite(error), error, 0))
        return found

    def _plain(self, result: Result, feeds: Arrays, style: str, slack: Any = 0.0) -> Comparison:
        name, before, after, rerun = result
        if isinstance(after, str):
            return failure(name, after)
        rtol, atol = self._tolerances(before)
        atol += slack
        where = True if self.standard.is_strict or not is_inexact(before) else np.isfinite(wide(before))
        found = compare(name, before, after, rtol, atol, where)
        if found.ok or not rtol or found.problem or style == "edge":
            return found
        return compare(
            name, before, after, rtol, atol + comparison.rounding_noise(rerun, feeds, before), where
        )

    def _against_reference(
        self, result: Result, exact: Callable[[Arrays], np.ndarray], feeds: Arrays, style: str
    ) -> Comparison:
        truth, after = exact(feeds), np.asarray(result.after)
        with np.errstate(all="ignore"):
            rounded = truth.astype(np.float32)
            # On ordinary inputs a `nan` marks the domain. On extreme ones, float64 has given way too.
            where = np.isfinite(rounded) | (style != "extreme" and self.standard.values == "edge")
            rtol, atol = self._tolerances(rounded)
            if self.standard.atol is None and after.shape == truth.shape:
                # An absolute tolerance must not hide that a small result, which was right, is now lost.
                was_right = np.abs(result.before - truth) <= rtol * np.abs(truth)
                atol = np.where(was_right, np.minimum(atol, np.abs(truth) / 10 + _FLOAT64_NOISE), atol)  # type: ignore[assignment]
        name = f"{result.name} (before in float64)"
        found = compare(name, rounded, after, rtol, atol, where)
        if found.ok or found.problem:
            return found
        return compare(
            name, rounded, after, rtol, atol + comparison.rounding_noise(exact, feeds, truth), where
        )

    @functools.cached_property
    def _reference(self) -> Runner | None:
        terms = self.case.terms and variants.in_float64(self.case.terms)
        try:
            return self.enter_context(runner_for(terms, optimize=False)) if terms else None
        except TargetError:
            return None

    def _in_float64(self, feeds: Arrays) -> list[np.ndarray]:
        assert self._reference is not None
        return list(self._reference({name: feeds[name] for name in self._reference.inputs}).values())

    def _reference_is_finite(self, feeds: Arrays) -> bool:
        with contextlib.suppress(RunError), np.errstate(all="ignore"):
            values = self._in_float64(feeds) if self._reference is not None else [np.array(np.nan)]
            return all(np.isfinite(value.astype(np.float32)).all() for value in values)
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
            block = slice(start := found.index[0] // 16 * 16, start + 16)
            for part in (found.index, block):
                if attempt({name: np.asarray(value[part]) for name, value in feeds.items()}):
                    break
        for name in list(feeds):
            if feeds[name].dtype.kind in "fc":
                with np.errstate(all="ignore"):
                    rounder = [np.asarray(np.round(feeds[name], digits)) for digits in (0, 1)]
                if np.isfinite(rounder[1]).all():
                    any(attempt(feeds | {name: value}) for value in rounder)
        return feeds, found


def _finite(result: Result) -> Comparison:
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
    if not all(op.dtypes[0].is_floating for op in ops if op.type == "Placeholder"):  # type: ignore[index, union-attr]
        return False  # one division by zero would fail the whole run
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
