"""Writes terms as a person would, with Python's operators, for the lines of a proof."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from metatf.meta.facts import value_of
from metatf.meta.terms.core import Op, Tensor
from metatf.meta.terms.describing import as_keywords
from metatf.meta.terms.traversal import postorder

_INFIX = {
    "Add": "+", "AddV2": "+", "Sub": "-", "Mul": "*", "RealDiv": "/", "Pow": "**",
    "MatMul": "@", "BatchMatMul": "@", "BatchMatMulV2": "@",
}  # fmt: skip
_FLIPS = {"transpose_a": 0, "transpose_b": 1, "adj_x": 0, "adj_y": 1}
_LONGEST = 400


def formulas(terms: Sequence[Tensor]) -> list[str]:
    """A line for each term. An operation inside another has brackets, since the grouping is the point."""
    texts: dict[int, str] = {}
    unnamed = 0

    def text_of(tensor: Tensor) -> str:
        return texts[id(tensor.op)] + ("" if tensor.op.has_one_output else f"[{tensor.value_index}]")

    for op in postorder(terms):
        operands = list(map(text_of, op.flat))
        if op.type == "Const" and (text := _constant(op)):
            pass
        elif not op.flat or op.type == "ReadVariableOp":
            unnamed += op.name is None
            text = op.name or f"{op.type.lower()}_{unnamed}"
        elif op.type in _INFIX:
            text = _infix(op, operands)
        else:
            text = f"{op.type}({', '.join([*operands, *as_keywords(op)])})"
        texts[id(op)] = text if len(text) <= _LONGEST else f"{op.type}(...)"
    return list(map(text_of, terms))


def _constant(op: Op) -> str | None:
    value = None if op.node_def.attr.holds_weights() else value_of(op.outputs[0])
    if value is None or value.size > 8:
        return None
    return np.array2string(value, separator=", ", formatter={"float_kind": "{:g}".format}).replace("\n", "")


def _infix(op: Op, operands: list[str]) -> str:
    sides = [
        f"({text})" if it.op.type in _INFIX else text for it, text in zip(op.flat, operands, strict=True)
    ]
    for flag, side in _FLIPS.items():
        if op.node_def.attr.get(flag):
            sides[side] += (
                ".H" if flag.startswith("adj") and getattr(op.outputs[0].dtype, "is_complex", False) else ".T"
            )
    return f" {_INFIX[op.type]} ".join(sides)
