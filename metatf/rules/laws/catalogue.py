"""The list of all the shipped laws."""

from metatf.rewriting.law import Law
from metatf.rules.laws import algebra, distances, elementwise, joining, linear, one_hot, selection

LAWS: list[Law] = [
    law
    for module in (algebra, distances, selection, one_hot, joining, linear, elementwise)
    for law in module.LAWS
]
"""Equations of tensor algebra, for `optimize` and `prove`. They hold for real numbers, and `optimize` uses
them only where the new form is as accurate as the old."""

DIRECTIONS = frozenset(rule for law in LAWS for rule in law.rules)
