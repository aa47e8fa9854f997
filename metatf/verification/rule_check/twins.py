"""Tells rounding from a real difference, by running both graphs again in a wider dtype."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from metatf.errors import RunError, TargetError
from metatf.meta.terms.core import Tensor
from metatf.running import Runner, runner_for
from metatf.running.arrays import Arrays
from metatf.running.traces import results_of
from metatf.verification import comparison
from metatf.verification.comparison import wide
from metatf.verification.pairing import Result
from metatf.verification.rule_check import variants
from metatf.verification.rule_check.cases import Case

_DRAWS = 4
_LOST_ULPS = 256
"""How many units in the last place of 1 an equal form of a real number may lose to cancellation."""


class Twins(contextlib.ExitStack):
    """The copies of a case's two graphs in a wider dtype."""

    def __init__(self, case: Case, dtype: tf.DType) -> None:
        super().__init__()
        self._case, self._dtype = case, dtype

    @functools.cached_property
    def _before(self) -> Runner | None:
        return self._runner(self._case.terms)

    @functools.cached_property
    def _after(self) -> Runner | None:
        return self._runner(self._new_terms())

    @functools.cached_property
    def _with_other_constants(self) -> list[Runner | None]:
        rng = np.random.default_rng(0)
        return [self._runner(self._new_terms(), rng) for _ in range(_DRAWS)]

    def _new_terms(self) -> list[Tensor]:
        after = self._case.after
        return tf.nest.flatten(after if self._case.shapes else results_of(after))

    def _runner(
        self, terms: Sequence[Tensor] | None, rng: np.random.Generator | None = None
    ) -> Runner | None:
        widened = terms and variants.widened_to(self._dtype, terms, rng)
        try:
            return self.enter_context(runner_for(widened, optimize=False)) if widened else None
        except TargetError:
            return None

    def exact(self, result: Result, feeds: Arrays) -> np.ndarray:
        """What the original gives for `result` in its copy. It raises `RunError` if there is no telling."""
        return _value(self._before, result, feeds)

    def rounding(self, result: Result, feeds: Arrays, rtol: float, atol: float) -> np.ndarray | float:
        """How much of the difference in each element of `result` is due to rounding.

        That is the original's own error, which is no fault of the rule, and a little of the new graph's.
        Where the copies disagree as well, the difference is not one of rounding, and nothing is excused.
        It raises as `exact` does.
        """
        truth = wide(self.exact(result, feeds))
        before, after = wide(result.before), wide(np.asarray(result.after))
        rewritten, others = after, []
        with contextlib.suppress(RunError):
            rewritten = wide(_value(self._after, result, feeds))
            others = [wide(_value(each, result, feeds)) for each in self._with_other_constants]
        if not before.shape == truth.shape == rewritten.shape:
            return 0.0
        most = _LOST_ULPS * comparison.epsilon(result.before)
        with np.errstate(all="ignore"):
            # A rule folds constants in their own dtype, which is rounding that the copy has too.
            folding = np.max([_distance(each, rewritten) for each in (rewritten, *others)], axis=0)
            theirs = np.minimum(_distance(after, rewritten) + folding, most)
            persists = np.abs(rewritten - truth) > atol + rtol * np.abs(truth) + most
            return np.where(persists, 0.0, 2 * _distance(before, truth) + theirs)


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.abs(a - b), posinf=0)


def _value(runner: Runner | None, result: Result, feeds: Arrays) -> np.ndarray:
    if runner is None or result.position is None or not runner.inputs.keys() <= feeds.keys():
        raise RunError("It has no copy in a wider dtype.")
    feeds = {name: feeds[name] for name in runner.inputs}
    name, value = list(runner(feeds).items())[result.position]
    if result.source is None:
        return value
    return runner.gradients(feeds).get((name, result.source), np.zeros(result.before.shape))
