"""Where TensorFlow's optimizer fuses a layer with its bias into a kernel that then fails."""

from __future__ import annotations

import numpy as np

from metatf.meta import mt, var
from metatf.meta.terms.types import Op, Tensor
from metatf.patterns import bind
from metatf.rewriting import Match
from metatf.rewriting.guards import No, guard, has_shape, is_float
from metatf.rules.conditions import equation

x, a, b, product, row = map(var, ["x", "a", "b", "product", "row"])

_FUSED_AFTER_A_LAYER = frozenset(["Add", "AddV2", "BiasAdd", "FusedBatchNorm", "FusedBatchNormV3"])


def input_channels(convolution: Op) -> tuple[int | None, int | None]:
    """How many channels a `Conv2D` is given, and how many each of its filters reads."""
    image, weights = (tensor.shape.dims or (None,) * 4 for tensor in convolution.flat)
    return image[-3 if convolution.node_def.attr["data_format"] == "NCHW" else -1], weights[-2]


def fails_when_fused(op: Op) -> bool:
    """Whether `op` is known to be a layer that must not get a bias.

    Grappler aborts the process on a depthwise convolution with explicit padding. Without oneDNN, the fused
    kernel raises on a convolution in groups.
    """
    if op.type == "Conv2D":
        given, read = input_channels(op)
        return given is not None and read is not None and given != read
    return bool(op.type == "DepthwiseConv2dNative" and op.node_def.attr["padding"] == "EXPLICIT")


@guard
def exposes_no_layer(m: Match) -> bool | No:
    """The idle ops over `x` are not all that keeps such a layer from a bias."""
    if not fails_when_fused(m[x].op):
        return True
    is_biased = any(user is not None and user.type in _FUSED_AFTER_A_LAYER for user in m.users(m.root))
    return not is_biased or No(f"TensorFlow would fuse the {m[x].op.type} with its bias, and then fail")


@guard
def is_a_row(m: Match) -> bool:
    """`row` has several axes, all of size 1 but the last."""
    dims = m[row].shape.dims or ()
    return len(dims) > 1 and set(dims[:-1]) == {1} and dims[-1] is not None


@guard
def is_fused_wrongly(m: Match) -> bool:
    """oneDNN's kernel raises on a row if `a` is transposed, and otherwise drops the row's further axes."""
    return bool(m[product].op.node_def.attr["transpose_a"] or m[row].shape.rank > 2)


def with_a_vector(m: Match) -> Tensor:
    *leading, columns = m[row].shape.dims
    total = m[product] + mt.reshape(m[row], np.array([columns], np.int32))
    for _ in leading[1:]:
        total = mt.expanddims(total, 0)
    return total


row_bias = equation(
    bind(product, mt.matmul(a, b, attrs=var())) + row,
    with_a_vector,
    when=is_float & is_a_row,
    pays=is_fused_wrongly & has_shape(product, [None, "columns"]) & has_shape(row, [..., "columns"]),
    name="row_bias",
)
"""`transpose(a) @ b + row[None]` → `transpose(a) @ b + row`. Other rules may lay this sum bare, and
oneDNN's fused kernel fails on it unless the bias is a vector."""

RULES = [row_bias]
