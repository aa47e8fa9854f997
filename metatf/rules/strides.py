"""Pixels that a strided 1x1 convolution never reads, and that the layers before it need not compute."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from metatf.extend import Convolution, Tensor, TensorTerm
from metatf.guards import guard, is_float, is_unshared
from metatf.meta import mt, var
from metatf.patterns import bind
from metatf.rewriting import Decline, Match, rule
from metatf.rules.definitions import applied, example
from metatf.rules.laws.building import known, operand_axes
from metatf.rules.linear_layers import LinearLayer, convolution, x
from metatf.rules.padding import takes_explicit_padding

y, source, convolved, strides = map(var, ["y", "source", "convolved", "strides"])

ONES = (1, 1, 1, 1)
PLAIN_2D = Convolution.where(spatial_rank=2, is_depthwise=False)


def sampled(image: TensorTerm, steps: Sequence[int] | TensorTerm = strides) -> Tensor:
    """`image[:, ::s, ::t]`. Pooling over one pixel is ten times as fast as slicing."""
    return mt.avg_pool(image, ksize=ONES, strides=steps, padding="VALID")


def is_pointwise(layer: LinearLayer) -> bool:
    return layer.weights.shape[:2] == (1, 1) and layer.family.padding != "EXPLICIT"


BLOCK = bind(source, mt.relu(x + y))


@rule(tuple(convolution(BLOCK, PLAIN_2D, var()) for _ in range(2)), when=is_float, same_gradient=True)
def share_stride(m: Match) -> tuple[Tensor, ...] | None:
    """Two strided 1x1 convolutions of `x` → two plain ones of `x[:, ::2, ::2]`. Where a residual network
    halves its image, this lets the next rules move the stride into the block before."""
    layers = [layer for layer in map(LinearLayer.at, m.roots) if layer is not None]
    if len(layers) < 2 or any(not is_pointwise(it) or it.family.channels_first for it in layers):
        return None
    first, second = (layer.family.strides for layer in layers)
    if first != second or first == ONES:
        return None
    image = sampled(m[source], first)
    return tuple(layer.over(image, strides=ONES) for layer in layers)


@guard
def skips_only_pixels(m: Match) -> bool:
    return bool(m[strides][0] == m[strides][3] == 1 and max(m[strides]) > 1)


@rule(
    sampled(x),
    when=is_float & skips_only_pixels,
    pays=lambda m: not m.is_shared(x),
    same_gradient=True,
    examples=[example(lambda t, u: tf.nn.avg_pool2d(tf.nn.relu(t + u), 1, 2, "VALID"), (2, 5, 4, 3), (3,))],
)
def stride_earlier(m: Match) -> Tensor | None:
    """`relu(x + y)[:, ::2, ::2]` → `relu(x[:, ::2, ::2] + y[:, ::2, ::2])`, and so for any op that works
    pixel by pixel. No one reads the rest."""
    op, operands = m[x].op, []
    if not m.is_pure(op) or op.control_inputs:
        return None
    for operand, *axes in zip(op.flat, *(known(operand_axes(m[x], axis)) for axis in (1, 2)), strict=True):
        if axes == [None, None]:
            operands.append(operand)
        elif axes == [1, 2] and operand.shape.rank == 4 and operand.dtype == m.root.dtype:
            operands.append(sampled(operand, m[strides]))
        else:
            raise Decline("an operand varies from pixel to pixel, but is not an image that can be pooled")
    return applied(op, operands)


UNSTRIDED = convolution(x, PLAIN_2D, strides=ONES, padding=var(), explicit_paddings=var())


@rule(
    sampled(bind(convolved, UNSTRIDED)),
    when=is_float & skips_only_pixels,
    pays=is_unshared,
    same_gradient=True,
)
def stride_into_layer(m: Match) -> Tensor | None:
    """`conv(x, w)[:, ::2, ::2]` → `conv(x, w, strides=2)`. It is a quarter of the work."""
    layer = LinearLayer.at(m[convolved])
    if layer is None:
        return None
    if is_pointwise(layer):
        return layer.over(sampled(m[x], m[strides]))
    if layer.family.padding != "SAME":
        return layer.over(m[x], strides=m[strides])
    if not takes_explicit_padding(layer.family):
        return None
    # What SAME adds depends on the stride, so the padding is spelt out as it was.
    pads = [pad for size in layer.weights.shape[:2] for pad in ((size - 1) // 2, size // 2)]
    return layer.over(m[x], strides=m[strides], padding="EXPLICIT", explicit_paddings=(0, 0, *pads, 0, 0))
