"""Recognizes dot-product attention: a product, a softmax over its keys, and a product that sums over them."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Set

from metatf.meta.facts import quotient, sizes_of, value_of
from metatf.ops.families import Contraction, decode
from metatf.patterns.recognition.nodes import REACH, FoundLayer, ValueNode
from metatf.patterns.recognition.sampling import is_weight, reaches

ROOTS = Contraction.types

_Path = list[ValueNode]
_MASKING = frozenset(["Mul", "RealDiv", "Select", "SelectV2"])
"""What comes between the softmax and the values: masks and dropout."""
_SCORING = _MASKING | {"Add", "AddV2", "Sub", "Tanh"}
"""What comes between the scores and the softmax: scales, masks, biases and soft caps."""


@dataclasses.dataclass(frozen=True)
class _Product:
    """A product of two tensors in index notation. Leading indices that all three share may be left out."""

    operands: list[str]
    result: str

    def summed_axis(self, position: int) -> int | None:
        """The one axis of an operand that is contracted, counted from the back."""
        summed = set(self.operands[0]) & set(self.operands[1]) - set(self.result)
        indices = self.operands[position]
        return indices.index(summed.pop()) - len(indices) if len(summed) == 1 else None

    def owner(self, axis: int) -> int | None:
        """Which operand alone has an axis of the result."""
        if -axis > len(self.result):
            return None
        owners = [position for position in (0, 1) if self.result[axis] in self.operands[position]]
        return owners[0] if len(owners) == 1 else None


def _product(node: ValueNode) -> _Product | None:
    family = decode(node.type, node.attr)
    if not isinstance(family, Contraction) or family.subscripts is None or len(node.inputs) != 2:
        return None
    operands = [subscript.removeprefix("...") for subscript in family.subscripts.operands]
    result = family.subscripts.result.removeprefix("...")
    # An index that occurs once, or twice in one operand, is a further sum or a diagonal.
    counts = Counter(index for part in (*operands, result) for index in set(part))
    is_plain = "." not in counts and 1 not in counts.values()
    return _Product(operands, result) if is_plain and all(len(set(p)) == len(p) for p in operands) else None


def recognize(root: ValueNode) -> FoundLayer | None:
    """The attention that ends at `root`. Its operands are the queries, the keys and the values."""
    mixing = _product(root)
    for position in 0, 1:
        axis = None if mixing is None else mixing.summed_axis(position)
        for weights, key_axis, above in _sources(root.inputs[position], axis, _MASKING) if axis else ():
            softmax = _softmax(weights) if key_axis == -1 else None
            if softmax and (layer := _around(root, root.inputs[1 - position], above, softmax)):
                return layer
    return None


def _around(root: ValueNode, v: ValueNode, above: _Path, softmax: _Path) -> FoundLayer | None:
    """The attention whose softmax this is. `above` are the nodes between that and the root."""
    for scores, key_axis, between in _sources(softmax[-1].inputs[0], -1, _SCORING):
        scoring = _product(scores)
        if scoring is None or (key := scoring.owner(key_axis)) is None or scoring.summed_axis(0) is None:
            continue
        if _mixes_in_scores([*above, softmax[0]], scores) or _mixes_in_scores([*between, scores], scores):
            continue
        q, k = (_unwrapped(scores.inputs[at], scoring.summed_axis(at)) for at in (1 - key, key))
        # With a weight for an operand, one of the products is a dense layer.
        if is_weight(q[-1]) == is_weight(k[-1]) == is_weight(v):
            inner = [root, *above, *softmax, *between, scores, *q[:-1], *k[:-1]]
            return FoundLayer(root, (q[-1], k[-1], v), inner)
    return None


def _sources(start: ValueNode, axis: int, elementwise: Set[str]) -> Iterator[tuple[ValueNode, int, _Path]]:
    """Each node that `start` comes from, nearest first, with where `axis` is in it and the nodes between."""
    pending: list[tuple[ValueNode, int, _Path]] = [(start, axis, [])]
    for node, axis, between in pending:
        yield node, axis, between
        if len(pending) > REACH:
            continue
        passed = [*between, node]
        if node.type in elementwise:
            operands = node.inputs[:1] if node.type == "RealDiv" else node.inputs
            pending += [(each, axis, passed) for each in operands]
        elif (order := _permutation(node)) and -axis <= len(order):
            pending.append((node.inputs[0], order[axis] - len(order), passed))
        elif node.type == "Reshape" and axis == -1 and _keeps_last_axis(node):
            pending.append((node.inputs[0], axis, passed))


def _mixes_in_scores(path: _Path, scores: ValueNode) -> bool:
    """Whether a scale, mask or bias on the path is made from the scores, as in `scores * scores`."""
    for node, operand in itertools.pairwise(path):
        others = list(node.inputs)
        others.remove(operand)
        if any(reaches(other, scores) and not _normalizes(node, operand, other) for other in others):
            return True
    return False


def _normalizes(node: ValueNode, operand: ValueNode, other: ValueNode) -> bool:
    """Whether `node` takes each row's maximum off the scores, or divides masked weights by their sum."""
    reduction = {"Sub": "Max", "RealDiv": "Sum"}.get(node.type)
    return node.inputs[0] == operand and _reduces_rows(other, reduction, operand)


def _reduces_rows(node: ValueNode, reduction: str | None, operand: ValueNode) -> bool:
    if node.type != reduction or node.inputs[0] != operand or not node.attr["keep_dims"]:
        return False
    axes = value_of(node.inputs[1].tensor)
    return axes is not None and axes.ravel().tolist() in ([-1], [len(operand.dims or ()) - 1])


def _permutation(node: ValueNode) -> list[int] | None:
    order = value_of(node.inputs[1].tensor) if node.type == "Transpose" else None
    return None if order is None else (order % len(order)).tolist()


def _keeps_last_axis(reshape: ValueNode) -> bool:
    """Whether a reshape may keep the last axis. A multiple of an open size counts as a different size."""
    sizes = [each[-1] for node in (reshape, reshape.inputs[0]) if (each := sizes_of(node.tensor))]
    if len(set(sizes)) < 2:
        return True
    if all(isinstance(size, int) for size in sizes):
        return False
    return not any(b not in (0, 1) and quotient(a, b) * b == a for a, b in (sizes, sizes[::-1]))


def _softmax(node: ValueNode) -> _Path | None:
    """The nodes of a softmax along the last axis. The last of them reads the scores."""
    if node.type == "Softmax":
        return [node]
    if node.type != "RealDiv":
        return None
    weights, total = node.inputs
    return [node, total, weights] if weights.type == "Exp" and _reduces_rows(total, "Sum", weights) else None


def _unwrapped(operand: ValueNode, summed_axis: int | None) -> _Path:
    """The nodes down to the queries or keys, past a scale, and past the transpose of `q @ transpose(k)`."""
    nodes = [operand]
    if operand.type == "Transpose" and summed_axis != -1:
        nodes.append(operand.inputs[0])
    node = nodes[-1]
    if node.type in ("Mul", "RealDiv") and node.inputs[1].dims == ():
        nodes.append(node.inputs[0])
    elif node.type == "Mul" and node.inputs[0].dims == ():
        nodes.append(node.inputs[1])
    return nodes
