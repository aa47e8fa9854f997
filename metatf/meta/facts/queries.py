"""What is known of a term. Facts are inferred when first asked for, and kept on each op."""

from __future__ import annotations

from typing import Any

import numpy as np

from metatf.meta.facts.inference import are_fixed, infer, output_of, recorded_shapes
from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op, Tensor, make_leaf, op_of
from metatf.meta.terms.keys import is_same
from metatf.meta.terms.node_def import new_token
from metatf.meta.terms.symbol import TFlowMetaOpDef, remember
from metatf.meta.terms.traversal import postorder
from metatf.meta.terms.types import TensorTerm, Value
from metatf.ops.constants import SMALL
from metatf.ops.facts import Elements, Facts, Rejected
from metatf.ops.families import Family, op_flops
from metatf.ops.sizes import Dims, Size, Sizes, Undecided, Unranked, broadcast, product


def facts_of(tensor: TensorTerm) -> Facts:
    """All that is known of a tensor. For one that depends on a logic variable, that is little."""
    if type(tensor) is not Tensor or not (tensor.ground or _has_known_op(tensor)):
        return Facts(None, Unranked())
    op, index = tensor.op, tensor.value_index
    outputs = op.facts if op.facts is not None else facts_of_outputs(op)
    if index >= len(outputs) and not isinstance(outputs, Rejected):
        # Give each unknown output a named shape once, so that it is at least known to equal itself.
        dtypes = op.dtypes or [None] * (index + 1)
        problem = next(filter(None, (problem_of(dep) for dep in op.deps)), None)
        outputs += tuple(Facts(dtype, Unranked(), problem=problem) for dtype in dtypes[len(outputs) :])
        remember(op, "facts", outputs)
    return output_of(outputs, tensor)


def _has_known_op(tensor: Tensor) -> bool:
    op = tensor.op
    return type(op) is Op and type(op.op_def) is TFlowMetaOpDef and type(tensor.value_index) is int


def facts_of_outputs(root: Op) -> tuple[Facts, ...]:
    """What `infer` gives for an op over its own inputs."""
    if root.facts is None:
        if all(dep.facts is not None for dep in root.deps):
            remember(root, "facts", infer(root, list(map(facts_of, root.flat))))
        else:
            with rare_collections():
                for op in postorder([root], lambda op: op.facts is not None):
                    remember(op, "facts", infer(op, list(map(facts_of, op.flat))))
    assert root.facts is not None
    return root.facts


def family_of(value: Value) -> Any:
    """An op, or a tensor's op, as its `Family` decodes it. Which fields it has depends on the family.

    It infers the facts of the op's operands and results. To ask only about the op's type, use
    a family's `types`, or `Family.of`.
    """
    op = op_of(value)
    family, found = Family.of(op.type), getattr(op, "family", None)
    if type(found) is not family:
        inputs, outputs = (list(map(facts_of, tensors)) for tensors in (op.flat, op.outputs))
        found = family(op.type, op.node_def.attr, inputs, outputs)
        remember(op, "family", found)
    return found


def flops_of(op: Op, open_size: int = 1) -> int | None:
    """The operations of one op, if it has a formula. Each size that is not known counts as `open_size`."""
    if Family.of(op.type).flops_per_element == 0:
        return 0

    def shape_of(tensor: Tensor) -> tuple[int, ...] | None:
        dims = dims_of(tensor)
        return None if dims is None else tuple(open_size if size is None else size for size in dims)

    return op_flops(op.type, op.node_def.attr, list(map(shape_of, op.flat)), list(map(shape_of, op.outputs)))


def sizes_of(tensor: TensorTerm) -> Sizes | None:
    """A number or a symbol for each axis; `None` for an unknown rank. Equal sizes are surely equal."""
    return facts_of(tensor).sizes


def dims_of(tensor: TensorTerm) -> Dims:
    """The static shape of a tensor. That of a live tensor is the one that TensorFlow gives it."""
    op = op_of(tensor)
    if op is None or not isinstance(tensor.value_index, int):
        return None
    shapes: tuple[Any, ...] = shapes_of(op)  # a rejected op has none
    return shapes[tensor.value_index] if tensor.value_index < len(shapes) else None


def shapes_of(op: Op) -> tuple[Dims, ...] | Rejected:
    """The static shape of each output, as far as any is known."""
    if op.facts is None or op.source is not None:
        recorded = recorded_shapes(op)
        if recorded is not None and (op.source is not None or are_fixed(recorded)):
            return recorded
    outputs = facts_of_outputs(op)
    return outputs if isinstance(outputs, Rejected) else tuple([facts.dims for facts in outputs])


def element_count(tensor: TensorTerm) -> Size | None:
    """How many elements a tensor has; `None` for an unknown rank."""
    sizes = sizes_of(tensor)
    return None if sizes is None else product(sizes)


def same_shape(a: TensorTerm, b: TensorTerm) -> bool:
    """Whether two tensors have one shape on every run."""
    return is_same(a, b) or facts_of(a).shape == facts_of(b).shape


def covers(x: TensorTerm, other: TensorTerm) -> bool:
    """Whether broadcasting `x` against `other` is sure to leave the shape of `x` as it is."""
    theirs = facts_of(other).shape
    if theirs == () or is_same(x, other):
        return True
    mine = facts_of(x).shape
    try:
        return broadcast(mine, theirs) == mine
    except Undecided:
        return False


def value_of(tensor: TensorTerm, limit: int = SMALL) -> np.ndarray | None:
    """The read-only value of a tensor that is the same on every run.

    A stored constant may be of any size. A computed one may take no step over more than `limit` elements.
    """
    return facts_of(tensor).value(limit)


def fill_of(tensor: TensorTerm) -> np.ndarray | None:
    """The scalar that every element of a tensor is, also where its sizes are open."""
    return facts_of(tensor).fill


def elements_of(tensor: TensorTerm) -> Elements | None:
    """The entries of a short int32 or int64 scalar or vector: numbers, open sizes, or `None` if unknown."""
    return facts_of(tensor).elements


def problem_of(value: Value) -> str | None:
    """Why TensorFlow would reject a term, if it would: for its own op, or one that it depends on."""
    if isinstance(value, Tensor):
        return facts_of(value).problem
    outputs = facts_of_outputs(value)
    if isinstance(outputs, Rejected):
        return outputs.reason
    return next(filter(None, (facts_of(tensor).problem for tensor in value.flat)), None)


def stand_in(facts: Facts, name: str | None = None) -> Tensor:
    """A new placeholder that has exactly these facts."""
    attr = Attrs.of(TFlowMetaOpDef("Placeholder"), {"dtype": facts.dtype, "shape": facts.dims})
    tensor = make_leaf(attr, name, new_token())
    remember(tensor.op, "facts", (facts,))
    return tensor


def mark_fed(op: Op) -> None:
    """Mark an op whose outputs callers may feed, so that no value is inferred for them.

    Call it before any facts are asked of the ops that read it. Copies of the op stay marked.
    """
    remember(op.node_def, "fed", True)
    remember(op, "facts", None)
