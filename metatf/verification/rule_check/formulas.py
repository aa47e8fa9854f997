"""A small graph on one line, with the attrs and constants that a counter-example may turn on."""

from __future__ import annotations

import numpy as np

from metatf.graph.targets.types import Target
from metatf.meta.terms.core import Op, Value, op_of
from metatf.meta.terms.describing import as_keywords
from metatf.meta.terms.dtypes import constant_value
from metatf.meta.terms.traversal import postorder
from metatf.running.traces import results_of
from metatf.verification.comparison import elements

_LONGEST = 400


def formula(target: Target) -> str:
    """What a target computes, as nested calls. It is cut short if it is long."""
    results = results_of(target)
    texts: dict[int, str] = {}

    def text(value: Value) -> str:
        index = getattr(value, "value_index", 0)
        return texts[id(op_of(value))] + (f"[{index}]" if index else "")

    for op in postorder(results):
        call = _leaf(op) or f"{op.type}({', '.join([*map(text, op.flat), *as_keywords(op)])})"
        texts[id(op)] = call if len(call) <= _LONGEST else f"{op.type}(...)"
    return ", ".join(map(text, results[:8]))


def _leaf(op: Op) -> str | None:
    if op.type == "Const":
        value = np.asarray(constant_value(op.outputs[0]))
        return f"Const<{', '.join(map(str, value.shape))}>" if value.size > 8 else elements(value)
    if op.type != "Placeholder":
        return None
    dims = op.outputs[0].shape.dims
    name = op.name or "input"
    if dims is None:
        return f"{name}<unknown rank>"
    return f"{name}<{', '.join(map(str, dims))}>" if None in dims else name
