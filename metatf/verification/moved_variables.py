"""Gives other values to the variables that two programs share, since a bias of zeros hides its sign."""

from __future__ import annotations

import functools
import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from metatf.ops.families import Family
from metatf.running import Run, Runner
from metatf.verification.comparison import wide
from metatf.verification.inputs import thresholds
from metatf.verification.pairing import Pair
from metatf.verification.standards import Kind, Standard
from metatf.verification.values import can_hold

Checksums = Mapping[str, tuple[str, tuple[int, ...], int]]

_NEED_POSITIVE_VALUES = Family.where(needs_positive=True)
_MOST_THRESHOLDS = 3


def checksums(runner: Runner) -> Checksums:
    """The dtype, shape and checksum of each variable of numbers or truth values."""
    values = runner.variable_values().items()
    return {name: (v.dtype.name, v.shape, zlib.crc32(v.tobytes())) for name, v in values if v.dtype != object}


def moves(pair: Pair, ours: Checksums, standard: Standard) -> Iterator[tuple[Kind, dict[str, Callable]]]:
    """Ways to move the shared variables: the kind of trial, and a function of each one's present value."""
    shared = _shared(pair, ours)
    floats = [name for name in shared if ours[name][0].startswith(("float", "bfloat", "complex"))]
    ways: list[tuple[Kind, list[str], Callable[..., np.ndarray]]] = [
        (Kind.STATE, floats, functools.partial(_near, is_signed=standard.allows(-1))),
        (Kind.STATE, floats, functools.partial(_near, is_signed=False)),
        (Kind.STATE, [name for name in shared if name not in floats], _next),
    ]
    if floats and not standard.is_for_rules:
        keeps_positive = any(op.type in _NEED_POSITIVE_VALUES for op in pair.before.ops)
        ways.append((Kind.OVERFLOW, floats, functools.partial(_negated, keeps_positive=keeps_positive)))
    for kind, names, move in ways:
        if names:
            yield kind, {name: functools.partial(move, _seed(pair.before, name)) for name in names}
    # Move scalars to and past the graphs' thresholds, as a schedule changes when a step counter gets there.
    scalars = [name for name in shared if ours[name][1] == () and not standard.is_for_rules]
    numbers = thresholds([*pair.before.ops, *pair.after.ops]) if scalars else []
    for number in [n for n in numbers if not isinstance(n, bytes) and n > 1][:_MOST_THRESHOLDS]:
        for value in number, 2 * number:
            if names := [name for name in scalars if can_hold(tf.as_dtype(ours[name][0]), value)]:
                yield Kind.OVERFLOW, dict.fromkeys(names, functools.partial(np.full_like, fill_value=value))


def were_moved(run: Run) -> bool:
    return any(map(callable, run.overrides.values()))


def described(run: Run) -> str:
    """For a report: how the variables were set for a run, if they were."""
    if were_moved(run):
        return "with the shared variables moved from their present values"
    return "in a second call, on the state that a first one left" if run.overrides else ""


def _shared(pair: Pair, ours: Checksums) -> list[str]:
    """The first program's variables that are also the second's: the same object, or stored under one name."""
    before, after = pair.before, pair.after
    theirs = checksums(after) if ours else {}
    origins = {after.origins.get(name) for name in theirs}
    if very_same := [name for name in ours if name in before.homes and before.origins[name] in origins]:
        return very_same
    # Two live models have weights of their own, and so do two files whose values differ.
    if None in (*before.homes.values(), *after.homes.values()) or pair.separate_variables:
        return []
    if any(ours[name] != theirs[name] for name in ours.keys() & theirs.keys()):
        return []
    return [name for name in ours if name in theirs or name in after.spare_variables]


def _seed(runner: Runner, name: str) -> int:
    # A loaded object's variables may all have one name, and are then numbered in an order that edits change.
    return zlib.crc32((name if name in runner.origins else re.sub(r"_\d+$", "", name)).encode())


def _near(seed: int, value: np.ndarray, is_signed: bool) -> np.ndarray:
    """Each element within a quarter of what it was; and in place of zeros, what a fresh layer would have."""
    rng = np.random.default_rng(seed)
    draws = rng.random(value.shape, np.float32)
    with np.errstate(over="ignore"):
        moved = np.asarray(value * (0.75 + draws / 2), value.dtype)
    if (zeros := value == 0).any():
        signs = rng.integers(0, 2, value.shape, np.int8) * 2 - 1 if is_signed else 1
        fresh = signs * (0.1 + 0.3 * draws) / math.sqrt(max(math.prod(value.shape[:-1]), 1))
        np.copyto(moved, fresh, "unsafe", zeros)
    return moved


def _negated(seed: int, value: np.ndarray, keeps_positive: bool) -> np.ndarray:
    """`_near`, with the other sign. With `keeps_positive`, what may be a variance stays as it is."""
    if keeps_positive and (wide(value).real >= 0).all():
        return value
    return np.asarray(-_near(seed, value, is_signed=True))


def _next(seed: int, value: np.ndarray) -> np.ndarray:
    """The other truth value, or a later count."""
    return np.asarray(~value if value.dtype == bool else np.add(value, 1 + seed % 3, dtype=value.dtype))
