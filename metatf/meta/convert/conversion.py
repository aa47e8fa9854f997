"""`mt(obj)`: the term for a TensorFlow, NumPy or Python object."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from etuples.core import ExpressionTuple
from multipledispatch import Dispatcher
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from unification import Var

from metatf import _tf
from metatf.errors import TermError
from metatf.meta.convert import eager, live
from metatf.meta.convert.reading import NodeReader
from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.core import Op, Tensor, hooks, make_leaf, make_op, make_tensor
from metatf.meta.terms.dtypes import constant, literal, typed_op
from metatf.meta.terms.node_def import TFlowMetaNodeDef, make_node_def
from metatf.meta.terms.symbol import TFlowMetaOpDef, TFlowMetaSymbol, TFlowMetaTensorShape, remember
from metatf.meta.terms.types import TensorLike, TensorTerm, Term
from metatf.meta.terms.variables import is_var

metatize = Dispatcher("metatize")
metatize.add((TFlowMetaSymbol,), lambda term: term)
metatize.add((Var,), lambda variable: variable)
metatize.add((OpDef,), TFlowMetaOpDef)
metatize.add((tf.TensorShape,), TFlowMetaTensorShape)
metatize.add((tf.Operation,), lambda op: live.read([op])[0])
metatize.add((_tf.SymbolicTensor,), lambda t: make_tensor(live.read([t.op])[0], t.value_index))
metatize.add(((np.ndarray, np.generic),), constant)
metatize.add((ExpressionTuple,), lambda expression: metatize(expression.evaled_obj))


@metatize.register(object)
def _other(obj: object) -> Tensor:
    wrapped = getattr(obj, "value", None)  # a Keras variable
    if isinstance(wrapped, tf.Variable):
        return metatize(wrapped)
    hint = " Call it on its inputs, as in mt.nn.gelu(x)." if callable(obj) else ""
    raise TermError(f"There is no term for a {type(obj).__name__}.{hint}")


@metatize.register((tf.Graph, GraphDef, MetaGraphDef, _tf.ConcreteFunction))
def _program(program: tf.Graph | GraphDef | MetaGraphDef | _tf.ConcreteFunction) -> object:
    # `graph/` reads whole programs. It is a higher layer, so it is reached by a hook.
    return hooks.read_program(program)


@metatize.register(NodeDef)
def _node_def(proto: NodeDef) -> TFlowMetaNodeDef:
    node_def = NodeReader({}).node_def(proto)
    remember(node_def, "_obj", proto)
    return node_def


@metatize.register(_tf.EagerTensor)
def _eager(tensor: tf.Tensor) -> Tensor:
    if tensor.dtype not in (tf.resource, tf.variant):
        return constant(eager.array_of(tensor), source=(tensor,))
    return _external("Placeholder", {"dtype": tensor.dtype, "shape": tensor.shape}, (tensor,))


def _external(op_type: str, attrs: dict[str, Any], source: tuple[Any, ...]) -> Tensor:
    """A term for an eager handle, which a function captures rather than rebuilds."""
    return make_leaf(Attrs.of(TFlowMetaOpDef(op_type), attrs), token=id(source[0]), source=source)


def handle_of(variable: tf.Variable) -> Tensor:
    """The term for a resource variable's handle."""
    if not isinstance(variable.handle, _tf.EagerTensor):
        return metatize(variable.handle)
    attrs = {"dtype": variable.dtype, "shape": variable.shape}
    return _external("VarHandleOp", attrs, (variable.handle, variable))


@metatize.register(tf.Variable)
def _variable(variable: tf.Variable) -> Tensor:
    if not hasattr(variable, "handle"):
        return metatize(variable.value())
    op_def = TFlowMetaOpDef("ReadVariableOp")
    node_def = make_node_def(op_def.name, None, Attrs.of(op_def, {"dtype": variable.dtype}))
    dims = TFlowMetaTensorShape(variable.shape).dims
    return make_tensor(make_op(op_def, node_def, (handle_of(variable),), (), (variable,), None, (dims,)), 0)


@metatize.register((bool, int, float, complex, str, bytes))
def _python_value(value: TensorLike) -> Tensor:
    try:
        array = np.array(value)
    except ValueError as error:
        raise TermError(f"This list is not a tensor: {error}") from error
    if isinstance(value, np.generic) or array.dtype.kind in "bUS":
        return constant(array if array.dtype.kind not in "US" else np.array(value, object))
    if array.dtype.kind not in "iufc":
        raise TermError(f"No dtype holds {value!r}.")
    return literal(array if array.size else array.astype(np.int64))


@metatize.register((list, tuple))
def _sequence(items: Sequence[TensorLike]) -> Tensor | Sequence[TensorTerm]:
    if all(isinstance(item, int | float | complex | str | bytes) for item in tf.nest.flatten(items)):
        return _python_value(items)
    if all(isinstance(item, np.ndarray | np.generic) for item in items):
        return constant(np.array(items))
    return tuple(map(metatize, items)) if isinstance(items, tuple) else list(map(metatize, items))


def as_tensor(value: TensorLike) -> TensorTerm:
    """What stands as an op's input for `value`: a tensor's term, or a logic variable."""
    if type(value) is Tensor or is_var(value):
        return value
    term = metatize(value)
    if isinstance(term, list | tuple):
        op_def = TFlowMetaOpDef("Pack")
        node_def = make_node_def("Pack", None, Attrs(op_def, {}))
        return make_tensor(typed_op(op_def, node_def, (tuple(map(as_tensor, term)),)), 0)
    if not (type(term) is Tensor or is_var(term)):
        hint = " Call it on its inputs, as in mt.relu(x)." if callable(term) else ""
        raise TermError(f"A tensor is needed here, not {term!r}.{hint}")
    return term


def as_op(value: Term | tf.Operation | tf.Tensor) -> Op | Var:
    """What stands as a control input for `value`: an op's term, or a logic variable."""
    term = metatize(value)
    term = term.op if type(term) is Tensor else term
    if not (type(term) is Op or is_var(term)):
        raise TermError(f"A control input must be an op or a tensor, not a {type(term).__name__}.")
    return term
