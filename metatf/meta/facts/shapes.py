"""Static shapes, from TensorFlow's shape inference, run one op at a time and only when asked."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef

from metatf.errors import LoadError
from metatf.meta.terms.attrs import SHAPE_HINT, Attrs
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op, Tensor, op_of
from metatf.meta.terms.dtypes import type_problem
from metatf.meta.terms.symbol import remember
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits

Dims = tuple[int | None, ...] | None
"""A size for each axis; `None` for an unknown size or rank."""

_SHAPE_ARITHMETIC_DEPTH = 6


class Rejected(tuple[Dims, ...]):
    """The shapes of an op that TensorFlow rejects: none, and the reason."""

    reason: str


def _rejected(reason: str) -> Rejected:
    rejected = Rejected()
    rejected.reason = reason
    return rejected


def dims_of(tensor: Any) -> Dims:
    """The static shape of a tensor. It is unknown where it depends on a logic variable."""
    op = op_of(tensor)
    if op is None or not isinstance(tensor.value_index, int):
        return None
    shapes = shapes_of(op)
    return shapes[tensor.value_index] if tensor.value_index < len(shapes) else None


def shapes_of(root: Op) -> tuple[Dims, ...]:
    """The static shape of each output, as far as any is known."""
    known = _known(root)
    if known is not None:
        return known
    with rare_collections():
        for op in postorder([root], lambda op: _known(op) is not None):
            remember(op, "shapes", _infer(op))
    return root.shapes


def _dims(shape: Any) -> Dims:
    return None if getattr(shape, "rank", None) is None else tuple(shape.as_list())


def _known(op: Op) -> tuple[Dims, ...] | None:
    if op.shapes is not None:
        return op.shapes
    made = op.source or op.origin
    if made is not None:
        return tuple(_dims(tensor.shape) for tensor in getattr(made, "outputs", made))
    attr = getattr(op.node_def, "attr", None)
    if type(attr) is Attrs and attr.has(SHAPE_HINT):
        hints = attr[SHAPE_HINT]
        remember(op, "shapes", tuple(map(_dims, hints)) if isinstance(hints, tuple) else ())
    return op.shapes


def _infer(op: Op) -> tuple[Dims, ...]:
    if op.type in traits.SHAPE_PRESERVING:
        return (dims_of(op.flat[0]),)
    if not _is_concrete(op):
        return ()
    if op.type == "Const":
        value = op.node_def.attr.given.get("value")
        stored = getattr(value, "tensor", value)
        if hasattr(stored, "tensor_shape"):
            return (tuple(max(dim.size, 0) for dim in stored.tensor_shape.dim),)
        return (getattr(value, "shape", None),)
    problem = type_problem(op)
    result = _rejected(problem) if problem else _run_inference(_recipe(op, _SHAPE_ARITHMETIC_DEPTH))
    # The stand-ins for its inputs may be all that is wrong with an op that needs a real variable.
    return () if isinstance(result, Rejected) and not op.op_def.schema.pure else result


def _is_concrete(op: Op) -> bool:
    attr = getattr(op.node_def, "attr", None)
    return (
        type(attr) is Attrs
        and attr.ground
        and not attr.schema.may_call
        and all(type(tensor) is Tensor and isinstance(tensor.dtype, tf.DType) for tensor in op.flat)
    )


def _recipe(op: Op, depth: int) -> tuple[Any, ...]:
    """All that an op's shapes depend on, in hashable form: its attrs and what is known of its inputs."""
    return op.type, op.node_def.attr.wire()[0], tuple(_ingredient(tensor, depth) for tensor in op.flat)


def _ingredient(tensor: Tensor, depth: int) -> tuple[Any, ...]:
    op, dtype, dims = tensor.op, tensor.dtype.base_dtype, dims_of(tensor)
    is_small = dims is not None and len(dims) <= 2 and all(size is not None and size <= 32 for size in dims)
    # Inference reads the values of small integers, such as axes, and follows the ops that compute shapes.
    matters = is_small and (dtype.is_integer or (op.type == "Const" and not dims))
    follows = (matters and op.op_def.schema.pure) or op.type == "VarHandleOp"
    if depth and follows and _is_concrete(op) and len(op.flat) <= 8 and not isinstance(op.shapes, Rejected):
        return _recipe(op, depth - 1), tensor.value_index
    return dtype.as_datatype_enum, dims


@functools.lru_cache(maxsize=4096)
def _run_inference(recipe: tuple[Any, ...]) -> tuple[Dims, ...]:
    graph_def = GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})

    def add(op_type: str, wire: bytes, ingredients: tuple[Any, ...]) -> str:
        inputs = [f"{add(*a)}:{b}" if isinstance(a, tuple) else add_placeholder(a, b) for a, b in ingredients]
        node = graph_def.node.add(name=f"{op_type}_{len(graph_def.node)}", op=op_type, input=inputs)
        node.MergeFromString(wire)
        for key in [key for key in node.attr if key.startswith("_")]:
            del node.attr[key]
        return node.name

    def add_placeholder(dtype: int, dims: Dims) -> str:
        attr = {"dtype": AttrValue(type=dtype), "shape": AttrValue(shape=tf.TensorShape(dims).as_proto())}
        return graph_def.node.add(name=f"input_{len(graph_def.node)}", op="Placeholder", attr=attr).name

    try:
        name = add(*recipe)
        with tf.Graph().as_default():
            (operation,) = tf.graph_util.import_graph_def(graph_def, return_elements=[name], name="")
    except (ValueError, LoadError, tf.errors.OpError) as error:
        return _rejected(str(error).split(" for '{{node")[0].partition("\n")[0])
    return tuple(_dims(tensor.shape) for tensor in operation.outputs)
