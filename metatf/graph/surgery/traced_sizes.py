"""Finds the constants in which tracing recorded a fixed size. Another size would give wrong results there.

Shape inference accepts most of them, so they are known by what TensorFlow calls them or by their use.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

from metatf.graph.program.calls import CALLERS
from metatf.graph.program.repeated_terms import shield_behind
from metatf.meta.facts import dims_of, value_of
from metatf.meta.terms.core import Op, Tensor
from metatf.ops import traits

_MADE_OF_A_SHAPE = re.compile(r"(?:.*/)?(Shape|Size|shape_as_tensor|zeros_like|ones_like)(?:_\d+)*")
_VECTORIZED = re.compile(r"(?:.*/)?(?:loop_body|pfor)(?:_\d+)?/.*")
_RANK = re.compile(r"(?:.*/)?Rank(?:_\d+)*")
_OF_ANY_RANK = (
    traits.SHAPE_PRESERVING
    | traits.BROADCASTING
    | traits.versions_of("BatchMatMul")
    | {*CALLERS, "AddN", "BiasAdd", "IdentityN", "LogSoftmax", "Softmax"}
)
_COUNTS_STEPS = ("While", "StatelessWhile", "TensorListReserve", "TensorArrayV3")
_UNSTACKS = {"TensorListFromTensor": 0, "TensorArrayScatterV3": 2}
"""The ops that split a tensor into the steps of a loop, and the position of that tensor."""


def traced_sizes(pairs: Sequence[tuple[Op, Op]]) -> Iterator[tuple[Op, str]]:
    """Each op that holds an old size, and how. `pairs` has each op of a body, as it was and as it is."""
    outputs = [each for old, new in pairs for each in zip(old.outputs, new.outputs, strict=False)]
    shapes = {dims_of(old) for old, new in outputs if dims_of(old) != dims_of(new)}
    lengths = {_old_length(old, new) for old, new in pairs if old.type in _UNSTACKS} - {None}
    changes_rank = any(_has_another_rank(old, new) for old, new in outputs)
    shields = {id(op) for _, new in pairs for op in shield_behind(new)}
    for old, new in pairs:
        suits_any_rank = new.type in _OF_ANY_RANK or id(new) in shields
        if not suits_any_rank and any(map(_has_another_rank, old.flat, new.flat)):
            yield new, "its axes were chosen for the old rank"
        elif changes_rank and new.type == "Const" and _RANK.fullmatch(str(new.name)):
            yield new, "tracing made that constant from the old rank"
        elif _VECTORIZED.fullmatch(str(new.name)) and any(map(_has_another_length, old.flat, new.flat)):
            yield new, "it was vectorized for the old size"
        elif new.type == "Reshape" and _holds_the_batch(old, new):
            yield new, f"its shape is the constant {value_of(new.flat[1])}"
        elif new.type == "Const" and any(_is_made_of(new, dims) for dims in shapes if dims is not None):
            yield new, "tracing made that constant from the old shape"
        elif new.type in _COUNTS_STEPS and (counts := lengths & _whole_numbers(new)):
            yield new, f"the loop was traced for {counts.pop()} steps"


def _has_another_rank(old: Tensor, new: Tensor) -> bool:
    before, after = dims_of(old), dims_of(new)
    return before is not None and after is not None and len(before) != len(after)


def _has_another_length(old: Tensor, new: Tensor) -> bool:
    before, after = (dims_of(tensor) or (None,) for tensor in (old, new))
    return before[0] not in (None, after[0])


def _old_length(old: Op, new: Op) -> int | None:
    """The first size of the tensor that an op unstacks, if that was fixed and has changed."""
    before, after = (dims_of(op.flat[_UNSTACKS[op.type]]) or (None,) for op in (old, new))
    return before[0] if before[0] != after[0] else None


def _whole_numbers(op: Op) -> set[int]:
    values = [value_of(tensor) for tensor in op.flat if tensor.dtype.is_integer and dims_of(tensor) == ()]
    return {int(value) for value in values if value is not None}


def _is_made_of(constant: Op, dims: tuple[int | None, ...]) -> bool:
    named = _MADE_OF_A_SHAPE.fullmatch(str(constant.name))
    sizes = [size for size in dims if size is not None]
    if named is None or len(sizes) < len(dims):
        return False
    if named[1].endswith("_like"):
        return dims_of(constant.output(0)) == dims
    return constant.node_def.attr["value"].tolist() == (math.prod(sizes) if named[1] == "Size" else sizes)


def _holds_the_batch(old: Op, new: Op) -> bool:
    """Whether a reshape holds the old first size in a constant, and would push the change into its -1."""
    shape, before, after = value_of(new.flat[1]), dims_of(old.flat[0]), dims_of(new.flat[0])
    if shape is None or shape.ndim != 1 or shape.size < 2 or not before or not after:
        return False
    return bool(before[0] == shape[0] != after[0])
