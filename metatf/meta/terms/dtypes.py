"""Constants, and the type attrs that an op takes from its inputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from metatf.meta.terms.attrs import SHAPE_HINT, Attrs
from metatf.meta.terms.core import Op, Tensor, assemble_op, attrs_of, make_leaf, make_tensor, op_of
from metatf.meta.terms.node_def import TFlowMetaNodeDef
from metatf.meta.terms.symbol import TFlowMetaOpDef
from metatf.meta.terms.traversal import postorder
from metatf.meta.terms.types import Input, TensorTerm, Term, Var
from metatf.meta.terms.variables import is_var
from metatf.ops import numbers, values
from metatf.ops.schema import Argument, Schema

CONST = TFlowMetaOpDef("Const")
_WEAK_CONST = frozenset(["dtype"])
_INTEGER_DIVISIONS = frozenset(["Div", "Mean", "Pow", "Reciprocal", "TruncateDiv"])
_MAX_IDENTITIES = 8
"""How many `Identity` ops `constant_value` looks through. With no bound, a chain takes quadratic time."""
_WIDENING = (tf.int32, tf.int64, tf.float32, tf.float64, tf.complex128)


def constant(value: np.ndarray | np.generic, source: tuple[tf.Tensor] | None = None) -> Tensor:
    """The constant with the dtype and value of a NumPy array."""
    array = values.frozen_array(value)
    return make_leaf(Attrs(CONST, {"dtype": tf.as_dtype(array.dtype), "value": array}), source=source)


def literal(number: np.ndarray, default: np.ndarray | None = None) -> Tensor:
    """A weak constant: Python numbers, which take the dtype of the operand beside them."""
    if default is None:
        default = numbers.held(number, numbers.default_dtype(number))
    assert default is not None
    attr = Attrs(CONST, {"dtype": tf.as_dtype(default.dtype), "value": default}, _WEAK_CONST, number=number)
    return make_leaf(attr)


def constant_value(tensor: Term) -> np.ndarray | None:
    """The value of a stored constant, also behind the `Identity` ops that freezing leaves; else `None`."""
    for _ in range(_MAX_IDENTITIES):
        if type(tensor) is not Tensor or is_var(tensor.op) or tensor.op.type != "Identity":
            break
        tensor = tensor.op.flat[0]
    if type(tensor) is not Tensor or is_var(tensor.op) or tensor.op.type != "Const":
        return None
    if getattr(tensor.op.node_def, "fed", False):
        return None
    attr = attrs_of(tensor.op)
    value = None if attr is None else attr.get("value")
    return value if isinstance(value, np.ndarray) else None


def cast_number(op: Op) -> np.ndarray | None:
    """The value of `tf.cast(0.5, dtype)`, which TensorFlow traces as the `Cast` of a float32 constant."""
    value = constant_value(op.flat[0]) if op.type == "Cast" and op.ground else None
    if value is None or value.dtype != np.float32 or value.ndim or op.node_def.attr["Truncate"]:
        return None
    dtype = op.node_def.attr["DstT"]
    return numbers.held(value, dtype) if dtype.is_floating else None


def weak_attr(tensor: TensorTerm) -> str | None:
    """The name of the type attr that gives a tensor its dtype, if that dtype is weak; else `None`."""
    attr = attrs_of(op_of(tensor))
    if attr is None or not attr.free or not attr.schema.pure or not attr.schema.outputs:
        return None
    outputs = attr.schema.outputs
    key = outputs[tensor.value_index if 0 <= tensor.value_index < len(outputs) else 0].type_attr
    return key if key in attr.free and key in attr.given else None


def with_dtype(tensor: TensorTerm, dtype: tf.DType) -> TensorTerm:
    """A weak tensor in `dtype`. Any other tensor, or one that `dtype` cannot hold, comes back as it is."""
    key = weak_attr(tensor)
    if key is None or tensor.dtype is None or tensor.dtype == dtype:
        return tensor
    changes_kind = tensor.dtype.is_integer != dtype.is_integer
    # Find the weak type attrs that are tied to this one, and then rebuild their ops, inputs first.
    wanted = {id(tensor.op): key}
    order = postorder([tensor], lambda op: not getattr(attrs_of(op), "free", None))
    for op in reversed(order):
        for arg, item in _arguments(op) if id(op) in wanted else ():
            if arg.type_attr == wanted[id(op)] and (inner := weak_attr(item)):
                wanted[id(item.op)] = inner
    done: dict[int, Op] = {}
    for op in (op for op in order if id(op) in wanted):
        key, attr = wanted[id(op)], op.node_def.attr
        if changes_kind and op.type != "Const" and (dtype.is_integer or op.type in _INTEGER_DIVISIONS):
            return tensor
        changes: dict[str, Any] = {key: dtype}
        if attr.number is not None:
            changes["value"] = numbers.held(attr.number, dtype)
            if changes["value"] is None:
                return tensor
        flat = [
            make_tensor(done[id(item.op)], item.value_index)
            if arg.type_attr == key and id(getattr(item, "op", None)) in done
            else item
            for arg, item in _arguments(op)
        ]
        node_def = op.node_def.replace(attr=attr.updated(changes))
        done[id(op)] = assemble_op(op.op_def, node_def, attr.schema.group(flat, attr.get), op.control_inputs)
    return make_tensor(done[id(tensor.op)], tensor.value_index)


def typed_op(
    op_def: TFlowMetaOpDef | Var,
    node_def: TFlowMetaNodeDef | Var,
    inputs: tuple[Input, ...] | Var,
    controls: tuple[Op | Var, ...] = (),
) -> Op:
    """An op whose type attrs are inferred from `inputs`, and whose weak inputs take those dtypes."""
    attr = node_def.attr if type(node_def) is TFlowMetaNodeDef else None
    if type(attr) is not Attrs or is_var(op_def):
        return assemble_op(op_def, node_def, inputs, controls)
    schema = op_def.schema
    found: dict[str, Any] = {}
    free = schema.inferred
    if schema.known and not is_var(inputs):
        found, free = _inferred_attrs(schema, attr, inputs)
        inputs = tuple(_coerced(arg, entry, found) for arg, entry in zip(schema.inputs, inputs, strict=True))
    else:
        free = free.difference(attr.given.keys() - attr.free)
    if attr.has(SHAPE_HINT):
        found[SHAPE_HINT] = None
    changes = tuple((key, value) for key, value in found.items() if not is_var(attr.get(key)))
    typed = attr.variant(changes, free | (attr.free - schema.inferred))
    return assemble_op(op_def, node_def if typed is attr else node_def.replace(attr=typed), inputs, controls)


def _inferred_attrs(
    schema: Schema, attr: Attrs, inputs: tuple[Input, ...]
) -> tuple[dict[str, Any], frozenset[str]]:
    """The value of each inferred attr, and which of them are still weak or open."""
    found: dict[str, Any] = {}
    weak: dict[str, list[tf.DType]] = {}
    unknown: set[str] = set()
    for arg, entry in zip(schema.inputs, inputs, strict=True):
        items = entry if type(entry) is tuple else (entry,)
        dtypes: list[Any] = [getattr(item, "dtype", None) for item in items]
        if arg.is_list and (is_var(entry) or any(getattr(item, "splices", False) for item in items)):
            unknown.add(arg.number_attr or arg.type_list_attr)
        elif arg.number_attr:
            found[arg.number_attr] = len(items)
        elif arg.type_list_attr and all(isinstance(dtype, tf.DType) for dtype in dtypes):
            found[arg.type_list_attr] = values.AttrList(dtype.base_dtype for dtype in dtypes)
        for item, dtype in zip(items, dtypes, strict=True) if arg.type_attr else ():
            if not isinstance(dtype, tf.DType):
                unknown.add(arg.type_attr)
            elif weak_attr(item):
                weak.setdefault(arg.type_attr, []).append(dtype)
            else:
                found.setdefault(arg.type_attr, dtype.base_dtype)
    free = schema.inferred.difference(found)
    for key in sorted(free):
        if key in attr.given and key not in attr.free:
            found[key] = attr[key]
            free -= {key}
        else:
            found[key] = _widest(schema, key, weak[key]) if key in weak and key not in unknown else None
    return found, free


def _widest(schema: Schema, key: str, dtypes: list[tf.DType]) -> tf.DType:
    """The dtype for operands that are all weak: the widest of theirs, or a wider one that the op allows."""
    rank = max(_WIDENING.index(dtype) if dtype in _WIDENING else -1 for dtype in dtypes)
    choices = _WIDENING[rank:] if rank >= 0 else dtypes
    return next((dtype for dtype in choices if schema.allows(key, dtype)), choices[0])


def _coerced(arg: Argument, entry: Input, found: dict[str, Any]) -> Input:
    """An input whose weak tensors have the dtype that its argument needs."""
    dtype = found.get(arg.type_attr) if arg.type_attr else arg.dtype
    if not isinstance(dtype, tf.DType):
        return entry
    if type(entry) is tuple:
        return tuple(with_dtype(item, dtype) for item in entry)
    return with_dtype(entry, dtype)


def _arguments(op: Op) -> Iterator[tuple[Argument, TensorTerm]]:
    for arg, entry in zip(op.op_def.schema.inputs, op.inputs, strict=True):
        for item in entry if type(entry) is tuple else (entry,):
            yield arg, item


def type_problem(op: Op) -> str | None:
    """Why TensorFlow would reject the dtypes or attrs of a ground op, if it would."""
    schema, attr = op.op_def.schema, op.node_def.attr
    if not schema.known:
        return None
    for arg, item in _arguments(op):
        wanted, dtype = attr.get(arg.type_attr) if arg.type_attr else arg.dtype, item.dtype
        if not isinstance(wanted, tf.DType) or dtype is None:
            continue
        if dtype is not wanted and dtype.base_dtype != wanted.base_dtype:
            number = item.op.node_def.attr.number
            if number is not None:
                return f"{op.type} needs {wanted.name} for {arg.name!r}, which cannot hold {number.tolist()}"
            return f"{op.type} needs {wanted.name} for {arg.name!r}, but it is {dtype.name}"
        if arg.type_attr and not schema.allows(arg.type_attr, wanted):
            return f"{op.type} does not take {wanted.name} for {arg.name!r}"
    for key, choices in schema.choices.items():
        if key in attr.given and attr[key] not in choices:
            listed = ", ".join(getattr(choice, "name", choice) for choice in choices)
            return f"{op.type} takes one of {listed} for {key!r}, not {getattr(attr[key], 'name', attr[key])}"
    missing = [key for key in schema.attrs if key not in attr]
    return f"{op.type} has no value for its attr {missing[0]!r}" if missing else None
