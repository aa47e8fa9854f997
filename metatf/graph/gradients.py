"""Keeps `tf.custom_gradient` working in a copy of its graph.

A custom gradient is a Python closure over tensors of the graph that it was traced in, which a copy cannot
use. So those tensors become further inputs of its `IdentityN`, and a new gradient reads them there.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from metatf import _tf
from metatf.graph.body import Body, Editor
from metatf.meta.attrs import CUSTOM_GRADIENT
from metatf.meta.conversion import metatize
from metatf.meta.dtypes import typed_op
from metatf.meta.terms import Op, original_of
from metatf.meta.traversal import postorder


class CustomGradients:
    """The custom gradients of one live graph."""

    def __init__(self) -> None:
        self._latest: dict[str, tf.Operation] = {}

    def detach(self, body: Body) -> Body:
        """`body`, with the tensors that its custom gradients close over made explicit."""
        found = {id(op): traced for op in body.ops if op.guarded and (traced := _traced_gradient(op))}
        if not found:
            return body
        closures = {
            key: [
                body.lookup(t.name) if t.op.name in body.by_name else metatize(t)
                for t in gradient.captured_inputs
                if _is_in(t, body.graph)
            ]
            for key, gradient in found.items()
        }
        editor = Editor()
        for op in postorder([*(t for tensors in closures.values() for t in tensors), *body.ops]):
            new = editor.rebuild(op)
            if closures.get(id(op)):
                name = self._register(found[id(op)], len(op.flat), body.graph)
                node_def = new.node_def.replace(attr=new.node_def.attr.updated({CUSTOM_GRADIENT: name}))
                inputs = (*new.flat, *map(editor.value, closures[id(op)]))
                editor.ops[id(op)] = typed_op(op.op_def, node_def, (inputs,), new.control_inputs)
        return editor.finish(body)

    def _register(self, gradient: _tf.ConcreteFunction, count: int, graph: tf.Graph | None) -> str:
        name = f"CustomGradient-{_tf.unique_id()}"
        latest = self._latest

        @tf.RegisterGradient(name)
        def with_explicit_closure(op: tf.Operation | None, *upstream: Any) -> list[Any]:
            op = latest[name] if op is None else op  # tf.saved_model.save passes no op
            explicit = iter(op.inputs[count:])
            captures = [next(explicit) if _is_in(t, graph) else t for t in gradient.captured_inputs]
            given = [
                tf.zeros_like(output) if g is None else tf.convert_to_tensor(g)
                for g, output in zip(upstream[:count], op.outputs, strict=False)
            ]
            return [*_tf.call_flat(gradient, given, captures), *[None] * (len(op.inputs) - count)]

        latest[name] = None
        return name

    def attach(self, operations: list[Any]) -> None:
        """Note which new operations the gradients belong to."""
        for operation in operations if self._latest else ():
            if getattr(operation, "type", None) == "IdentityN" and CUSTOM_GRADIENT in operation.node_def.attr:
                self._latest[operation.get_attr(CUSTOM_GRADIENT).decode()] = operation


def _is_in(tensor: Any, graph: tf.Graph | None) -> bool:
    return isinstance(tensor, _tf.SymbolicTensor) and tensor.graph is graph


def _traced_gradient(op: Op) -> _tf.ConcreteFunction | None:
    original = original_of(op)
    if op.type != "IdentityN" or not op.node_def.attr.custom_gradient or original is None:
        return None
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in original.outputs]
    try:
        closure = _tf.gradient_function(original)
        return tf.function(lambda *g: list(closure(original, *g)), autograph=False).get_concrete_function(
            *specs
        )
    except Exception:
        return None  # it fails as loudly when someone differentiates the copy
