"""TensorFlow's own shape inference, run on one op, for the cases that its family does not decide."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef

from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.symbol import dims_in
from metatf.ops.facts import Facts, Rejected
from metatf.ops.sizes import Dims

_LONGEST_AXIS = 32


class _Input(NamedTuple):
    """What TensorFlow's inference can use of an input's facts, in hashable form."""

    dtype: tf.DType
    dims: Dims
    value: bytes | None = None
    entries: Dims = None
    variable: Dims = None


def inferred_by_tensorflow(attr: Attrs, inputs: Sequence[Facts]) -> tuple[Dims, ...] | Rejected:
    """The static shape of each output of an op."""
    held_dtype = attr.get("dtype") if any(facts.variable is not None for facts in inputs) else None
    described = tuple(_described(facts, isinstance(held_dtype, tf.DType)) for facts in inputs)
    return _infer(attr.op_def.name, attr.small_wire(), described)


def _described(facts: Facts, knows_held_dtype: bool) -> _Input:
    dtype, dims = facts.dtype, facts.dims
    assert dtype is not None
    is_small = dims is not None and len(dims) <= 2 and all(n is not None and n <= _LONGEST_AXIS for n in dims)
    # Inference reads the values of small integers, such as axes, and the bounds of a range.
    if is_small and (dtype.is_integer or (dtype.is_floating and not dims)):
        value = facts.value()
        if value is not None:
            return _Input(dtype, dims, value.tobytes())
        if dims and isinstance(facts.entries, tuple):
            entries = tuple(entry if isinstance(entry, int) else None for entry in facts.entries)
            return _Input(dtype, dims, entries=entries)
    return _Input(dtype, dims, variable=facts.variable if knows_held_dtype else None)


@functools.lru_cache(maxsize=4096)
def _infer(op_type: str, wire: bytes, inputs: tuple[_Input, ...]) -> tuple[Dims, ...] | Rejected:
    graph_def = GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})
    node = graph_def.node.add(name=op_type.lstrip("_"), op=op_type)
    node.MergeFromString(wire)
    for key in [key for key in node.attr if key.startswith("_")]:
        del node.attr[key]

    def add(op_type: str, inputs: Sequence[str] = (), **attr: AttrValue) -> str:
        return graph_def.node.add(name=f"in_{len(graph_def.node)}", op=op_type, input=inputs, attr=attr).name

    def add_input(given: _Input) -> str:
        dtype = AttrValue(type=given.dtype.as_datatype_enum)
        if given.value is not None:
            array = np.frombuffer(given.value, given.dtype.as_numpy_dtype)
            return add(
                "Const", dtype=dtype, value=AttrValue(tensor=tf.make_tensor_proto(array, shape=given.dims))
            )
        if given.entries:
            parts = [add_input(_scalar(given.dtype, entry)) for entry in given.entries]
            return add("Pack", parts, T=dtype, N=AttrValue(i=len(parts)))
        if given.variable is not None:
            return add("VarHandleOp", dtype=node.attr["dtype"], shape=_shape_attr(given.variable))
        return add("Placeholder", dtype=dtype, shape=_shape_attr(given.dims))

    node.input.extend([add_input(given) for given in inputs])
    try:
        with tf.Graph().as_default():
            (operation,) = tf.graph_util.import_graph_def(graph_def, return_elements=[node.name], name="")
    except (ValueError, tf.errors.OpError) as error:
        return Rejected.because(str(error).split(" for '{{node")[0].partition("\n")[0])
    return tuple(dims_in(tensor.shape) for tensor in operation.outputs)


def _scalar(dtype: tf.DType, entry: int | None) -> _Input:
    return _Input(dtype, (), None if entry is None else np.array(entry, dtype.as_numpy_dtype).tobytes())


def _shape_attr(dims: Dims) -> AttrValue:
    return AttrValue(shape=tf.TensorShape(dims).as_proto())
