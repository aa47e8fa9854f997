"""Constant scales and shifts after a layer, which is what a frozen batch norm is."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from metatf.extend import Tensor, TensorTerm, value_of
from metatf.guards import is_float, is_unshared
from metatf.meta import mt, var
from metatf.patterns import any_of, bind, const
from metatf.rewriting import Match
from metatf.rules.definitions import equation, matrix_product
from metatf.rules.linear_layers import linear, x
from metatf.rules.weight_folding import ScaleShift, aligned, along_channels, folded_into_layer

b, c, d, output = map(var, ["b", "c", "d", "output"])
gamma, beta, mean, variance, epsilon = map(var, ["gamma", "beta", "mean", "variance", "epsilon"])


def biased(source: TensorTerm, bias: TensorTerm) -> Tensor:
    return mt.bias_add(source, bias, data_format=var())


def batch_norm(source: TensorTerm) -> Tensor:
    """The pattern for a batch norm with frozen statistics."""
    statistics = map(const, (gamma, beta, mean, variance))
    free = {"exponential_avg_factor": var(), "data_format": var()}
    return mt.fused_batch_norm_v3(source, *statistics, epsilon=epsilon, is_training=False, **free)[0]


def from_statistics(m: Match, norm: Tensor) -> ScaleShift | None:
    """The scale and shift that a matched `batch_norm` amounts to."""
    parts = [along_channels(m[part], norm.op) for part in (gamma, beta, mean, variance)]
    if any(part is None for part in parts):
        return None
    scale, shift, centre, spread = parts
    if not (spread + m[epsilon] > 0).all():
        return None
    with np.errstate(all="ignore"):
        scale = scale / np.sqrt(spread + m[epsilon])
        return ScaleShift(scale, shift - centre * scale)


def from_computed(m: Match) -> ScaleShift | None:
    """The scale `c` and the shift `d`, if constants give them."""
    parts = [value_of(m[part]) for part in (c, d)]
    parts = [None if part is None else aligned(part, m[output]) for part in parts]
    return None if any(part is None for part in parts) else ScaleShift(*parts)


def applied_by_root(m: Match) -> ScaleShift | None:
    """What the root does to `output`."""
    op = m.root.op
    if gamma in m:
        return from_statistics(m, m.root)
    if d in m:
        return from_computed(m)
    constant = along_channels(m[c], op) if op.type.startswith("BiasAdd") else aligned(m[c], m[output])
    if constant is None or not np.isfinite(constant).all():
        return None
    if op.type == "Mul":
        return ScaleShift(scale=constant)
    if op.type == "RealDiv":
        return ScaleShift(scale=1 / constant) if constant.all() else None
    return ScaleShift(shift=-constant if op.type == "Sub" else constant)


def folded(m: Match) -> Tensor | None:
    return folded_into_layer(m, m[output], applied_by_root(m))


def as_a_bias(m: Match) -> Tensor | None:
    result = folded(m)
    return result if result is not None and result.op.type == "BiasAdd" else None


LAYER = linear(x)
BIASED_LAYER = biased(LAYER, const(b))
OUTPUT = bind(output, any_of(BIASED_LAYER, LAYER))

fold_scale = equation(any_of(OUTPUT * const(c), OUTPUT / const(c)), folded, when=is_float, name="fold_scale")
"""`(conv(x, w) + b) * c` → `conv(x, w * c) + b * c`. Grappler does not do this for a depthwise
convolution, or behind a bias."""

fold_shift = equation(
    any_of(OUTPUT + const(c), OUTPUT - const(c)), as_a_bias, when=is_float, name="fold_shift"
)
"""`(conv(x, w) + b) + c` → `bias_add(conv(x, w), b + c)`. TensorFlow fuses a `BiasAdd`, and the activation
after it, into the layer's kernel."""

merge_biases = equation(
    biased(bind(output, BIASED_LAYER), const(c)), folded, when=is_float, name="merge_biases"
)
"""`bias_add(bias_add(conv(x, w), b), c)` → `bias_add(conv(x, w), b + c)`. Only one bias is fused."""

fold_batch_norm = equation(batch_norm(OUTPUT), folded, when=is_float, name="fold_batch_norm")
"""`fused_batch_norm(conv(x, w), ...)` → `bias_add(conv(x, w * scale), shift)`. With frozen statistics it is
a scale and a shift."""


fold_written_norm = equation(
    bind(output, any_of(LAYER, biased(LAYER, b), LAYER + b)) * c + d,
    as_a_bias,
    when=is_float,
    pays=is_unshared,
    first=True,
    examples=[
        (lambda t: t @ tf.constant([[1.0, 2], [3, 4]]) * tf.sqrt([2.0, 3]) + [4, 5], tf.TensorSpec([3, 2]))
    ],
    name="fold_written_norm",
)
"""`conv(x, w) * c + d` → `bias_add(conv(x, w * c), d)`, where constants give `c` and `d`. Keras writes a
batch norm so, and one step takes less time than folding each of its ops."""

y = var("y")

MOVED = bind(
    output,
    any_of(
        mt.squeeze(any_of(LAYER, y), axis=var()),
        mt.reshape(y, var()),
        mt.expanddims(y, var()),
        mt.transpose(y, var()),
        mt.BatchToSpaceND(y, var(), var()),
    ),
)

fold_past_reshape = equation(
    any_of(
        *(MOVED * const(c), MOVED / const(c), MOVED + const(c), MOVED - const(c)),
        *(biased(MOVED, const(c)), batch_norm(MOVED)),
    ),
    folded,
    when=is_float,
    name="fold_past_reshape",
)
"""`reshape(conv(x, w)) * c + b` → `reshape(conv(x, w * c) + b)`, past transposes too. A 1D convolution ends
in a squeeze, a dilated one in `BatchToSpaceND`, and a dense layer over a sequence in a reshape."""

z = var("z")

FURTHER_ON = bind(
    output,
    any_of(
        mt.relu(any_of(LAYER, y)),
        matrix_product(y, z),
        mt.Einsum([y, z], equation=var()),
        mt.Einsum([y, z], equation=var()) + const(),
    ),
)

fold_distant_scale = equation(
    any_of(FURTHER_ON * const(c), FURTHER_ON / const(c)), folded, when=is_float, name="fold_distant_scale"
)
"""`((x @ w) @ k) * c`, `relu(x @ w) * c` → the same with `w * c`. Attention scales its scores, which are many
more than the weights of its queries."""
