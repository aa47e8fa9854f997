"""The `repr` of a term: a short text that reads as a call."""

from __future__ import annotations

from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.core import Tensor, op_of
from metatf.meta.terms.types import Term

_DEPTH = 3
_OPERANDS = 6


def as_call(term: Term, depth: int = _DEPTH) -> str:
    """A term as a call, cut off below `depth`. An input that has a name is shown by it."""
    op = op_of(term)
    if op is None:
        return f"{term.op}:{term.value_index}" if isinstance(term, Tensor) else repr(term)
    attr = getattr(op.node_def, "attr", None)
    if op.type == "Const" and isinstance(attr, Attrs) and not attr.holds_weights():
        value = attr.get("value")
        if getattr(value, "size", 9) <= 8:
            return " ".join(str(value if attr.number is None else attr.number).split())
    if depth < _DEPTH and isinstance(op.name, str):
        return repr(term.name)
    inputs = "..." if depth == 0 else _as_calls(op.flat, depth - 1)
    name = "" if op.name is None else f"{', ' if inputs else ''}name={op.name!r}"
    index = getattr(term, "value_index", 0)
    return f"{op.type}({inputs}{name})" + (f":{index}" if index != 0 else "")


def _as_calls(terms: tuple[Term, ...], depth: int) -> str:
    shown = ", ".join(as_call(term, depth) for term in terms[:_OPERANDS])
    return shown if len(terms) <= _OPERANDS else f"{shown}, ..."
