"""Activations, in the place and the spelling in which TensorFlow fuses them into a layer's kernel."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from metatf.extend import Tensor, TensorTerm, identity_of, rebuilt
from metatf.guards import No, guard, has_dtype, is_float
from metatf.meta import mt, var
from metatf.patterns import any_of, approx, bind, const
from metatf.rewriting import Match, rule
from metatf.rules.definitions import equation
from metatf.rules.rounding import tolerable_ratio

x, h, dense, product, w, b, attrs = map(var, ["x", "h", "dense", "product", "w", "b", "attrs"])

HALF_ROOT = math.sqrt(0.5)

DENSE = bind(dense, mt.bias_add(mt.matmul(x, const(), attrs=var()), const()))


def erfc_gelu(first: TensorTerm, t: TensorTerm) -> Tensor:
    """The pattern for `tf.nn.gelu(t)`. `first` stands where `t` first occurs, and binds it."""
    return (0.5 * first) * mt.erfc(-t * approx(HALF_ROOT))


def activation(first: TensorTerm, t: TensorTerm) -> TensorTerm:
    """The pattern for an activation that a dense layer's kernel can apply."""
    erf_gelu = (0.5 * first) * (1 + mt.erf(any_of(t * approx(HALF_ROOT), t / approx(1 / HALF_ROOT))))
    return any_of(mt.relu(first), mt.relu6(first), mt.elu(first), erfc_gelu(first, t), erf_gelu)


@guard
def is_the_only_use(m: Match) -> bool:
    """Nothing outside the match needs the layer's output before the activation."""
    reads = [identity_of(operand) for op in m.ops for operand in op.flat]
    return all(len(m.users(tensor)) <= reads.count(identity_of(tensor)) for tensor in (m[h], m[dense]))


@rule(
    activation(bind(h, mt.reshape(DENSE, var())), h), when=is_float, pays=is_the_only_use, same_gradient=True
)
def activation_earlier(m: Match) -> Tensor:
    """`gelu(reshape(x @ w + b))` → `reshape(gelu(x @ w + b))`, and so for `relu`, `relu6` and `elu`. A dense
    layer over a sequence ends in a reshape, which keeps its activation from being fused."""
    (activated,) = rebuilt([m.root], [(m[h], m[dense])], keep_shapes=False)
    return mt.reshape(activated, m[h].op.flat[1])


@guard
def bias_hides_the_error(m: Match) -> bool | No:
    """Far below 0, `1 + erf` is off by the rounding of 1. The next layer's bias must outweigh that error."""
    weights, sizes = m[w], np.abs(m[b])
    summed = 1 if m[product].op.node_def.attr["transpose_b"] else 0
    gains, ratio = np.linalg.norm(weights, axis=summed), tolerable_ratio(weights.dtype)
    is_hidden = sizes.size and sizes.all() and (gains <= ratio * np.maximum(sizes, np.median(sizes))).all()
    return bool(is_hidden) or No("the next layer's bias is too small to hide the error in the GELU's tail")


fusable_gelu = equation(
    mt.bias_add(bind(product, mt.matmul(erfc_gelu(DENSE, dense), const(w), attrs=attrs)), const(b)),
    mt.bias_add(mt.matmul((0.5 * dense) * (1 + mt.erf(dense * HALF_ROOT)), w, attrs=attrs), b),
    when=has_dtype(dense, tf.float32) & bias_hides_the_error,
    pays=lambda m: not m.is_shared(product),
    name="fusable_gelu",
)
"""`0.5 * h * erfc(-h / √2)` → `0.5 * h * (1 + erf(h / √2))`, between two dense layers. Only that spelling is
always fused by oneDNN, and the next layer's bias outweighs the digits that it loses far below 0."""
