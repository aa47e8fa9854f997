"""A view of a graph in which a formula looks the same whatever shapes it was traced at.

TensorFlow Probability leaves ops that do nothing inside its formulas, and `tf.vectorized_map` (behind the
auto-batched joint distributions) adds axes in the middle of them. The view drops the first, and moves the
second to the formula's operands. It is only for matching: it keeps no control inputs and no gradients.
"""

from __future__ import annotations

import numpy as np

from metatf.meta import TFlowMetaTensor, mt
from metatf.ops import traits
from metatf.probability.elements import RESHAPES, Graph
from metatf.probability.models import Key, key_of, size_of

Axes = tuple[int, ...]
"""New axes of size one, in rising order. Each is given by how many of the tensor's own axes follow it."""

_ELEMENTWISE = traits.SHAPE_PRESERVING | traits.BROADCASTING
_ALONG_VECTORS = frozenset(["LogSoftmax", "Softmax"])


class Formulas:
    """The view of a graph. `tensors` has the view of each of its tensors."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._views: dict[tuple[Key, Axes], TFlowMetaTensor] = {}
        self._origins: dict[Key, tuple[TFlowMetaTensor, Axes]] = {}
        self.tensors = [self.view(tensor) for op in graph.ops for tensor in op.outputs]

    def is_whole(self, view: TFlowMetaTensor) -> bool:
        """Whether `view` stands for a tensor of the graph as it is, with no axes added."""
        return key_of(view) in self._origins and not self._origins[key_of(view)][1]

    def original(self, view: TFlowMetaTensor) -> TFlowMetaTensor:
        """The graph's own tensor that `view` stands for, with any axes that were added to it."""
        return _expanded(*self._origins[key_of(view)])

    def view(self, root: TFlowMetaTensor) -> TFlowMetaTensor:
        views = self._views
        pending: list[tuple[TFlowMetaTensor, Axes]] = [(root, ())]
        while pending:
            tensor, axes = pending[-1]
            if (key_of(tensor), axes) in views:
                pending.pop()
                continue
            same = self._same_values(tensor, axes)
            parts = [same] if same else self._operands(tensor, axes)
            missing = [(part, added) for part, added in parts if (key_of(part), added) not in views]
            if missing:
                pending += missing
                continue
            operands = [views[key_of(part), added] for part, added in parts]
            view = views[key_of(tensor), axes] = (
                operands[0] if same else self._rebuilt(tensor, axes, operands)
            )
            self._origins.setdefault(key_of(view), (tensor, axes))
        return views[key_of(root), ()]

    def _operands(self, tensor: TFlowMetaTensor, axes: Axes) -> list[tuple[TFlowMetaTensor, Axes]]:
        """The inputs of an op that added axes can pass through, with those axes; none for any other op."""
        op = tensor.op
        if op.type == "IdentityN":
            inputs = [op.flat[tensor.value_index]]
        elif op.type == "Sum" and self._sums_vectors(tensor):
            inputs, axes = [op.flat[0]], tuple(following + 1 for following in axes)
        elif op.type in _ELEMENTWISE or (op.type in _ALONG_VECTORS and 0 not in axes):
            inputs = list(op.flat)
        else:
            inputs = []
        return [(operand, _own(operand, axes)) for operand in inputs]

    def _sums_vectors(self, tensor: TFlowMetaTensor) -> bool:
        rank, axes = tensor.op.flat[0].shape.rank, self._graph.constant(tensor.op.flat[1])
        if axes is None or axes.size != 1 or tensor.op.node_def.attr["keep_dims"]:
            return False
        return axes.item() in (-1, (rank or 0) - 1)

    def _rebuilt(
        self, tensor: TFlowMetaTensor, axes: Axes, operands: list[TFlowMetaTensor]
    ) -> TFlowMetaTensor:
        op = tensor.op
        if op.type in ("OnesLike", "ZerosLike") and tensor.dtype.is_floating:
            return mt(np.array(op.type == "OnesLike", tensor.dtype.as_numpy_dtype))
        if tensor.dtype.is_floating and self._may_be_one_number(tensor):
            number = self._graph.number(tensor)
            if number is not None:
                return mt(np.array(number, tensor.dtype.as_numpy_dtype))
        if not operands:
            return _expanded(tensor, axes)
        if op.type == "IdentityN":
            # It stays visible, as an op with one input, or an operand that was found behind it would lose its
            # custom gradient.
            return mt.snapshot(operands[0])
        if op.type == "Sum":
            return mt.Sum(operands[0], np.int32(-1))
        if all(key_of(new) == key_of(old) for new, old in zip(operands, op.flat, strict=True)):
            return tensor
        return getattr(mt, op.type)(*operands, attrs=op.node_def.attr)

    def _may_be_one_number(self, tensor: TFlowMetaTensor) -> bool:
        """Whether it is what `ones_like` leaves at a static shape, or a coefficient of a series."""
        op = tensor.op
        if op.type == "StridedSlice":
            return tensor.shape.dims == () and op.flat[0].op.type == "Const"
        return op.type in ("Const", "Fill") and tensor.shape.dims != ()

    def _same_values(self, tensor: TFlowMetaTensor, axes: Axes) -> tuple[TFlowMetaTensor, Axes] | None:
        """An input and its new axes, if the op does no more to it than add axes."""
        op = tensor.op
        if op.type == "Identity" or (op.type == "Sum" and size_of(op.flat[1]) == 0):
            return op.flat[0], axes
        if op.type == "Fill" and tensor.shape.dims == ():
            return op.flat[1], ()
        if op.type == "Transpose":
            order = self._graph.constant(op.flat[1])
            return (
                (op.flat[0], axes) if order is not None and list(order) == list(range(len(order))) else None
            )
        if op.type in RESHAPES or (op.type == "BroadcastTo" and size_of(op.flat[0]) is not None):
            return _with_new_axes(tensor, axes)
        return None


def _expanded(tensor: TFlowMetaTensor, axes: Axes) -> TFlowMetaTensor:
    for added, following in enumerate(axes):
        tensor = mt.expanddims(tensor, -1 - following - added)
    return tensor


def _own(tensor: TFlowMetaTensor, axes: Axes) -> Axes:
    """Those of `axes` that make a difference to `tensor`. Broadcasting adds leading ones by itself."""
    if not axes:
        return axes
    dims = tensor.shape.dims
    if dims is None:
        return axes
    rank = next((len(dims) - axis for axis, size in enumerate(dims) if size != 1), 0)
    return tuple(following for following in axes if following < rank)


def _with_new_axes(tensor: TFlowMetaTensor, axes: Axes) -> tuple[TFlowMetaTensor, Axes] | None:
    """The input of a reshape and its new axes, if the two shapes differ only by those."""
    op = tensor.op
    inner, outer = op.flat[0].shape.dims, tensor.shape.dims
    if inner is None or outer is None or inner.count(None) > 1:
        return None
    added, remaining = [], list(inner)
    for position, size in enumerate(outer):
        if remaining and remaining[0] == size:
            remaining.pop(0)
        elif size == 1:
            added.append((len(outer) - position, len(remaining)))
        else:
            return None
    if remaining:
        return None
    moved = [following - sum(end <= following for end, _ in added) for following in axes]
    return op.flat[0], _own(op.flat[0], tuple(sorted([*moved, *(following for _, following in added)])))
