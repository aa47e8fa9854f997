"""A normal form of a graph, in which a formula looks the same whatever shapes it was traced at.

TensorFlow Probability leaves ops that do nothing inside its formulas, and `tf.vectorized_map` (behind the
auto-batched joint distributions) adds axes in the middle of them. The normal form drops the first, and moves
the second to the formula's operands. It is only for matching, and so does what `rewrite` would refuse: it
changes shapes, and keeps no control inputs and no gradients.
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from metatf.extend import Elementwise, Family, Indexing, Reshape, Tensor, dims_of, identity_of
from metatf.meta import mt
from metatf.probability.analysis.elements import ModelGraph
from metatf.probability.analysis.models import static_size
from metatf.probability.analysis.replay import applied, sources_of

NewAxes = tuple[int, ...]
"""New axes of size one, in rising order. Each is given by how many of the tensor's own axes follow it."""


class NormalForm:
    """Called with a tensor of the graph, it gives that tensor's normal form."""

    def __init__(self, graph: ModelGraph) -> None:
        self._graph = graph
        self._forms: dict[tuple[Hashable, NewAxes], Tensor] = {}
        self._origins: dict[Hashable, tuple[Tensor, NewAxes]] = {}

    def has_new_axes(self, form: Tensor) -> bool:
        """Whether a normal form stands for no tensor of the graph as it is, but for one with axes added."""
        return identity_of(form) not in self._origins or bool(self._origins[identity_of(form)][1])

    def original(self, form: Tensor) -> Tensor:
        """The graph's own tensor that a normal form stands for, with any axes that were added to it."""
        return _expanded(*self._origins[identity_of(form)])

    def __call__(self, root: Tensor) -> Tensor:
        forms = self._forms
        pending: list[tuple[Tensor, NewAxes]] = [(root, ())]
        while pending:
            tensor, axes = pending.pop()
            if (identity_of(tensor), axes) in forms:
                continue
            same = self._same_values(tensor, axes)
            parts = [same] if same else self._operands(tensor, axes)
            if missing := [(part, added) for part, added in parts if (identity_of(part), added) not in forms]:
                pending += [(tensor, axes), *missing]
                continue
            operands = [forms[identity_of(part), added] for part, added in parts]
            form = operands[0] if same else self._over(operands, tensor, axes)
            forms[identity_of(tensor), axes] = form
            self._origins.setdefault(identity_of(form), (tensor, axes))
        return forms[identity_of(root), ()]

    def _same_values(self, tensor: Tensor, axes: NewAxes) -> tuple[Tensor, NewAxes] | None:
        """An input and its new axes, if the op does no more to that input than add axes."""
        op = tensor.op
        if op.type == "Identity" or (op.type == "Sum" and static_size(op.flat[1]) == 0):
            return op.flat[0], axes
        if op.type == "Fill" and dims_of(tensor) == ():
            return op.flat[1], ()
        if op.type == "Transpose" and (order := self._graph.constant(op.flat[1])) is not None:
            return (op.flat[0], axes) if list(order) == list(range(len(order))) else None
        if op.type in Reshape.types or (op.type == "BroadcastTo" and static_size(op.flat[0]) is not None):
            return _before_reshape(tensor, axes)
        return None

    def _operands(self, tensor: Tensor, axes: NewAxes) -> list[tuple[Tensor, NewAxes]]:
        """The inputs of an op that new axes can pass through, with those axes; none for any other op."""
        op = tensor.op
        if op.type == "Sum" and self._sums_vectors(tensor):
            return [(op.flat[0], _significant(op.flat[0], tuple(following + 1 for following in axes)))]
        is_softmax = op.type in ("LogSoftmax", "Softmax") and 0 not in axes
        if op.type in Elementwise.types or op.type == "IdentityN" or is_softmax:
            return [(operand, _significant(operand, axes)) for operand in sources_of(tensor)]
        return []

    def _sums_vectors(self, tensor: Tensor) -> bool:
        rank, axes = tensor.op.flat[0].shape.rank, self._graph.constant(tensor.op.flat[1])
        if axes is None or axes.size != 1 or tensor.op.node_def.attr["keep_dims"]:
            return False
        return axes.item() in (-1, (rank or 0) - 1)

    def _over(self, operands: list[Tensor], tensor: Tensor, axes: NewAxes) -> Tensor:
        """The normal form of a tensor, given those of its operands."""
        op = tensor.op
        if tensor.dtype.is_floating and (number := self._repeated_number(tensor)) is not None:
            return mt(np.array(number, tensor.dtype.as_numpy_dtype))
        if not operands:
            return _expanded(tensor, axes)
        if op.type == "IdentityN":
            # It stays visible, or an operand that was found behind it would lose its custom gradient.
            return mt.snapshot(operands[0])
        if op.type == "Sum":
            return mt.Sum(operands[0], np.int32(-1))
        is_unchanged = list(map(identity_of, operands)) == list(map(identity_of, op.flat))
        return tensor if is_unchanged else applied(op, operands).outputs[0]

    def _repeated_number(self, tensor: Tensor) -> float | None:
        """The number that a formula spells as `ones_like` does, or takes from a table of coefficients."""
        op, is_scalar = tensor.op, dims_of(tensor) == ()
        if (number := Family.of(op.type).fills_with) is not None:
            return number
        is_from_a_table = op.type in Indexing.types and all(t.op.type == "Const" for t in op.flat)
        may_be_one = is_from_a_table if is_scalar else op.type in ("Const", "Fill")
        return self._graph.number(tensor) if may_be_one else None


def _expanded(tensor: Tensor, axes: NewAxes) -> Tensor:
    for added, following in enumerate(axes):
        tensor = mt.expanddims(tensor, -1 - following - added)
    return tensor


def _significant(tensor: Tensor, axes: NewAxes) -> NewAxes:
    """Those of `axes` that make a difference to `tensor`. Broadcasting adds leading ones by itself."""
    if not axes or (dims := dims_of(tensor)) is None:
        return axes
    rank = next((len(dims) - axis for axis, size in enumerate(dims) if size != 1), 0)
    return tuple(following for following in axes if following < rank)


def _before_reshape(tensor: Tensor, axes: NewAxes) -> tuple[Tensor, NewAxes] | None:
    """The input of a reshape and its new axes, if the two shapes differ only by those."""
    source = tensor.op.flat[0]
    inner, outer = dims_of(source), dims_of(tensor)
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
    return source, _significant(source, tuple(sorted([*moved, *(following for _, following in added)])))
