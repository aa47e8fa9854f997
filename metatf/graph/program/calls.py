"""The ops that call functions: which of their inputs are the arguments, and how to point them elsewhere."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from metatf import _tf
from metatf.meta.convert.functions import function_references
from metatf.meta.convert.reading import NodeReader
from metatf.meta.facts import Dims, value_of
from metatf.meta.terms import SHAPE_HINT, Attrs, make_node_def
from metatf.meta.terms.core import Op, Tensor, make_op, original_of
from metatf.meta.terms.symbol import TFlowMetaOpDef
from metatf.ops import traits
from metatf.ops.values import AttrList

_READ_ONLY_INPUTS = "_read_only_resource_inputs"


@dataclasses.dataclass(frozen=True)
class Caller:
    """How one kind of op passes its inputs to its functions, and takes its outputs from them."""

    function_attrs: tuple[str, ...]
    stateless_type: str
    first_argument: int = 0
    """The position of the first input that is an argument. The inputs before it choose the branch."""
    is_loop: bool = False


_CALL = Caller(("f",), "PartitionedCall")
_IF = Caller(("then_branch", "else_branch"), "StatelessIf", first_argument=1)
_CASE = Caller(("branches",), "StatelessCase", first_argument=1)
_WHILE = Caller(("cond", "body"), "StatelessWhile", is_loop=True)
INLINED = "_inlined"
"""The suffix of the scope in which the ops of an inlined call go."""

CALLERS = {
    "PartitionedCall": _CALL,
    "StatefulPartitionedCall": _CALL,
    "If": _IF,
    "StatelessIf": _IF,
    "Case": _CASE,
    "StatelessCase": _CASE,
    "While": _WHILE,
    "StatelessWhile": _WHILE,
}


def functions_of(op: Op) -> list[str]:
    """A call's function, a conditional's branches in order, or a loop's condition and body."""
    references = [op.node_def.attr[key] for key in CALLERS[op.type].function_attrs]
    return [each.name for entry in references for each in (entry if isinstance(entry, tuple) else [entry])]


def entry_of(op: Op, name: str) -> FunctionDef | _tf.AtomicFunction:
    """One of the functions that `op` calls."""
    assert op.node_def.library is not None
    return op.node_def.library[name]


def arguments_of(op: Op) -> tuple[Tensor, ...]:
    """The inputs that `op` passes to its functions."""
    return op.flat[CALLERS[op.type].first_argument :]


def taken_branch(op: Op) -> str | None:
    """The branch that a conditional on a constant takes."""
    choice = value_of(op.flat[0]) if op.type in traits.CONDITIONALS else None
    if choice is None or choice.ndim:
        return None
    branches = functions_of(op)
    if CALLERS[op.type] is _CASE:
        return branches[choice if 0 <= choice < len(branches) else -1]
    return branches[0 if choice else 1]


def rename_calls(node: NodeDef, renames: Mapping[str, str]) -> None:
    node.op = renames.get(node.op, node.op)
    for reference in function_references(node):
        reference.name = renames.get(reference.name, reference.name)


def relinked(op: Op, renames: Mapping[str, str], library: Mapping[str, object]) -> Op:
    """`op`, calling the renamed functions of `library`."""
    node = op.node_def
    if not any(name in renames for name in node.callees()):
        return op
    proto = node.to_proto()
    rename_calls(proto, renames)
    read = NodeReader(library).node_def(proto)
    if read.attr.op_def is op.op_def:
        new = node.replace(attr=read.attr, library=library)
    else:  # the function is the op's type
        new = read.replace(name=node.name)
    return make_op(read.attr.op_def, new, op.flat, op.control_inputs, None, original_of(op), op.shapes)


def with_types(op: Op, results: Sequence[tuple[tf.DType, Dims]], is_stateless: bool = False) -> Op:
    """`op`, with attrs that describe its present inputs, and the dtypes and shapes of `results`."""
    caller, node = CALLERS[op.type], op.node_def
    inputs = AttrList(tensor.dtype.base_dtype for tensor in arguments_of(op))
    shapes = AttrList(tf.TensorShape(dims) for _, dims in results)
    changes: dict[str, AttrList] = {SHAPE_HINT: shapes}
    if caller.is_loop:
        changes["T"] = inputs
    else:
        changes |= {"Tin": inputs, "Tout": AttrList(dtype.base_dtype for dtype, _ in results)}
    if "output_shapes" in node.attr:
        changes["output_shapes"] = shapes
    if node.attr.has(_READ_ONLY_INPUTS):
        positions = node.attr[_READ_ONLY_INPUTS]
        changes[_READ_ONLY_INPUTS] = AttrList(at for at in positions if op.flat[at].dtype == tf.resource)
    op_def = TFlowMetaOpDef(caller.stateless_type) if is_stateless else op.op_def
    attr = Attrs(op_def, node.attr.given | changes)
    new = make_node_def(op_def.name, node.name, attr, node.device, node.token, node.library, node.extra)
    return make_op(op_def, new, op.flat, op.control_inputs)


def scope_beside(op: Op, name: str) -> str:
    """The scope for new ops that stem from `op`, whose name is `name`.

    A call gets another scope. TensorFlow inlines it under its own name, and aborts if names then clash.
    """
    return f"{name}_new" if op.op_def.schema.may_call else name
