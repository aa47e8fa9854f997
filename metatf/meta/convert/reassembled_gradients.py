"""Repairs the custom gradient of an `IdentityN` that was taken apart and rebuilt, as etuples does.

Such an op has only the name of its gradient, which reads the tensors that it was traced with.
"""

from __future__ import annotations

import tensorflow as tf

from metatf import _tf
from metatf.meta.convert import gradients
from metatf.meta.convert.conversion import metatize
from metatf.meta.terms.attrs import CUSTOM_GRADIENT
from metatf.meta.terms.core import Op, original_of
from metatf.meta.terms.traversal import postorder


def reconnect(op: Op, operation: tf.Operation) -> None:
    """Have the gradient of `operation`, just built from `op`, read its own tensors, or else raise."""
    if not gradients.wraps_a_gradient(op) or gradients.is_portable(op) or original_of(op) is not None:
        return
    if gradients.graphs_read_by(op) == set():
        return
    traced = gradients.traced_operation(op)
    gradient = traced and gradients.Gradient.of(traced)
    closure = _closure_for(operation, traced, gradient) if traced and gradient else None
    if gradient is None:
        new = gradients.refusing(op, "it cannot be traced. Call its function on the edited tensors")
    elif closure is None:
        reason = "the ops inside it have changed. Use `rewrite`, `rewriteo` or `fixpointo`"
        new = gradients.refusing(op, reason)
    else:
        new = gradients.portable(op, list(map(metatize, closure)), gradient)
    name = new.node_def.attr[CUSTOM_GRADIENT]
    _tf.set_attr(operation, CUSTOM_GRADIENT, tf.compat.v1.AttrValue(s=name.encode()))
    if closure is not None:
        gradients.bind(operation, closure)


def _closure_for(
    operation: tf.Operation, traced: tf.Operation, gradient: gradients.Gradient
) -> list[tf.Tensor] | None:
    """The tensors that replace the gradient's closure; `None` if the formula differs from `traced`."""
    if len(operation.inputs) != len(traced.inputs):
        return None
    # The inputs are results and then arguments, and only an argument gets a gradient.
    results = next((at for at, g in enumerate(gradient.function.structured_outputs) if g is not None), 1)
    pairs = list(zip(traced.inputs, operation.inputs, strict=True))
    became, pending = {id(old): new for old, new in pairs[results:]}, pairs[:results]
    for old, new in pending:
        if id(old) not in became and old is not new:
            if not _are_alike(old, new):
                return None
            became[id(old)] = new
            pending += zip(old.op.inputs, new.op.inputs, strict=True)
    moved = [old.op for old, new in pairs[results:] if old is not new]
    staying = [tensor for tensor in gradient.closure if id(tensor) not in became]
    is_stale = any(op.obj in moved for op in postorder(map(metatize, staying)))
    if is_stale or any(tensor.graph is not operation.graph for tensor in staying):
        return None
    return [became.get(id(tensor), tensor) for tensor in gradient.closure]


def _are_alike(old: tf.Tensor, new: tf.Tensor) -> bool:
    first, second = metatize(old.op), metatize(new.op)
    if (first.type, len(first.flat), old.value_index) != (second.type, len(second.flat), new.value_index):
        return False
    return bool(first.node_def.attr.essential() == second.node_def.attr.essential())
