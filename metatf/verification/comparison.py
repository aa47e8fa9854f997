"""Compares two arrays: within a given tolerance, and with `nan` and `inf` in the same places."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import tensorflow as tf

from metatf.errors import printable
from metatf.meta.terms import array_text
from metatf.running import Arrays

_RTOL = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 1e-4, "float64": 1e-9}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How one output compares, told by its worst element."""

    name: str
    excess: float
    """The error as a multiple of what is allowed. Above 1, the two differ."""
    error: float = 0.0
    index: tuple[int, ...] = ()
    before: np.generic | bytes | None = None
    after: np.generic | bytes | None = None
    compared: int = 0
    """How many elements were compared."""
    differing: int = 0
    problem: str | None = None
    """Why there was nothing to compare element by element, such as a changed shape."""

    @property
    def ok(self) -> bool:
        return self.excess <= 1

    def __str__(self) -> str:
        return printable(self._text())

    def _text(self) -> str:
        if self.problem:
            return f"{self.name}: {self.problem}"
        if not self.excess:
            return f"{self.name}: equal"
        place = f" at {list(self.index)}" if self.index else ""
        text = f"{self.name}{place}: {self.before!s} before, {self.after!s} after"
        if self.compared > 1 and not self.ok:
            text += f" ({self.differing:,} of {self.compared:,} values differ)"
        return text


def failure(name: str, problem: str) -> Comparison:
    return Comparison(name, math.inf, math.inf, problem=problem)


class Unchecked(Comparison):
    """Something that could not be compared, and so is not vouched for."""


def unchecked(name: str, reason: str) -> Unchecked:
    """`reason` follows the word "as"."""
    return Unchecked(name, math.inf, math.inf, problem=f"it was not compared, as {reason.rstrip('.')}")


class Doubt(Comparison):
    """A finding that does not fail the comparison. `problem` states it."""


def is_inexact(array: np.ndarray) -> bool:
    return array.dtype.kind in "fc" or array.dtype.name == "bfloat16"


def is_finite(array: np.ndarray) -> bool:
    return not is_inexact(array) or bool(np.isfinite(array).all())


def never_finite(runs: Sequence[Arrays]) -> list[str]:
    """The names of the results that have no finite element in any run."""
    names = dict.fromkeys(name for run in runs for name, v in run.items() if is_inexact(v) and v.size)
    return [name for name in names if not any(np.isfinite(run[name]).any() for run in runs if name in run)]


def default_rtol(array: np.ndarray) -> float:
    """The relative tolerance for an inexact array's dtype."""
    return _RTOL[tf.as_dtype(array.dtype).real_dtype.name]


def epsilon(array: np.ndarray) -> float:
    return float(ml_dtypes.finfo(array.dtype).eps)


def wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def magnitudes(array: np.ndarray) -> np.ndarray:
    """The absolute values in float64, with 0 for those that are not finite."""
    return np.nan_to_num(np.abs(wide(array)), posinf=0)


def typical_size(array: np.ndarray) -> float:
    """The median of the magnitudes that are not 0, which one huge element cannot inflate."""
    sizes = magnitudes(array)
    return float(np.quantile(sizes[sizes > 0], 0.5, method="lower")) if sizes.any() else 0.0


def compare(
    name: str,
    before: np.ndarray,
    after: np.ndarray,
    allowed: np.ndarray | float,
    where: np.ndarray | bool = True,
) -> Comparison:
    """Compare the elements that `where` picks. Those of an inexact dtype may differ by `allowed`."""
    if before.dtype != after.dtype:
        return failure(name, f"{before.dtype.name} before, {after.dtype.name} after")
    if before.shape != after.shape:
        return failure(name, f"shape {list(before.shape)} before, {list(after.shape)} after")
    where = np.broadcast_to(where, before.shape)
    if not where.any():
        return Comparison(name, 0.0)
    if np.array_equal(before, after):  # The common case, which needs no arithmetic.
        first = (0,) * before.ndim
        return Comparison(name, 0.0, 0.0, first, before[first], after[first], int(np.count_nonzero(where)))
    with np.errstate(all="ignore"):
        if is_inexact(before):
            a, b = wide(before), wide(after)
            same = (a == b) | (np.isnan(a) & np.isnan(b))
            error = np.where(np.isfinite(a) & np.isfinite(b), np.abs(a - b), np.inf)
            excess = np.where(np.isfinite(error), error / allowed, np.inf)
        else:
            same = before == after
            error = np.abs(wide(before) - wide(after)) if before.dtype.kind in "iu" else np.ones(before.shape)
            excess = np.full(before.shape, np.inf)
    excess, error = (np.where(same | ~where, 0.0, values) for values in (excess, error))
    ranking = np.where(excess == excess.max(), error, -1.0)
    index = tuple(map(int, np.unravel_index(np.argmax(ranking), before.shape)))
    counts = int(where.sum()), int((excess > 1).sum())
    return Comparison(
        name, float(excess[index]), float(error[index]), index, before[index], after[index], *counts
    )


def shown(value: np.ndarray) -> str:
    """An array on one line, with its dtype and shape."""
    return f"{tf.as_dtype(value.dtype).name}{list(value.shape) or ''} {array_text(value)}"
