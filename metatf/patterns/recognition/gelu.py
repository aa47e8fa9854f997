"""Recognizes a GELU: a formula of one tensor, around an `erf` or a `tanh`, that has the right values."""

from __future__ import annotations

import numpy as np

from metatf.patterns.recognition import sampling
from metatf.patterns.recognition.nodes import FoundLayer, ValueNode, nearby

ROOTS = frozenset(["Add", "AddV2", "Mul", "RealDiv", "Sub"])

_X = np.linspace(-5, 5, 41)
_TAILS = np.array([-100.0, -20, 20, 100])
"""At these points a GELU is 0 or `x`, however its constants were rounded."""
_WITH_ERF = _X * sampling.erfc(-_X / np.sqrt(2)) / 2
_WITH_TANH = _X * (1 + np.tanh(np.sqrt(2 / np.pi) * (_X + 0.044715 * _X**3))) / 2
_IS_APPROXIMATE = {"Erf": False, "Erfc": False, "Tanh": True, "Sigmoid": True}


def recognize(root: ValueNode, approximate: bool | None = None) -> FoundLayer | None:
    """The GELU that ends at `root`. Its operands are `x`, and whether it is the approximation."""
    for curve in nearby(root, sampling.is_arithmetic):
        is_approximate = _IS_APPROXIMATE.get(curve.type)
        if is_approximate is None or approximate not in (None, is_approximate):
            continue
        expected, in_tails = _WITH_TANH if is_approximate else _WITH_ERF, np.maximum(_TAILS, 0)
        for x in nearby(curve.inputs[0], sampling.is_elementwise):
            if (
                x.type != "Const"
                and sampling.computes(root, {x: _X}, expected, sampling.ROUNDED_CONSTANTS)
                and sampling.computes(root, {x: _TAILS}, in_tails, sampling.EXACT_CONSTANTS)
            ):
                return FoundLayer(root, (x, is_approximate), sampling.formula_of(root, {x: _X}))
    return None
