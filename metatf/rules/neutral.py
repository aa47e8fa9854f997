"""Operations that do nothing: neutral elements, double negations and identities."""

from __future__ import annotations

from metatf.extend import Tensor, TensorTerm, fill_of, sizes_of
from metatf.guards import Guard, broadcasts_into, guard, is_float, is_real
from metatf.meta import mt, var
from metatf.patterns import any_of, bind, const
from metatf.rewriting import Match
from metatf.rules.definitions import equation

x, y, e = var("x"), var("y"), var("e")


def full_of(number: int, like: Tensor) -> TensorTerm:
    """The ways to write a tensor full of one number. `holds_only` has to look at the elements."""
    spread = mt.fill(var(), number), mt.broadcast_to(number, var())
    return bind(e, any_of(number, const(), *spread, like, mt.cast(like, var())))


def holds_only(number: int) -> Guard:
    return guard(lambda m: fill_of(m[e]) == number or 0 in (sizes_of(m[e]) or ()), f"holds_only({number})")


ZEROS, ONES = full_of(0, mt.zeroslike(y)), full_of(1, mt.oneslike(y))

plus_zero = equation(
    any_of(x + ZEROS, x - ZEROS, mt.addn([x, ZEROS])),
    x,
    when=holds_only(0) & broadcasts_into(e, x),
    name="plus_zero",
)
"""`x + 0`, `x - 0` → `x`. Left by default offsets and by gradients."""

times_one = equation(
    any_of(x * ONES, x / ONES), x, when=is_real & holds_only(1) & broadcasts_into(e, x), name="times_one"
)
"""`x * 1`, `x / 1` → `x`. Left by default scales, and by the seed of every gradient. Complex numbers stay,
since `inf` times 1 is `nan` there."""

and_true = equation(any_of(mt.logicaland(x, True), mt.logicalor(x, False)), x, name="and_true")
"""`logical_and(x, True)`, `logical_or(x, False)` → `x`. Left by masks that are built up in a loop."""

double_negation = equation(
    any_of(mt.neg(mt.neg(x)), mt.logicalnot(mt.logicalnot(x)), mt.invert(mt.invert(x))),
    x,
    name="double_negation",
)
"""`-(-x)`, `~(~x)` → `x`. Left where a loss negates a negated likelihood."""

plus_negative = equation(x + -y, x - y, when=is_float, name="plus_negative")
"""`x + (-y)` → `x - y`. One op does the work of two."""

minus_negative = equation(x - -y, x + y, when=is_float, name="minus_negative")
"""`x - (-y)` → `x + y`. One op does the work of two."""


@guard
def stays_in_place(m: Match) -> bool:
    """An `Identity` that names another device is there to move the tensor."""
    return m.root.op.node_def.device in ("", m[x].op.node_def.device)


identity = equation(mt.identity(x), x, when=stays_in_place, name="identity")
"""`identity(x)` → `x`. It hides `x` from other rules."""

sum_of_one = equation(mt.addn([x]), x, name="sum_of_one")
"""`add_n([x])` → `x`. Left by code that sums a list of losses."""
