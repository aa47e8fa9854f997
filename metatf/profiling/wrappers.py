"""Wraps an op in a library function, so that its node has the type that the user chose."""

from __future__ import annotations

import itertools

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from metatf._tf import definition, eager_function, gradient_function, graph_functions, registered_op_def
from metatf.meta import TFlowMetaOpDef
from metatf.meta.facts import shapes_of
from metatf.meta.terms import SHAPE_HINT, Attr, Attrs, Op, make_node_def, make_op
from metatf.ops import values
from metatf.rewriting import Match

_differentiable: set[str] = set()
"""The names that have `_gradient` in TensorFlow's registry, which lasts as long as the process."""


def obstacle(op: Op) -> str | None:
    """Why `op` cannot be moved into a function, or `None` if it can."""
    schema, dtypes = op.op_def.schema, [*(tensor.dtype for tensor in op.flat), *(op.dtypes or [None])]
    if schema.may_call:
        return "it calls a function already, or is of an unknown type"
    if not schema.pure or not op.flat:
        return "it is an input, a constant, stateful or part of version 1 control flow"
    if op.node_def.attr.custom_gradient:
        return "it has a custom gradient"
    if None in dtypes or any(dtype in (tf.resource, tf.variant) for dtype in dtypes):
        return "it works on handles, or on tensors of unknown dtype"
    return None


def wrapped(op: Op, wanted: str, match: Match) -> Op:
    """`op` as a call of a function named `wanted`, with a suffix if that name means something else."""
    runs_eagerly = match.graph is not None and match.graph.building_function
    defined = match.memo.setdefault(wrapped, {})
    for name in itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(1))):
        function = _definition(op, name)
        # All the functions that run eagerly share one library.
        taken = [
            defined.get(name),
            match.functions.get(name),
            eager_function(name) if runs_eagerly else None,
        ]
        is_free = all(other is None or _same(definition(other), function) for other in taken)
        if is_free and not registered_op_def(name) and _make_differentiable(name):
            break
    defined[name] = function
    op_def, old = TFlowMetaOpDef(function.signature), op.node_def
    private = {key: value for key, value in old.attr.given.items() if key[0] == "_"}
    if len(shapes := shapes_of(op)) == len(op.outputs):  # inference does not look into a function
        private[SHAPE_HINT] = values.AttrList(map(tf.TensorShape, shapes))
    attr = Attrs(op_def, private)
    node_def = make_node_def(
        name, old.name, attr, old.device, None, {name: function}, old.extra, old.spelling
    )
    return make_op(op_def, node_def, op.flat, op.control_inputs)


def _definition(op: Op, name: str) -> FunctionDef:
    function = FunctionDef(signature={"name": name})
    function.attr["_noinline"].b = True
    attr = op.node_def.attr
    node = function.node_def.add(name=name, op=op.type)  # `profile` knows the kernel by this name
    for key in attr.schema.attrs:
        node.attr[key].CopyFrom(values.encode(attr[key], attr.schema.kinds[key]))
    for index, tensor in enumerate(op.flat):
        node.input.append(f"input_{index}")
        function.signature.input_arg.add(name=node.input[-1], type=tensor.dtype.base_dtype.as_datatype_enum)
    for index, (tensor, port) in enumerate(zip(op.outputs, attr.schema.ports(attr.get), strict=True)):
        function.signature.output_arg.add(name=f"output_{index}", type=tensor.dtype.as_datatype_enum)
        function.ret[f"output_{index}"] = f"{name}:{port}"
    return function


def _same(a: FunctionDef, b: FunctionDef) -> bool:
    def outline(function: FunctionDef) -> list[object]:
        return [(node.op, node.input, _public_attrs(node)) for node in function.node_def]

    return outline(a) == outline(b) and a.ret == b.ret


def _public_attrs(node: NodeDef) -> Attrs:
    """The attrs of a node, with any defaults that saving has stripped."""
    return Attrs(TFlowMetaOpDef(node.op), {key: value for key, value in node.attr.items() if key[0] != "_"})


def _make_differentiable(name: str) -> bool:
    """Register the gradient for ops of type `name`. It fails if someone else has."""
    if name not in _differentiable:
        try:
            tf.RegisterGradient(name)(_gradient)
        except KeyError:
            return False
        _differentiable.add(name)
    return True


def _gradient(call: tf.Operation, *upstream: tf.Tensor) -> list[tf.Tensor | None]:
    """The gradient of the op inside. TensorFlow's own, `SymbolicGradient`, knows few ops."""
    entry = graph_functions(call.graph).get(call.type)
    function = eager_function(call.type) if entry is None else definition(entry)
    if function is None or [node.name for node in function.node_def] != [call.type]:
        raise LookupError(f"rename_type has used the name {call.type!r}, but this function is not its own.")
    inner = _InnerOp(call, function.node_def[0])
    differentiate = gradient_function(inner)
    return [None] * len(call.inputs) if differentiate is None else differentiate(inner, *upstream)


class _InnerOp:
    """What a gradient function sees: the call's tensors, with the type and attrs of the op inside."""

    def __init__(self, call: tf.Operation, node: NodeDef) -> None:
        self._call = call
        self.type, self.node_def = node.op, node

    def get_attr(self, key: str) -> object:
        attr = _public_attrs(self.node_def)
        if key not in attr:
            raise ValueError(f"{self.type} has no attr {key!r}.")
        return _as_get_attr_gives(attr[key])

    def __getattr__(self, name: str) -> object:
        return getattr(self._call, name)


def _as_get_attr_gives(value: Attr) -> object:
    if isinstance(value, tuple):
        return list(map(_as_get_attr_gives, value))
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    return value.as_proto() if isinstance(value, tf.TensorShape) else value
