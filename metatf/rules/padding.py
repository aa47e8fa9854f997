"""Zero padding that the next op can do itself, without a copy."""

from __future__ import annotations

import numpy as np

from metatf.extend import Convolution, Tensor, family_of
from metatf.guards import is_float
from metatf.meta import mt, var
from metatf.patterns import any_of, const
from metatf.rewriting import Match, rule
from metatf.rules.linear_layers import LinearLayer, convolution, x

pads = var("pads")

PADDED = any_of(mt.pad(x, const(pads)), mt.padv2(x, const(pads), 0))


def with_fixed_sizes(image: Tensor, axes: list[int], paddings: np.ndarray | None = None) -> Tensor:
    """`image`, with its sizes along these axes fixed. With a stride, what `SAME` adds depends on them.

    `set_shapes` puts the `paddings` back before it changes those sizes. Without any, it refuses.
    """
    shape = [size if at in axes else None for at, size in enumerate(image.shape.dims)]
    folded = {} if paddings is None else {"_paddings": paddings.ravel().tolist()}
    return mt.ensureshape(image, attrs={"shape": shape, **folded})


def takes_explicit_padding(conv: Convolution) -> bool:
    """Whether a convolution is a plain one. Only that takes explicit padding, in its gradient too."""
    return not (conv.is_depthwise or conv.is_dilated or conv.channels_first) and conv.is_grouped is False


@rule(convolution(PADDED, Convolution.where(spatial_rank=2)), when=is_float, same_gradient=True)
def fold_pad(m: Match) -> Tensor | None:
    """`conv(pad(x), w)` → `conv(x, w, padding)`. `Pad` copies the whole image."""
    layer, conv = LinearLayer.at(m.root), family_of(m.root.op)
    if layer is None or conv.padding == "SAME" or m[pads].shape != (4, 2) or (m[pads] < 0).any():
        return None
    if conv.is_depthwise and conv.is_dilated:
        return None  # TensorFlow's own kernel ignores the dilation, and oneDNN's does not
    axes, total = conv.spatial_axes, m[pads] + conv.explicit_paddings
    sizes = [(m[x].shape.dims or [None] * 4)[axis] for axis in axes]
    if np.delete(total, axes, 0).any() or 0 in sizes:
        return None
    windows = [(conv.window[axis] - 1) * conv.dilations[axis] + 1 for axis in axes]
    strides = [conv.strides[axis] for axis in axes]
    is_same = total[axes].tolist() == list(map(conv.same_padding, sizes, windows, strides))
    if is_same and set(strides) == {1}:
        return layer.over(m[x], padding="SAME", explicit_paddings=())
    # TensorFlow crashes if the padding alone fills a window beside an image without rows. And XLA's gradient
    # is wrong if the padding before the image does.
    widths = [sum(pair) if size is None else pair[0] for pair, size in zip(total[axes], sizes, strict=True)]
    if takes_explicit_padding(conv) and np.less(widths, windows).all():
        return layer.over(m[x], padding="EXPLICIT", explicit_paddings=tuple(total.ravel().tolist()))
    if not is_same:
        return None
    return layer.over(with_fixed_sizes(m[x], axes, total), padding="SAME", explicit_paddings=())
