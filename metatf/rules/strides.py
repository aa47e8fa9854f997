"""Pixels that a strided 1x1 convolution never reads, and that the layers before it need not compute."""

from __future__ import annotations

from collections.abc import Sequence

from metatf.extend import Tensor
from metatf.guards import guard, has_shape, is_float, is_unshared
from metatf.meta import mt, var
from metatf.meta.terms.types import TensorTerm, Var
from metatf.patterns import any_of, bind, const
from metatf.rewriting import Match
from metatf.rules.conditions import equation
from metatf.rules.layers import Layer, x
from metatf.rules.padding import takes_explicit_padding

y, b, source, convolved, strides = map(var, ["y", "b", "source", "convolved", "strides"])

ONES = (1, 1, 1, 1)


def sampled(image: TensorTerm, steps: Sequence[int] | Var = strides) -> Tensor:
    """Every so many pixels. Pooling over one pixel is ten times as fast as `StridedSlice`."""
    return mt.avg_pool(image, ksize=ONES, strides=steps, padding="VALID")


def is_pointwise(layer: Layer) -> bool:
    return layer.weights.shape[:2] == (1, 1) and layer.attr["padding"] != "EXPLICIT"


def after_sampling(m: Match) -> tuple[Tensor, ...] | None:
    layers = [layer for layer in map(Layer.at, m.roots) if layer is not None]
    if len(layers) < 2 or not all(is_pointwise(layer) and not layer.channels_first for layer in layers):
        return None
    first, second = (tuple(layer.attr["strides"]) for layer in layers)
    if first != second or first == ONES:
        return None
    image = sampled(m[source], first)
    return tuple(layer.over(image, strides=ONES) for layer in layers)


BLOCK = bind(source, mt.relu(x + y))

share_stride = equation(
    (mt.conv2d(BLOCK, const(), attrs=var()), mt.conv2d(BLOCK, const(), attrs=var())),
    after_sampling,
    when=is_float,
    name="share_stride",
)
"""Two strided 1x1 convolutions of `x` → two plain ones of `x[:, ::2, ::2]`. Where a residual network halves
its image, this lets the next rules move the stride into the block before."""


@guard
def has_one_image(m: Match) -> bool:
    return y not in m


has_equal_images = has_shape(x, [None, "H", "W", "C"]) & has_shape(y, [None, "H", "W", "C"])


def before_the_op(m: Match) -> Tensor:
    if y in m:
        return sampled(x) + sampled(y)
    if b in m:
        return mt.bias_add(sampled(x), b)
    return getattr(mt, m.root.op.flat[0].op.type)(sampled(x))


stride_earlier = equation(
    sampled(any_of(mt.relu(x), mt.relu6(x), mt.bias_add(x, b), x + y)),
    before_the_op,
    when=is_float & (has_one_image | has_equal_images),
    pays=is_unshared,
    name="stride_earlier",
)
"""`relu(x + y)[:, ::2, ::2]` → `relu(x[:, ::2, ::2] + y[:, ::2, ::2])`. The other pixels were for nothing."""


@guard
def skips_only_pixels(m: Match) -> bool:
    return bool(m[strides][0] == m[strides][3] == 1)


def strided(m: Match) -> Tensor | None:
    layer = Layer.at(m[convolved])
    if layer is None or not layer.takes_a_bias:
        return None  # the pool may be all that keeps a bias from being fused
    if is_pointwise(layer):
        return layer.over(sampled(m[x], m[strides]))
    if layer.attr["padding"] != "SAME":
        return layer.over(m[x], strides=m[strides])
    if not takes_explicit_padding(layer):
        return None
    # What SAME adds depends on the stride, so the padding is spelt out as it was.
    pads = [pad for size in layer.weights.shape[:2] for pad in ((size - 1) // 2, size // 2)]
    return layer.over(m[x], strides=m[strides], padding="EXPLICIT", explicit_paddings=(0, 0, *pads, 0, 0))


stride_into_layer = equation(
    sampled(bind(convolved, mt.conv2d(x, const(), strides=ONES, padding=var(), explicit_paddings=var()))),
    strided,
    when=is_float & skips_only_pixels,
    pays=is_unshared,
    name="stride_into_layer",
)
"""`conv(x, w)[:, ::2, ::2]` → `conv(x, w, strides=2)`. It is a quarter of the work."""

RULES = [share_stride, stride_earlier, stride_into_layer]
