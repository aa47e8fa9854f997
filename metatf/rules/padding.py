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


def same_padding(size: int | None, window: int, stride: int) -> list[int] | None:
    """What `padding="SAME"` adds before and after an axis; `None` if that depends on an unknown size."""
    if size is None and stride > 1:
        return None
    total = max(window - ((size or 0) % stride or stride), 0)
    return [total // 2, total - total // 2]


def with_own_padding(m: Match) -> Any:
    found = Layer.of(m)
    attr, axes = found.attr, [2, 3] if found.channels_first else [1, 2]
    if attr["padding"] == "SAME" or m[pads].shape != (4, 2) or (m[pads] < 0).any():
        return None
    total = m[pads] + np.reshape(attr["explicit_paddings"] or [0] * 8, (4, 2))
    sizes = [(m[x].shape.dims or [None] * 4)[axis] for axis in axes]
    if np.delete(total, axes, 0).any() or 0 in sizes:
        return None
    windows = [(m[w].shape[at] - 1) * attr["dilations"][axis] + 1 for at, axis in enumerate(axes)]
    strides = [attr["strides"][axis] for axis in axes]
    if total[axes].tolist() == list(map(same_padding, sizes, windows, strides)):
        return found.over(m[x], m.term(w), padding="SAME", explicit_paddings=[])
    # Explicit padding would keep a depthwise convolution from having a bias: see `Layer.takes_a_bias`.
    if found.is_depthwise:
        return None
    return found.over(m[x], m.term(w), padding="EXPLICIT", explicit_paddings=total.ravel().tolist())


fold_pad = Rule(convolution(PADDED), with_own_padding, when=is_float, name="fold_pad")
"""`conv(pad(x), w)` → `conv(x, w, padding)`. `Pad` copies the whole image."""

RULES = cautious(fold_pad)
