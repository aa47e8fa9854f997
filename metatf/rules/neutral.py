"""Operations that do nothing: neutral elements, double negations and identities."""

from __future__ import annotations

from typing import Any

from metatf.meta import mt, var
from metatf.patterns import any_of, bind, const
from metatf.rewriting import Match, Rule
from metatf.rules.guards import Guard, cautious, covers, is_float, is_real

x, y, e, c = var("x"), var("y"), var("e"), var("c")


def all_of(number: int, like: Any) -> Any:
    """The ways to write a tensor full of one number. `holds_only` has to look at a constant's elements."""
    return bind(e, any_of(number, const(c), mt.fill(var(), number), like(y)))


def holds_only(number: int) -> Guard:
    """Whether `e` is full of `number` and broadcasts nothing. A complex `inf` times 1 is `nan`."""
    return lambda m: (
        (number == 0 or is_real(m)) and covers(m[x], m[e]) and (c not in m or bool((m[c] == number).all()))
    )


ZEROS, ONES = all_of(0, mt.zeroslike), all_of(1, mt.oneslike)

plus_zero = Rule(any_of(x + ZEROS, x - ZEROS), x, when=holds_only(0), name="plus_zero")
"""`x + 0`, `x - 0` → `x`. Left by default offsets and by gradients."""

times_one = Rule(any_of(x * ONES, x / ONES), x, when=holds_only(1), name="times_one")
"""`x * 1`, `x / 1` → `x`. Left by default scales, and by the seed of every gradient."""

and_true = Rule(any_of(mt.logicaland(x, True), mt.logicalor(x, False)), x, name="and_true")
"""`logical_and(x, True)`, `logical_or(x, False)` → `x`. Left by masks that are built up in a loop."""

double_negation = Rule(
    any_of(mt.neg(mt.neg(x)), mt.logicalnot(mt.logicalnot(x)), mt.invert(mt.invert(x))),
    x,
    name="double_negation",
)
"""`-(-x)`, `~(~x)` → `x`. Left where a loss negates a negated likelihood."""

plus_negative = Rule(x + -y, x - y, when=is_float, name="plus_negative")
"""`x + (-y)` → `x - y`. One op does the work of two."""

minus_negative = Rule(x - -y, x + y, when=is_float, name="minus_negative")
"""`x - (-y)` → `x + y`. One op does the work of two."""


def stays_in_place(m: Match) -> bool:
    """An `Identity` that names another device is there to move the tensor."""
    return m.root.op.node_def.device in ("", m[x].op.node_def.device)


identity = Rule(mt.identity(x), x, when=stays_in_place, name="identity")
"""`identity(x)` → `x`. It hides `x` from other rules."""

sum_of_one = Rule(mt.addn([x]), x, name="sum_of_one")
"""`add_n([x])` → `x`. Left by code that sums a list of losses."""

RULES = cautious(
    plus_zero, times_one, and_true, double_negation, plus_negative, minus_negative, identity, sum_of_one
)
