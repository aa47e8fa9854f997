"""The list of all the shipped laws."""

from metatf.rewriting.law import Law
from metatf.rules.laws import algebra, elementwise, joining, one_hot, selection

LAWS: list[Law] = algebra.LAWS + selection.LAWS + one_hot.LAWS + joining.LAWS + elementwise.LAWS
"""Equations of tensor algebra, for `optimize` and `prove`. They may change rounding, and where `inf` and
`nan` turn up."""
