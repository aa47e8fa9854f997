"""The ops that work along some axes of their first operand, and treat the other positions one by one."""

from __future__ import annotations

from metatf.extend import Tensor
from metatf.rewriting import Decline
from metatf.rules.laws.building import axes_in, sizes

REDUCTIONS = frozenset(["All", "Any", "ArgMax", "ArgMin", "Max", "Mean", "Min", "Prod", "Sum"])
_ALONG_SOME_AXES = frozenset(["Cumprod", "Cumsum", "LogSoftmax", "ReverseV2", "Softmax"])
_POOLS = frozenset(["AvgPool", "MaxPool"])
_CONVOLUTIONS = frozenset(["Conv2D", "DepthwiseConv2dNative"])
AXISWISE = REDUCTIONS | _ALONG_SOME_AXES | _POOLS | _CONVOLUTIONS | {"OneHot"}


def free_axes(tensor: Tensor) -> dict[int, int]:
    """For each axis of a result that its op does not work along, the same axis of the first operand."""
    op, rank = tensor.op, len(sizes(tensor.op.flat[0]))
    attr, axes = op.node_def.attr, list[int | None](range(rank))
    if op.type == "OneHot":
        axes.insert(attr["axis"] % (rank + 1), None)
    elif op.type in _CONVOLUTIONS:
        axes = [0]
    elif op.type in _POOLS:
        if attr["padding"] == "EXPLICIT":
            raise Decline
        axes = [own if attr["ksize"][own] == attr["strides"][own] == 1 else None for own in range(rank)]
    else:
        mixed = axes_in(op.flat[1], rank) if len(op.flat) > 1 else [rank - 1]
        axes = [None if own in mixed else own for own in axes]
        if len(sizes(tensor)) < rank:
            axes = [own for own in axes if own is not None]
    return {axis: own for axis, own in enumerate(axes) if own is not None}
