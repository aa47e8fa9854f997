"""Detects compensated formulas, whose rounding errors cancel, so that stabilizing one part breaks the whole.

In `x * log(1 + x) / ((1 + x) - 1)`, both `log(u)` and `u - 1` magnify the rounding of `u` near 1, and by the
same amount. With `log1p(x)` in the place of the first, nothing cancels the error of the second.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import NamedTuple

from metatf.extend import Elementwise, Op, Reshape, Tensor, fill_of, identity_of
from metatf.guards import No, guard
from metatf.rewriting import Match

_CHOICES = frozenset(["Cast", "Identity", "Maximum", "Minimum", "Select", "SelectV2", "StopGradient"])
"""Ops whose result is one of their operands."""
_SUMS = Elementwise.where(adds=True) | {"Sub"}
_DIVISORS = {"Div": 1, "DivNoNan": 1, "Inv": 0, "RealDiv": 1, "Reciprocal": 0, "Xdivy": 1}
"""Which operand each op divides by."""
_RESHAPES = Reshape.types | {"Transpose"}
_ARITHMETIC = _CHOICES | _SUMS | _RESHAPES | {"Abs", "Mul", "MulNoNan", "Neg", "Sqrt", "Square", *_DIVISORS}
_REACH = 24
"""How many ops a walk visits. A compensated formula has about a dozen."""


class ErrorAmplifier(NamedTuple):
    """A `log(u)` or a `u - 1` in a formula."""

    op: Op
    rounded: Tensor
    divides: bool


@guard
def is_uncompensated(m: Match) -> bool | No:
    """Nothing nearby makes up for the rounding error that the match magnifies."""
    later = [m.root.op]
    for op in later:
        users = m.users(op.outputs[0]) if len(later) < _REACH else []
        later += [user for user in users if user is not None and user.type in _ARITHMETIC]
    for op in later[1:]:
        sides = [amplifiers_in(operand, _DIVISORS.get(op.type) == at) for at, operand in enumerate(op.flat)]
        for ours, theirs in itertools.permutations(filter(None, sides[:_REACH]), 2):
            for own, other in itertools.product(ours, theirs):
                # The sweep has yet to rebuild `op`, so it may still read an older copy of the root.
                if own.op.name == m.root.op.name and cancel(own, other, op):
                    return No(f"the {other.op.type} beside it makes up for its rounding error")
    return True


def amplifiers_in(formula: Tensor, divides: bool) -> list[ErrorAmplifier]:
    """Each amplifier in a formula. `divides` says whether the formula itself is a divisor."""
    found, pending = [], [(formula.op, divides)]
    for op, divides in pending:
        if (operand := amplified_by(op)) is not None:
            found += [ErrorAmplifier(op, rounded, divides) for rounded in choices(operand)]
        if op.type in _ARITHMETIC and len(pending) < _REACH:
            pending += [
                (each.op, divides != (_DIVISORS.get(op.type) == at)) for at, each in enumerate(op.flat)
            ]
    return found


def amplified_by(op: Op) -> Tensor | None:
    """The `u` of `log(u)`, `u - 1` or `1 - u`."""
    if op.type == "Log":
        return op.flat[0]
    one = {"Add": -1, "AddV2": -1, "Sub": 1}.get(op.type)
    pairs = itertools.permutations(op.flat) if one else ()
    return next((operand for operand, other in pairs if fill_of(other) == one), None)


def choices(tensor: Tensor) -> list[Tensor]:
    """The values that a tensor may take, looking through the selections that guard special points."""
    found = [tensor]
    for each in found:
        if each.op.type in _CHOICES and len(found) < _REACH:
            found += each.op.flat
    return [
        each for each in found if each.op.flat and each.op.type not in _CHOICES and each.dtype.is_floating
    ]


def cancel(own: ErrorAmplifier, other: ErrorAmplifier, meeting: Op) -> bool:
    """Whether two amplifiers magnify the same error, so that it cancels in the op where they meet."""
    if (own.op.type == "Log") == (other.op.type == "Log") or key_of(own.rounded) != key_of(other.rounded):
        return False
    if has_exact_rewrite(own) and has_exact_rewrite(other):
        return False
    if meeting.type in _SUMS:
        # A loss adds `1 - p` to `-log(p)` for a probability `p`, and needs a stable logarithm.
        return own.rounded.op.type in _SUMS or own.rounded.op.type == "Exp"
    return meeting.type not in _CHOICES and own.divides != other.divides


def has_exact_rewrite(amplifier: ErrorAmplifier) -> bool:
    """Whether an amplifier is `log(exp(x))` or `exp(x) - 1`, whose rules leave no error to cancel."""
    operands = [each.op for each in amplifier.op.flat if each.op.type != "Const" or each.shape.rank]
    return len(operands) == 1 and operands[0].type == "Exp"


def key_of(tensor: Tensor, depth: int = 3) -> Hashable:
    """A key that the copies of a short formula share, since Python code often spells one twice."""
    op = tensor.op
    if (number := fill_of(tensor)) is not None:
        return number.item()
    if not depth or (op.type not in _ARITHMETIC and op.type not in ("Exp", "Sigmoid")):
        return identity_of(tensor)
    operands = [key_of(operand, depth - 1) for operand in op.flat]
    return op.type, frozenset(operands) if op.op_def.schema.commutative else tuple(operands)
