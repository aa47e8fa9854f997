"""Constant scales and shifts after a layer, which is what a frozen batch norm is."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from metatf.meta import mt, var
from metatf.patterns import any_of, bind, const
from metatf.rewriting import Match, Rule
from metatf.rules.guards import cautious, saves_work
from metatf.rules.layers import BIASED_LAYER, LAYER, Layer, b, layer, x

c, gamma, beta, mean, variance = map(var, ["c", "gamma", "beta", "mean", "variance"])
epsilon, data_format = var("epsilon"), var("data_format")
reshaped, shape, axes = var("reshaped"), var("shape"), var("axes")

OUTPUT = any_of(BIASED_LAYER, LAYER)


def bias_of(m: Match, found: Layer) -> np.ndarray | None:
    """The bias that the layer has so far; `None` if it is along another axis than the channels."""
    if b not in m:
        return np.zeros(found.channels[1])
    is_first = m["bias_format"] == "NCHW"
    return m[b].astype(np.float64) if is_first == found.channels_first else None


def absorbed(m: Match, scale: np.ndarray | None, shift: np.ndarray | None) -> Any:
    """`(layer + bias) * scale + shift` as a layer and a bias. What is `None` is not there."""
    found = Layer.of(m)
    bias = bias_of(m, found) if found.takes_a_bias else None
    weights = None if scale is None else found.scaled(scale, outputs=True)
    if bias is None or (scale is not None and weights is None):
        return None
    result = m[layer] if scale is None else found.over(m[x], weights)
    if shift is None and b not in m:
        return result
    return found.plus(result, bias * (1 if scale is None else scale) + (0 if shift is None else shift))


def with_scale(m: Match) -> Any:
    scale = Layer.of(m).per_output(m[c])
    if scale is None or not np.isfinite(scale).all():
        return None
    if m.root.op.type == "Mul":
        return absorbed(m, scale, None)
    return absorbed(m, 1 / scale, None) if scale.all() else None


fold_scale = Rule(
    any_of(OUTPUT * const(c), OUTPUT / const(c)), with_scale, when=saves_work, name="fold_scale"
)
"""`(conv(x, w) + b) * c` → `conv(x, w * c) + b * c`. Grappler does not do this for a depthwise
convolution, or behind a bias."""


def with_shift(m: Match) -> Any:
    shift = Layer.of(m).per_output(m[c])
    return None if shift is None else absorbed(m, None, -shift if m.root.op.type == "Sub" else shift)


fold_shift = Rule(
    any_of(OUTPUT + const(c), OUTPUT - const(c)), with_shift, when=saves_work, name="fold_shift"
)
"""`(conv(x, w) + b) + c` → `bias_add(conv(x, w), b + c)`. TensorFlow fuses a `BiasAdd`, and the activation
after it, into the layer's kernel."""


def is_along_channels(m: Match) -> bool:
    return bool(m[data_format].startswith("NC") == Layer.of(m).channels_first)


merge_biases = Rule(
    mt.bias_add(BIASED_LAYER, const(c), data_format=data_format),
    lambda m: absorbed(m, None, m[c].astype(np.float64)),
    when=lambda m: saves_work(m) and is_along_channels(m),
    name="merge_biases",
)
"""`bias_add(bias_add(conv(x, w), b), c)` → `bias_add(conv(x, w), b + c)`. Only one bias is fused."""


def with_statistics(m: Match) -> Any:
    scale, shift, centre, spread = (m[v].astype(np.float64) for v in (gamma, beta, mean, variance))
    spread = spread + m[epsilon]
    wanted = (Layer.of(m).channels[1],)
    if any(part.shape != wanted for part in (scale, shift, centre, spread)) or not (spread > 0).all():
        return None
    scale = scale / np.sqrt(spread)
    return absorbed(m, scale, shift - centre * scale)


fold_batch_norm = Rule(
    mt.fused_batch_norm_v3(
        OUTPUT,
        *map(const, (gamma, beta, mean, variance)),
        epsilon=epsilon,
        exponential_avg_factor=var(),
        data_format=data_format,
        is_training=False,
    )[0],
    with_statistics,
    when=lambda m: saves_work(m) and is_along_channels(m),
    name="fold_batch_norm",
)
"""`fused_batch_norm(conv(x, w), ...)` → `bias_add(conv(x, w * scale), shift)`. With frozen statistics it is
a scale and a shift."""


def before_the_reshape(m: Match) -> Any:
    """The root's op on the layer's own output. The channels must be the last axis of both."""
    found, dims = Layer.of(m), m[reshaped].shape.dims
    if found.channels_first or not dims or dims[-1] != found.channels[1] or m[c].ndim > len(dims):
        return None
    constant = found.per_output(m[c].ravel()) if m[c].size == math.prod(m[c].shape[-1:]) else None
    if constant is None:
        return None
    moved = absorbed(m, constant, None) if m.root.op.type == "Mul" else absorbed(m, None, constant)
    if moved is None:
        return None
    return mt.reshape(moved, shape) if shape in m else mt.squeeze(moved, axis=m[axes])


RESHAPED = bind(reshaped, any_of(mt.squeeze(OUTPUT, axis=axes), mt.reshape(OUTPUT, shape)))

fold_past_reshape = Rule(
    any_of(RESHAPED * const(c), RESHAPED + const(c), mt.bias_add(RESHAPED, const(c))),
    before_the_reshape,
    when=saves_work,
    name="fold_past_reshape",
)
"""`reshape(conv(x, w)) * c + b` → `reshape(conv(x, w * c) + b)`. A 1D convolution ends in a squeeze, and a
dense layer over a sequence in a reshape."""

RULES = cautious(fold_scale, fold_shift, merge_biases, fold_batch_norm, fold_past_reshape)
