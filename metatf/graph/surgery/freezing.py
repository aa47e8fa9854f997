"""`freeze`: a function whose variables are constants."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from metatf import _tf
from metatf.errors import MetaReificationError, TargetError
from metatf.graph.program.body import Body, Edit, Editor, map_ops, tidied
from metatf.graph.targets.adapters import ConcreteAdapter
from metatf.graph.targets.kinds import adapter_for
from metatf.graph.targets.live_functions import LiveEditor, LiveFunction
from metatf.meta import mt
from metatf.meta.convert.building import describe
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op, make_op
from metatf.ops import traits

_WRITES = ("Assign", "DestroyResource", "Resource", "Rng", "Stateful")


@rare_collections()
def freeze(concrete_function: Any) -> _tf.ConcreteFunction:
    """A `ConcreteFunction` with the same signature, and the variables' current values as constants.

    It also takes a `tf.function` or Keras model that has exactly one trace. A function that writes to a
    variable cannot be frozen, and raises `TargetError`.
    """
    adapter = adapter_for(concrete_function)
    traces = adapter.traces() if isinstance(adapter, ConcreteAdapter) else []
    if len(traces) != 1:
        raise TargetError("freeze takes one ConcreteFunction: pass `f.get_concrete_function(*inputs)`.")
    (concrete,) = traces
    for body in adapter.bodies():
        for op in filter(_writes_a_variable, body.ops):
            place = f" in the function {body.function!r}" if body.function else ""
            raise TargetError(f"Cannot freeze a function that assigns to a variable: {describe(op)}{place}.")
    reading = LiveEditor(Edit(lambda body: tidied(body, map_ops(body, _as_plain_read)))).concrete(concrete)
    try:
        flat = _tf.convert_variables_to_constants_v2(
            reading, lower_control_flow=False, aggressive_inlining=True
        )
        adapter_for(flat).bodies()  # TensorFlow can leave a branch that still expects a variable
    except (ValueError, TypeError, KeyError, tf.errors.OpError) as error:
        raise MetaReificationError(f"TensorFlow cannot freeze this function: {error}") from error
    editor, function = LiveEditor(Edit(_without_reads, enters_functions=False)), LiveFunction.of(flat)
    graph, _ = editor.function_graph(function, editor.portable(function.read())[0])
    return _tf.concrete_with_interface(concrete, graph)


def _writes_a_variable(op: Op) -> bool:
    return op.type.startswith(_WRITES) and op.type not in traits.READS and op.type not in traits.CALLS


def _as_plain_read(op: Op) -> Op:
    """TensorFlow's converter only handles whole reads inside a branch or a loop."""
    attr, name = op.node_def.attr, op.node_def.name
    if op.type not in ("ResourceGather", "ResourceGatherNd"):
        return op
    value = mt.ReadVariableOp(op.flat[0], attr["dtype"], control_inputs=op.control_inputs)
    if op.type == "ResourceGatherNd":
        return mt.GatherNd(value, op.flat[1], name=name).op
    return mt.GatherV2(value, op.flat[1], attr["batch_dims"], attr["batch_dims"], name=name).op


def _without_reads(body: Body) -> Body:
    """Drop the `Identity` that each read has become, and the control edges that ordered the reads."""
    editor = Editor()
    for op in body.ops:
        new = editor.rebuild(op)
        controls = tuple(dep for dep in new.control_inputs if dep.deps or dep.type not in ("Const", "NoOp"))
        if len(controls) < len(new.control_inputs):
            new = editor.ops[id(op)] = make_op(op.op_def, new.node_def, new.flat, controls, origin=op.source)
        is_read = new.type == "Identity" and new.flat[0].op.type == "Const"
        if is_read and not controls and not new.node_def.attr.custom_gradient:
            editor.replace(op, 0, new.flat[0])
    return tidied(body, editor.finish(body))
