"""Zero padding that the next op can do itself, without a copy."""

from __future__ import annotations

import numpy as np

from metatf.extend import Tensor
from metatf.guards import is_float
from metatf.meta import mt, var
from metatf.patterns import any_of, const
from metatf.rewriting import Match, rule
from metatf.rules.linear_layers import LinearLayer, convolution, x

pads = var("pads")

PADDED = any_of(mt.pad(x, const(pads)), mt.padv2(x, const(pads), 0))


def same_padding(size: int | None, window: int, stride: int) -> list[int] | None:
    """What `padding="SAME"` adds before and after an axis; `None` if that depends on an unknown size."""
    if size is None and stride > 1:
        return None
    total = max(window - ((size or 0) % stride or stride), 0)
    return [total // 2, total - total // 2]


def with_fixed_sizes(image: Tensor, axes: list[int], paddings: np.ndarray | None = None) -> Tensor:
    """`image`, with its sizes along these axes fixed. With a stride, what `SAME` adds depends on them.

    `set_shapes` puts the `paddings` back before it changes those sizes. Without any, it refuses.
    """
    shape = [size if at in axes else None for at, size in enumerate(image.shape.dims)]
    folded = {} if paddings is None else {"_paddings": paddings.ravel().tolist()}
    return mt.ensureshape(image, attrs={"shape": shape, **folded})


def is_dilated(layer: LinearLayer) -> bool:
    return set(layer.attr["dilations"]) != {1}


def takes_explicit_padding(layer: LinearLayer) -> bool:
    """Whether a layer is a plain convolution. Only that takes explicit padding, in its gradient too."""
    return not (layer.is_depthwise or is_dilated(layer) or layer.channels_first) and layer.is_ungrouped


@rule(convolution(PADDED), when=is_float, same_gradient=True)
def fold_pad(m: Match) -> Tensor | None:
    """`conv(pad(x), w)` → `conv(x, w, padding)`. `Pad` copies the whole image."""
    layer = LinearLayer.at(m.root)
    if layer is None or layer.attr["padding"] == "SAME" or m[pads].shape != (4, 2) or (m[pads] < 0).any():
        return None
    if layer.is_depthwise and is_dilated(layer):
        return None  # TensorFlow's own kernel ignores the dilation, and oneDNN's does not
    attr, axes = layer.attr, [2, 3] if layer.channels_first else [1, 2]
    total = m[pads] + np.reshape(attr["explicit_paddings"] or [0] * 8, (4, 2))
    sizes = [(m[x].shape.dims or [None] * 4)[axis] for axis in axes]
    if np.delete(total, axes, 0).any() or 0 in sizes:
        return None
    windows = [(layer.weights.shape[at] - 1) * attr["dilations"][axis] + 1 for at, axis in enumerate(axes)]
    strides = [attr["strides"][axis] for axis in axes]
    is_same = total[axes].tolist() == list(map(same_padding, sizes, windows, strides))
    if is_same and set(strides) == {1}:
        return layer.over(m[x], padding="SAME", explicit_paddings=())
    # TensorFlow crashes if the padding alone fills a window beside an image without rows. And XLA's gradient
    # is wrong if the padding before the image does.
    widths = [
        sum(sides) if size is None else sides[0] for sides, size in zip(total[axes], sizes, strict=True)
    ]
    if takes_explicit_padding(layer) and np.less(widths, windows).all():
        return layer.over(m[x], padding="EXPLICIT", explicit_paddings=tuple(total.ravel().tolist()))
    return (
        layer.over(with_fixed_sizes(m[x], axes, total), padding="SAME", explicit_paddings=())
        if is_same
        else None
    )
