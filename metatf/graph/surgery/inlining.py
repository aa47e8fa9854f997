"""Puts the bodies of nested `tf.function`s in place of their calls, so that a model is one graph."""

from __future__ import annotations

from typing import Any

from metatf.graph.program.body import Body, Edit, Editor, identity, recolocated, tidied
from metatf.graph.program.gradients import with_portable_gradients
from metatf.graph.targets.kinds import adapter_for
from metatf.graph.targets.live_functions import callee
from metatf.meta import mt
from metatf.meta.terms.core import Op, make_op, original_of
from metatf.ops import traits


def inlined(function: Any) -> Any:
    """A `ConcreteFunction` that computes what `function` does, and has calls only for `cond` and loops."""
    # An edit reaches a callee before its caller, so one level at a time opens them all.
    return adapter_for(function).transform(Edit(_without_calls))


def _without_calls(body: Body) -> Body:
    editor = Editor()
    for op in body.ops:
        current = editor.rebuild(op)
        if op.type in traits.CALLS:
            results, effects = _opened(current)
            waits = (*current.control_inputs, *effects)
            for index, result in enumerate(results):
                editor.replace(op, index, identity([result], None, waits).output(0) if waits else result)
            editor.replace(op, None, mt.NoOp(control_inputs=waits))
    return tidied(body, editor.finish(body))


def _opened(call: Op) -> tuple[list[Any], list[Any]]:
    """The results and the effects of the function that `call` calls, over the call's own inputs."""
    function = callee(call, call.node_def.attr["f"].name)
    body = with_portable_gradients(function.read())
    editor = Editor()
    for parameter, argument in zip(body.inputs, call.flat, strict=True):
        editor.replace(parameter, 0, argument)
    for op in body.ops:
        if id(op) not in editor.replaced:
            new = recolocated(editor.rebuild(op), lambda _: None)
            waits = () if op.op_def.schema.pure else call.control_inputs
            controls = new.control_inputs + waits
            editor.ops[id(op)] = make_op(new.op_def, new.node_def, new.flat, controls, None, original_of(op))
    results, effects = function.split_outputs(body)
    return list(map(editor.value, results)), list(map(editor.value, effects))
