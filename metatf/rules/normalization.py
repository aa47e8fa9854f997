"""Constant scales and shifts before a layer, which is how a network normalizes its input."""

from __future__ import annotations

from typing import Any

import numpy as np

from metatf.meta import mt, var
from metatf.patterns import any_of, const
from metatf.rewriting import Match, Rule
from metatf.rules.guards import cautious, saves_work
from metatf.rules.layers import Layer, linear, x

factor, divisor, plus, minus = var("factor"), var("divisor"), var("plus"), var("minus")

SCALED = any_of(x * const(factor), x / const(divisor))


def per_input(m: Match, constant: np.ndarray) -> np.ndarray | None:
    """What a constant broadcasts to each input channel, if it leaves the shape of `x` alone."""
    found = Layer.of(m)
    if found.attr.get("transpose_a") or found.attr.get("adj_x"):
        return None
    return found.per_channel(constant, found.channels[0]) if found.reads_all_channels(m[x]) else None


def input_scale(m: Match) -> np.ndarray | None:
    scale = per_input(m, m[factor] if factor in m else m[divisor])
    if scale is None or not (np.isfinite(scale).all() and scale.all()):
        return None
    return scale if factor in m else 1 / scale


def with_input_scale(m: Match) -> Any:
    found, scale = Layer.of(m), input_scale(m)
    weights = None if scale is None else found.scaled(scale, outputs=False)
    return None if weights is None else found.over(m[x], weights)


fold_input_scale = Rule(linear(SCALED), with_input_scale, when=saves_work, name="fold_input_scale")
"""`conv(x * c, w)` → `conv(x, w * c)`. It saves a pass over the image."""


def with_the_shift_first(m: Match) -> Any:
    found, scale = Layer.of(m), input_scale(m)
    shift = per_input(m, m[plus] if plus in m else m[minus])
    if scale is None or shift is None:
        return None
    weights, moved = found.scaled(scale, outputs=False), found.rounded(shift / scale)
    if weights is None or moved is None:
        return None
    if found.channels_first:
        moved = moved.reshape([-1] + [1] * (found.weights.ndim - 2))
    elif (moved == moved[:1]).all():
        moved = moved[:1]  # one number broadcasts faster than a few
    return found.over(m[x] + mt(moved) if plus in m else m[x] - mt(moved), weights)


fold_shifted_scale = Rule(
    linear(any_of(SCALED + const(plus), SCALED - const(minus))),
    with_the_shift_first,
    when=saves_work,
    name="fold_shifted_scale",
)
"""`conv(x * c + d, w)` → `conv(x + d / c, w * c)`. The shift stays, since padding must not be shifted."""

RULES = cautious(fold_input_scale, fold_shifted_scale)
