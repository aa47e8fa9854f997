"""The list of all the shipped laws."""

from metatf.extend import Law
from metatf.rules.laws import algebra, elementwise, joining, linear, one_hot, selection

LAWS: list[Law] = [
    law for module in (algebra, selection, one_hot, joining, linear, elementwise) for law in module.LAWS
]
"""Equations of tensor algebra, for `optimize` and `prove`. They may change rounding, and where `inf` and
`nan` turn up."""
