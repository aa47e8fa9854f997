"""Recognizes dropout: a formula of a uniform draw that zeroes some elements, and scales the others up."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from metatf.patterns.recognition import formulas
from metatf.patterns.recognition.nodes import Layer, Node, nearby

ROOTS = frozenset(["Mul", "RealDiv", "Select", "SelectV2"])

_DRAWS = frozenset(["RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2"])
_COMPARISONS = frozenset(["Greater", "GreaterEqual", "Less", "LessEqual"])
_ANY_THRESHOLD = 0.3
_X = np.array([-3.0, 0.5, 2.0, 7.0, -1.0, 4.0])


def recognize(root: Node) -> Layer | None:
    """Its operands are `x` and the rate."""
    around = list(nearby(root, formulas.is_elementwise))
    for draw, threshold in _decisions(around):
        fixed = formulas.number(threshold)
        level = _ANY_THRESHOLD if fixed is None else fixed
        for rate, edge, keeps_above in (
            (level, level, True),
            (1 - level, 1 - level, True),
            (1 - level, level, False),
        ):
            if not 0 <= rate < 1:
                continue
            draws = np.clip([0.001, edge / 2, edge - 0.01, edge + 0.01, (1 + edge) / 2, 0.999], 0.001, 0.999)
            expected = np.where((draws > edge) == keeps_above, _X / (1 - rate), 0)
            for x in around[1:]:
                given = {x: _X, draw: draws} | ({threshold: np.asarray(level)} if fixed is None else {})
                if x.type != "Const" and formulas.computes(root, given, expected, (draw, threshold)):
                    found = threshold if rate == level else _complement(threshold) if fixed is None else rate
                    return Layer(root, (x, found), [*formulas.formula_of(root, given), draw])
    return None


def _decisions(nodes: list[Node]) -> Iterator[tuple[Node, Node]]:
    """Each draw with what it is compared to. Version 1 compares by `floor(keep_probability + draw)`."""
    for node in nodes:
        if node.type in _COMPARISONS:
            sides = node.inputs
        elif node.type == "Floor" and node.inputs[0].type in ("Add", "AddV2"):
            sides = node.inputs[0].inputs
        else:
            continue
        for side, threshold in sides, sides[::-1]:
            yield from (
                (draw, threshold) for draw in nearby(side, formulas.is_arithmetic) if draw.type in _DRAWS
            )


def _complement(node: Node) -> Node | None:
    """`rate`, if `node` is `1 - rate`."""
    return node.inputs[1] if node.type == "Sub" and formulas.number(node.inputs[0]) == 1 else None
