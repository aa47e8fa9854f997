"""A view of a graph in which a formula looks the same whatever shapes it was traced at.

TensorFlow Probability leaves ops that do nothing inside its formulas, and `tf.vectorized_map` (behind the
auto-batched joint distributions) adds axes in the middle of them. The view drops the first, and moves the
second to the formula's operands. It is only for matching: it keeps no control inputs and no gradients.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from metatf.meta import mt
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits
from metatf.probability.layout import RESHAPES, size_of, static_value

Axes = tuple[int, ...]
"""New axes of size one, in rising order. Each is given by how many of the tensor's own axes follow it."""

_ELEMENTWISE = traits.SHAPE_PRESERVING | traits.BROADCASTING


class Formulas:
    """The view of all that `roots` depend on. `tensors` has the view of each of their tensors."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._views: dict[tuple[int, int, Axes], Any] = {}
        self._origins: dict[tuple[int, int], tuple[Any, Axes]] = {}
        self.tensors = [self._view(tensor) for op in postorder(roots) for tensor in op.outputs]

    def is_whole(self, view: Any) -> bool:
        """Whether `view` stands for a tensor of the graph as it is, with no axes added."""
        origin = self._origins.get((id(view.op), view.value_index))
        return origin is not None and not origin[1]

    def original(self, view: Any) -> Any:
        """The graph's own tensor that `view` stands for, with any axes that were added to it."""
        return _expanded(*self._origins[id(view.op), view.value_index])

    def _view(self, root: Any) -> Any:
        views = self._views
        pending: list[tuple[Any, Axes]] = [(root, ())]
        while pending:
            tensor, axes = pending[-1]
            if _key(tensor, axes) in views:
                pending.pop()
                continue
            same = _same_values(tensor, axes)
            parts = [same] if same else [(t, _own(t, axes)) for t in _operands(tensor)]
            missing = [part for part in parts if _key(*part) not in views]
            if missing:
                pending += missing
                continue
            operands = [views[_key(*part)] for part in parts]
            view = views[_key(tensor, axes)] = operands[0] if same else _rebuilt(tensor, axes, operands)
            self._origins.setdefault((id(view.op), view.value_index), (tensor, axes))
        return views[_key(root, ())]


def unexpanded(tensor: Any) -> Any:
    """A result of `Formulas.original` without its added axes, and so a tensor of the graph."""
    while tensor.obj is None:
        tensor = tensor.op.flat[0]
    return tensor


def _key(tensor: Any, axes: Axes) -> tuple[int, int, Axes]:
    return id(tensor.op), tensor.value_index, axes


def _operands(tensor: Any) -> tuple[Any, ...]:
    """The inputs of an elementwise op; none for any other."""
    op = tensor.op
    if op.type == "IdentityN":
        return (op.flat[tensor.value_index],)
    return op.flat if op.type in _ELEMENTWISE and op.op_def.schema.pure else ()


def _rebuilt(tensor: Any, axes: Axes, operands: list[Any]) -> Any:
    if tensor.op.type == "StridedSlice" and tensor.shape.dims == () and tensor.op.flat[0].op.type == "Const":
        coefficient = static_value(tensor)  # a series keeps its coefficients in one constant
        return tensor if coefficient is None else mt(coefficient)
    if not operands:
        return _expanded(tensor, axes)
    if tensor.op.type == "IdentityN":
        # It stays visible, as an op with one input, or an operand that was found behind it would lose its
        # custom gradient.
        return mt.snapshot(operands[0])
    pairs = zip(operands, tensor.op.flat, strict=True)
    if all(new.op is old.op and new.value_index == old.value_index for new, old in pairs):
        return tensor
    return getattr(mt, tensor.op.type)(*operands, attrs=tensor.op.node_def.attr)


def _expanded(tensor: Any, axes: Axes) -> Any:
    for added, following in enumerate(axes):
        tensor = mt.expanddims(tensor, -1 - following - added)
    return tensor


def _own(tensor: Any, axes: Axes) -> Axes:
    """Those of `axes` that make a difference to `tensor`. Broadcasting adds leading ones by itself."""
    if not axes:
        return axes
    dims = tensor.shape.dims
    if dims is None:
        return axes
    rank = next((len(dims) - axis for axis, size in enumerate(dims) if size != 1), 0)
    return tuple(following for following in axes if following < rank)


def _same_values(tensor: Any, axes: Axes) -> tuple[Any, Axes] | None:
    """An input and its new axes, if the op does no more to it than add axes."""
    op = tensor.op
    if op.type == "Identity" or (op.type == "Sum" and size_of(op.flat[1]) == 0):
        return op.flat[0], axes
    if op.type == "Fill" and tensor.shape.dims == ():
        return op.flat[1], ()
    if op.type == "Transpose":
        order = static_value(op.flat[1])
        return (op.flat[0], axes) if order is not None and list(order) == list(range(len(order))) else None
    if op.type not in RESHAPES and not (op.type == "BroadcastTo" and size_of(op.flat[0]) is not None):
        return None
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
