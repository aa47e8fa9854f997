"""The `repr` of a term: a short text that reads as a call."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from metatf.meta.terms.core import Op, Tensor, attrs_of, op_of
from metatf.meta.terms.types import Term

_DEPTH = 3
_OPERANDS = 6
_ELEMENTS = 8


def as_call(term: Term, depth: int = _DEPTH) -> str:
    """A term as a call, cut off below `depth`. An input that has a name is shown by it."""
    op = op_of(term)
    if op is None:
        return f"{term.op}:{term.value_index}" if isinstance(term, Tensor) else repr(term)
    attr = attrs_of(op)
    if op.type == "Const" and attr is not None and not attr.holds_weights():
        value = attr.get("value")
        if isinstance(value, np.ndarray) and value.size <= _ELEMENTS:
            return " ".join(str(value if attr.number is None else attr.number).split())
    if depth < _DEPTH and isinstance(op.name, str):
        return repr(term.name)
    inputs = "..." if depth == 0 else _as_calls(op.flat, depth - 1)
    name = "" if op.name is None else f"{', ' if inputs else ''}name={op.name!r}"
    index = getattr(term, "value_index", 0)
    return f"{op.type}({inputs}{name})" + (f":{index}" if index != 0 else "")


def as_keywords(op: Op) -> list[str]:
    """The op's settings, each as `key=value`."""
    attr = op.node_def.attr
    shown = {key: attr[key] for key in attr.settings()}
    return [f"{key}={value.name if isinstance(value, tf.DType) else value}" for key, value in shown.items()]


def _as_calls(terms: tuple[Term, ...], depth: int) -> str:
    shown = ", ".join(as_call(term, depth) for term in terms[:_OPERANDS])
    return shown if len(terms) <= _OPERANDS else f"{shown}, ..."
