"""Zero padding that the next op can do itself, without a copy."""

from __future__ import annotations

from typing import Any

import numpy as np

from metatf.meta import mt, var
from metatf.patterns import any_of, const
from metatf.rewriting import Match, Rule
from metatf.rules.guards import cautious, is_float
from metatf.rules.layers import Layer, convolution, w, x

pads = var("pads")

PADDED = any_of(mt.pad(x, const(pads)), mt.padv2(x, const(pads), 0))


def spatial_axes(attr: Any) -> list[int]:
    return [2, 3] if attr["data_format"] == "NCHW" else [1, 2]


def same_padding(size: int, window: int, stride: int) -> list[int]:
    """What `padding="SAME"` adds before and after an axis."""
    total = max(window - (size % stride or stride), 0)
    return [total // 2, total - total // 2]


def own_padding(m: Match, windows: list[int]) -> dict[str, Any] | None:
    """The attrs with which the root pads `x` itself; `None` if it cannot."""
    attr = m.root.op.node_def.attr
    axes = spatial_axes(attr)
    if attr["padding"] == "SAME" or m[pads].shape != (4, 2):
        return None
    total = m[pads] + np.reshape(attr["explicit_paddings"] or [0] * 8, (4, 2))
    if np.delete(total, axes, 0).any() or (m[pads] < 0).any():
        return None
    sizes = [(m[x].shape.dims or [None] * 4)[axis] for axis in axes]
    # Kernels skip an empty input, and some go wrong on a window that holds nothing but padding.
    if 0 in sizes or (total[axes].max(axis=1) >= windows).any():
        return None
    strides = [attr["strides"][axis] for axis in axes]
    if all(sizes) and total[axes].tolist() == list(map(same_padding, sizes, windows, strides)):
        return {"padding": "SAME", "explicit_paddings": []}  # more kernels and converters know this form
    return {"padding": "EXPLICIT", "explicit_paddings": total.ravel().tolist()}


def padding_convolution(m: Match) -> Any:
    found = Layer.of(m)
    dilations = [found.attr["dilations"][axis] for axis in spatial_axes(found.attr)]
    changes = own_padding(
        m, [(size - 1) * step + 1 for size, step in zip(m[w].shape, dilations, strict=False)]
    )
    return changes and found.over(m[x], m.term(w), **changes)


fold_pad = Rule(convolution(PADDED), padding_convolution, when=is_float, name="fold_pad")
"""`conv(pad(x), w)` → `conv(x, w, padding)`. `Pad` copies the whole image."""

RULES = cautious(fold_pad)
