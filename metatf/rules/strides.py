"""Pixels that a strided 1x1 convolution never reads, and that the layers before it need not compute."""

from __future__ import annotations

from typing import Any

from metatf.meta import mt, var
from metatf.patterns import any_of, bind, const
from metatf.rewriting import Match, Rule
from metatf.rules.guards import cautious, is_float, saves_work
from metatf.rules.layers import Layer, attrs, b, layer, w, x

y, source, strides = var("y"), var("source"), var("strides")
other_w, other_attrs = var("other_w"), var("other_attrs")

ONES = (1, 1, 1, 1)


def sampled(image: Any, steps: Any = strides) -> Any:
    """Every so many pixels. Pooling over one pixel is ten times as fast as `StridedSlice`."""
    return mt.avg_pool(image, ksize=ONES, strides=steps, padding="VALID")


def is_pointwise(found: Layer) -> bool:
    return found.weights.shape[:2] == (1, 1) and found.attr["padding"] != "EXPLICIT"


def both(m: Match) -> list[Layer]:
    return [Layer(m.roots[0], m[w]), Layer(m.roots[1], m[other_w])]


def skip_the_same_pixels(m: Match) -> bool:
    steps = {tuple(found.attr["strides"]) for found in both(m)}
    fits = all(is_pointwise(found) and not found.channels_first for found in both(m))
    return is_float(m) and fits and len(steps) == 1 and ONES not in steps


def after_sampling(m: Match) -> Any:
    image = sampled(m[source], m.root.op.node_def.attr["strides"])
    return tuple(found.over(image, found.tensor.op.flat[1], strides=ONES) for found in both(m))


BLOCK = bind(source, mt.relu(x + y))

share_stride = Rule(
    (mt.conv2d(BLOCK, const(w), attrs=attrs), mt.conv2d(BLOCK, const(other_w), attrs=other_attrs)),
    after_sampling,
    when=skip_the_same_pixels,
    name="share_stride",
)
"""Two strided 1x1 convolutions of `x` → two plain ones of `x[:, ::2, ::2]`. Where a residual network halves
its image, this lets the next rules move the stride into the block before."""


def before_the_op(m: Match) -> Any:
    op = m.root.op.flat[0].op
    if b in m:
        return mt.bias_add(sampled(x), b)
    if y not in m:
        return getattr(mt, op.type)(sampled(x))
    dims = m[x].shape.dims
    is_unstretched = dims is not None and dims == m[y].shape.dims and None not in dims[1:]
    return sampled(x) + sampled(y) if is_unstretched else None


stride_earlier = Rule(
    sampled(any_of(mt.relu(x), mt.relu6(x), mt.bias_add(x, b), x + y)),
    before_the_op,
    when=saves_work,
    name="stride_earlier",
)
"""`relu(x + y)[:, ::2, ::2]` → `relu(x[:, ::2, ::2] + y[:, ::2, ::2])`. The other pixels were for nothing."""


def strided(m: Match) -> Any:
    found = Layer.of(m)
    if is_pointwise(found):
        return found.over(sampled(m[x], m[strides]), m.term(w))
    if found.attr["padding"] != "SAME":
        return found.over(m[x], m.term(w), strides=m[strides])
    # What SAME adds depends on the stride, so the padding is spelt out as it was.
    pads = [pad for size in found.weights.shape[:2] for pad in ((size - 1) // 2, size // 2)]
    changes = {"strides": m[strides], "padding": "EXPLICIT", "explicit_paddings": [0, 0, *pads, 0, 0]}
    return found.over(m[x], m.term(w), **changes)


stride_into_layer = Rule(
    sampled(bind(layer, mt.conv2d(x, const(w), strides=ONES, padding=var(), explicit_paddings=var()))),
    strided,
    when=lambda m: saves_work(m) and m[strides][0] == m[strides][3] == 1,
    name="stride_into_layer",
)
"""`conv(x, w)[:, ::2, ::2]` → `conv(x, w, strides=2)`. It is a quarter of the work."""

RULES = cautious(share_stride, stride_earlier, stride_into_layer)
