"""The list of all the shipped laws."""

from metatf.rewriting import Law
from metatf.rules.laws import (
    concatenation,
    distances,
    elementwise,
    factoring,
    linear,
    one_hot,
    regrouping,
    selection,
)

LAWS: list[Law] = [
    law
    for module in (regrouping, factoring, distances, selection, one_hot, concatenation, linear, elementwise)
    for law in vars(module).values()
    if isinstance(law, Law)
]
"""Equations of tensor algebra, for `optimize` and `prove`. They hold for real numbers, and `optimize` uses
them only where the new form is as accurate as the old."""

DIRECTIONS = frozenset(rule for law in LAWS for rule in law.rules)
