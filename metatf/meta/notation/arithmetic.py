"""The ops that Python's operators give on terms."""

from __future__ import annotations

import operator

import tensorflow as tf

from metatf.meta.convert.conversion import as_tensor
from metatf.meta.facts import dims_of
from metatf.meta.notation.operator import TFlowMetaOperator
from metatf.meta.notation.tracing import traced
from metatf.meta.terms.core import Tensor
from metatf.meta.terms.dtypes import weak_attr
from metatf.meta.terms.types import TensorLike

_FOR_NUMBERS = {
    "add": "AddV2", "sub": "Sub", "mul": "Mul", "floordiv": "FloorDiv", "mod": "FloorMod", "pow": "Pow",
    "neg": "Neg", "abs": "Abs", "lt": "Less", "le": "LessEqual", "gt": "Greater", "ge": "GreaterEqual",
}  # fmt: skip
_FOR_FLOATS = {"truediv": "RealDiv", "matmul": "MatMul"}
_FOR_BOOLEANS = {"and_": "LogicalAnd", "or_": "LogicalOr", "invert": "LogicalNot"}
_OPERATORS = {
    name: TFlowMetaOperator(op_type) for name, op_type in (_FOR_NUMBERS | _FOR_FLOATS | _FOR_BOOLEANS).items()
}


def apply_python_operator(name: str, *operands: TensorLike) -> Tensor:
    """The term for `operator.<name>(*operands)`: one op in the plain cases, else what tracing gives."""
    if name in _OPERATORS:
        terms = [as_tensor(operand) for operand in operands]
        dtypes = [getattr(term, "dtype", None) for term in terms]
        if not all(isinstance(dtype, tf.DType) for dtype in dtypes):
            if tf.string not in dtypes:
                return _OPERATORS[name](*terms)
        elif _is_one_op(name, terms):
            return _OPERATORS[name](*terms)
    return traced(getattr(operator, name))(*operands)


def _is_one_op(name: str, terms: list[Tensor]) -> bool:
    dtype = next((term for term in terms if not weak_attr(term)), terms[0]).dtype
    if name == "matmul":
        return all(len(dims_of(term) or ()) == 2 for term in terms)
    if name in _FOR_BOOLEANS:
        return bool(dtype.is_bool)
    if dtype.is_complex:
        return name != "abs"
    return bool(dtype.is_floating or (dtype.is_integer and name in _FOR_NUMBERS))
