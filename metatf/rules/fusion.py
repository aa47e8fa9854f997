"""Where TensorFlow's optimizer fuses a layer with its bias into a kernel that then fails, or is wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from metatf.extend import Op, Tensor, TensorTerm
from metatf.guards import Guard, No, guard, has_shape, is_float
from metatf.meta import mt, var
from metatf.patterns import bind
from metatf.rewriting import Match, Rule
from metatf.rules.conditions import equation

a, b, product, row = map(var, ["a", "b", "product", "row"])

CONVOLUTIONS = frozenset(["Conv2D", "Conv3D", "DepthwiseConv2dNative"])
_PER_CHANNEL = frozenset(["BiasAdd", "FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"])
_SUMS = frozenset(["Add", "AddV2"])
_MAY_BE_IDLE = _SUMS | {
    *("AddN", "Sub", "Neg", "Mul", "RealDiv", "Cast", "Identity", "Snapshot", "StopGradient"),
    *("Reshape", "ExpandDims", "Squeeze", "Transpose", "BroadcastTo", "Tile"),
}
"""Ops that TensorFlow's optimizer may remove before it fuses."""


def has_channels_first(op: Op) -> bool:
    return bool(op.node_def.attr.get("data_format", "").startswith("NC"))


def input_channels(convolution: Op) -> tuple[int | None, int | None]:
    """How many channels a `Conv2D` is given, and how many each of its filters reads."""
    image, weights = (tensor.shape.dims or (None,) * 4 for tensor in convolution.flat)
    return image[-3 if has_channels_first(convolution) else -1], weights[-2]


def fails_when_fused(op: Op) -> bool:
    """Whether `op` is known to be a layer that must not get a bias.

    Grappler aborts the process on a depthwise convolution with explicit padding. Without oneDNN, the fused
    kernel raises on a convolution in groups.
    """
    if op.type == "Conv2D":
        given, read = input_channels(op)
        return given is not None and read is not None and given != read
    return bool(op.type == "DepthwiseConv2dNative" and op.node_def.attr["padding"] == "EXPLICIT")


def next_ops(m: Match, tensor: Tensor) -> Iterator[Op]:
    """The ops that read a tensor, at once or through ops that may be idle."""
    pending, seen = [tensor], set()
    for read in pending:
        for user in m.users(read):
            if user is not None and id(user) not in seen:
                seen.add(id(user))
                yield user
                if user.type in _MAY_BE_IDLE:
                    pending += user.outputs


def convolutions_read(m: Match) -> list[Tensor]:
    return [operand for op in m.ops for operand in op.flat if operand.op.type in CONVOLUTIONS]


@guard
def exposes_no_layer(m: Match) -> bool | No:
    """The matched ops are not all that keeps a layer from a bias that it must not be fused with.

    TensorFlow also fuses a bias of another data format, and then adds it along the layer's channels.
    """
    for output in convolutions_read(m):
        layer = output.op
        # A layer with a second use is not fused, even if that use reads only its shape.
        for op in next_ops(m, output if m.root.op.type == "Shape" else m.root):
            if op.type in _PER_CHANNEL and has_channels_first(op) != has_channels_first(layer):
                return No(f"TensorFlow would fuse the {layer.type} with a {op.type} along another axis")
            if op.type in _PER_CHANNEL | _SUMS and fails_when_fused(layer):
                return No(f"TensorFlow would fuse the {layer.type} with its bias, and then fail")
    return True


@guard
def may_add_to_operands(m: Match) -> bool | No:
    """The replacement may add to any tensor that the match reads, which TensorFlow could take for a bias."""
    is_safe = not any(fails_when_fused(output.op) for output in convolutions_read(m))
    return is_safe or No("it reads a convolution that TensorFlow would fail to fuse with a sum")


def rearrangement(
    pattern: TensorTerm,
    replacement: TensorTerm | Callable[[Match], Tensor | None],
    *,
    when: Guard,
    name: str,
    pays: Guard | None = None,
) -> Rule:
    """An equation that may give one of its operands as it is, or add two of them."""
    is_safe = may_add_to_operands & exposes_no_layer
    return equation(
        pattern, replacement, when=when, name=name, pays=is_safe if pays is None else pays & is_safe
    )


@guard
def is_a_row(m: Match) -> bool:
    """`row` has several axes, all of size 1 but the last."""
    dims = m[row].shape.dims or ()
    return set(dims[:-1]) == {1} and None not in dims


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
