"""The ops that Python's operators give on terms."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence

import tensorflow as tf

from metatf.errors import TermError
from metatf.meta.convert.conversion import as_tensor
from metatf.meta.facts import dims_of
from metatf.meta.notation.operator import TFlowMetaOperator
from metatf.meta.notation.tracing import as_matmul, may_be_matmul, traced
from metatf.meta.terms.core import Op, Tensor, assemble_op, attrs_of, make_tensor, op_of
from metatf.meta.terms.dtypes import weak_attr
from metatf.meta.terms.traversal import postorder
from metatf.meta.terms.types import TensorLike, TensorTerm
from metatf.ops.families import Contraction, Elementwise

_FOR_NUMBERS = {
    "add": "AddV2", "sub": "Sub", "mul": "Mul", "floordiv": "FloorDiv", "mod": "FloorMod", "pow": "Pow",
    "neg": "Neg", "abs": "Abs", "lt": "Less", "le": "LessEqual", "gt": "Greater", "ge": "GreaterEqual",
}  # fmt: skip
_FOR_FLOATS = {"truediv": "RealDiv", "matmul": "MatMul"}
_FOR_BOOLEANS = {"and_": "LogicalAnd", "or_": "LogicalOr", "invert": "LogicalNot"}
_OPERATORS = {
    name: TFlowMetaOperator(op_type) for name, op_type in (_FOR_NUMBERS | _FOR_FLOATS | _FOR_BOOLEANS).items()
}
_NAMES = {apply.op_def.name: name for name, apply in _OPERATORS.items()}
_PROVISIONAL = "operator"
"""A mark among the free attrs of an op chosen for a Python operator before its operands were known."""
_KEEP_THEIR_RANK = Elementwise.where(broadcasts=True) | Contraction.where(is_batched=True)


def apply_python_operator(name: str, *operands: TensorLike) -> Tensor:
    """The term for `operator.<name>(*operands)`: one op where TensorFlow builds one, else its trace.

    A logic variable is taken for a matrix or a number, unless the operand beside it shows otherwise.
    """
    if name in _OPERATORS:
        terms = [as_tensor(operand) for operand in operands]
        if _is_one_op(name, terms) and (name != "matmul" or all(_rank(term) == 2 for term in terms)):
            op = _OPERATORS[name](*terms).op
            return make_tensor(_marked(op, is_provisional=not op.ground), 0)
    return traced(getattr(operator, name))(*operands)


def for_its_operands(op: Op) -> Op:
    """Choose the op for a Python operator again, now that its logic variables have values."""
    attr = attrs_of(op)
    if attr is None or not attr.free:
        return op
    if may_be_matmul(op):
        are_matrices = op.ground and all(_rank(term) == 2 for term in op.flat)
        return as_matmul(op, op.output(0).dtype) if are_matrices else op
    if _PROVISIONAL not in attr.free:
        return op
    name = _NAMES[op.type]
    # An unknown rank is left alone, since the variable may have matched a `MatMul` of it.
    is_batched = name == "matmul" and any((_rank(term) or 0) > 2 for term in op.flat)
    if is_batched or not _is_one_op(name, op.flat):
        with contextlib.suppress(TermError):  # the error is reported when the op is built
            return traced(getattr(operator, name))(*op.flat).op
    return _marked(op, is_provisional=not op.ground)


def _marked(op: Op, is_provisional: bool) -> Op:
    attr = attrs_of(op)
    if attr is None or (_PROVISIONAL in attr.free) == is_provisional:
        return op
    node = op.node_def.replace(attr=attr.variant((), attr.free ^ {_PROVISIONAL}))
    return assemble_op(op.op_def, node, op.inputs, op.control_inputs)


def _is_one_op(name: str, terms: Sequence[TensorTerm]) -> bool:
    typed = [term for term in terms if isinstance(getattr(term, "dtype", None), tf.DType)]
    firm = [term for term in typed if not weak_attr(term)]
    if name == "matmul" or (not firm and len(typed) < len(terms)):
        return True
    dtype = (firm or typed)[0].dtype
    if name in _FOR_BOOLEANS:
        return bool(dtype.is_bool)
    if dtype.is_complex:
        return name != "abs"
    return bool(dtype.is_floating or (dtype.is_integer and name in _FOR_NUMBERS))


def _rank(term: TensorTerm) -> int | None:
    """The rank of a tensor, if its logic variables are matrices."""
    ranks: dict[int, int | None] = {}

    def rank_of(tensor: TensorTerm) -> int | None:
        dims = dims_of(tensor)
        if dims is not None:
            return len(dims)
        return None if getattr(tensor, "ground", False) else ranks.get(id(op_of(tensor)), 2)

    for op in postorder([term], lambda op: op.ground or op.type not in _KEEP_THEIR_RANK):
        operands = list(map(rank_of, op.flat))
        ranks[id(op)] = None if None in operands else max(filter(None, operands), default=0)
    return rank_of(term)
