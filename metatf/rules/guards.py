"""The questions that the library's rules ask of a match, and the conditions that all of them share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from metatf.meta import TFlowMetaOp, TFlowMetaTensor, mt
from metatf.rewriting import Match, Rule

Tensor = TFlowMetaTensor
Guard = Callable[[Match], bool]

FLOATS = frozenset([tf.float16, tf.bfloat16, tf.float32, tf.float64])
INTEGERS = frozenset([tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64])

_MAY_FORWARD = frozenset(
    """AddN All Any Bitcast BroadcastTo Cast CheckNumerics ConjugateTranspose EnsureShape
    Enter Exit ExpandDims GuaranteeConst Identity IdentityN Max Mean Merge Min MirrorPad
    Pack Pad PadV2 PlaceholderWithDefault PreventGradient Print Prod Reshape Slice Split
    SplitV Squeeze StopGradient StridedSlice Sum Switch Tile Transpose Unpack""".split()  # noqa: SIM905
)
"""Ops whose kernels may return their input's memory rather than a copy."""

_FORWARDING_REACH = 32


def is_float(m: Match) -> bool:
    """Whether the match gives real floating-point numbers."""
    return m.root.dtype in FLOATS


def is_real(m: Match) -> bool:
    """Whether the match gives floats or integers."""
    return m.root.dtype in FLOATS or m.root.dtype in INTEGERS


def saves_work(m: Match) -> bool:
    """Whether the match is of floats, and nothing else needs the ops inside it, which would then stay."""
    return is_float(m) and not any(m.is_shared(op) for op in m.ops if op is not m.root.op)


def is_same(a: Tensor, b: Tensor) -> bool:
    """Whether two terms are one tensor. `==` would compare all that they depend on."""
    return a.op is b.op and a.value_index == b.value_index


def covers(x: Tensor, other: Tensor) -> bool:
    """Whether broadcasting `x` against `other` is sure to leave the shape of `x` as it is."""
    if other.op.type in ("ZerosLike", "OnesLike"):
        other = other.op.flat[0]
    if is_same(x, other):
        return True
    theirs = other.shape.dims
    if not theirs:
        return theirs is not None
    mine = x.shape.dims
    if mine is None or len(mine) < len(theirs):
        return False
    # A size that is not known may turn out to be 1, and so be stretched.
    return all(b == 1 or a not in (None, 1) for a, b in zip(mine[::-1], theirs[::-1], strict=False))


def stretched(x: Any, like: Tensor) -> Any:
    """`x`, in the shape that broadcasting against `like` gives it."""
    return x if covers(x, like) else x + mt.zeroslike(like)


def may_change(tensor: Tensor) -> bool:
    """Whether a tensor may share memory with a ref variable, so that its value depends on when it is read."""
    pending = [tensor]
    for found in pending:
        dtype = found.dtype
        if dtype is None or dtype != dtype.base_dtype or len(pending) > _FORWARDING_REACH:
            return True
        op = found.op
        if op.type in _MAY_FORWARD:
            pending += op.flat if op.type in ("Merge", "IdentityN") else op.flat[:1]
    return False


def is_ordinary(op: TFlowMetaOp) -> bool:
    """Whether an op can be replaced with no thought for its gradient, or for when it reads its inputs."""
    return not op.node_def.attr.custom_gradient and not any(map(may_change, op.flat))


def cautious(*rules: Rule, same_gradient: bool = True) -> list[Rule]:
    """The rules, each of which now also declines a match that holds an op that is not ordinary.

    The rules are identities, so a gradient that was traced before stays right, unless their point is to
    mend it.
    """
    return [
        Rule(
            rule.pattern,
            rule.replacement,
            _if_ordinary(rule.when),
            rule.name,
            same_gradient=same_gradient,
            pays=rule.pays,
        )
        for rule in rules
    ]


def _if_ordinary(when: Guard | None) -> Guard:
    return lambda m: (when is None or when(m)) and all(map(is_ordinary, m.ops or [m.root.op]))
