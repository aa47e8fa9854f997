"""Syntactic unification of terms: without recursion, once per pair of nodes, with an occurs check."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import tensorflow as tf
import unification
from cons.core import ConsPair
from etuples.core import ExpressionTuple

from metatf.errors import TermError
from metatf.meta.convert.conversion import metatize
from metatf.meta.logic.calls import calls_the_same
from metatf.meta.logic.substitution import variables_in
from metatf.meta.notation.operator import TFlowMetaOperator
from metatf.meta.notation.tracing import as_matmul, may_be_matmul
from metatf.meta.terms.attrs import SHAPE_HINT, Attrs
from metatf.meta.terms.core import Op, Tensor, op_of
from metatf.meta.terms.node_def import TFlowMetaNodeDef
from metatf.meta.terms.symbol import TFlowMetaOpDef, TFlowMetaTensorShape
from metatf.meta.terms.traversal import pair_of, reachable
from metatf.meta.terms.types import Attr, Bindings, Var
from metatf.meta.terms.variables import is_form, is_var
from metatf.ops import numbers, values

_NUMBERS = (int, float, complex, np.ndarray, np.generic)
_TENSORFLOW = (tf.Tensor, tf.Operation, tf.Variable)


def unify_terms(left: object, right: object, known: Bindings) -> Bindings | Literal[False]:
    """`known`, extended so that the two are equal; `False` if nothing does that."""
    return _Unifier(known).run(left, right)


def is_literal_value(literal: Attrs, value: Attr) -> bool:
    """Whether a constant's `value` is the Python number that the weak constant `literal` stands for."""
    assert literal.number is not None
    return values.same(literal["value"], value) or numbers.is_number(value, literal.number)


class _Unifier:
    def __init__(self, known: Bindings) -> None:
        self.known = known
        self.bound: Any = known
        self.pending: list[tuple[object, object]] = []
        self.seen: set[int] = set()
        self.tokens: dict[int, Op] = {}
        self.made: list[Op] = []  # kept alive, because `seen` holds their ids

    def run(self, left: object, right: object) -> Bindings | Literal[False]:
        self.pending.append((left, right))
        while self.pending:
            written = self.pending.pop()
            a, b = self._resolved(written[0]), self._resolved(written[1])
            if a is b:
                continue
            if not self._step(a, b):
                return False
            if a is not written[0] or b is not written[1]:
                self._keep_the_more_specific(written[0], a, b)
                self._keep_the_more_specific(written[1], b, a)
        return self.bound

    def _keep_the_more_specific(self, variable: object, value: object, other: object) -> None:
        """Rebind a variable from `value` to `other`, which it has just unified with, if that says more.

        `2.0` unifies with a float32 constant, and an unnamed term with a node. The variable then stands for
        the constant or the node, whichever order the goals came in.
        """
        if not is_var(variable) or is_var(value) or _specificity(other) <= _specificity(value):
            return
        while is_var(self.bound[variable]):
            variable = self.bound[variable]
        self._assign(variable, other)

    def _assign(self, variable: Var, value: object) -> None:
        if self.bound is self.known:
            self.bound = dict(self.known)
        self.bound[variable] = value

    def _resolved(self, value: object) -> object:
        if type(value) in _STEPS:
            return value
        while is_var(value) and value in self.bound:
            value = self.bound[value]
        return metatize(value) if isinstance(value, _TENSORFLOW) else value

    def _step(self, a: object, b: object) -> bool:
        if type(a) is type(b) and type(a) in _STEPS:
            return _STEPS[type(a)](self, a, b)
        if is_var(a) or is_var(b):
            return self._bind(a, b) if is_var(a) else self._bind(b, a)
        for term, other in (a, b), (b, a):
            if issubclass(type(other), ConsPair | ExpressionTuple):
                self.known = self.bound = unification.unify(a, b, self.bound)
                return self.bound is not False
            if type(term) is Tensor and (isinstance(other, _NUMBERS) or _is_python_number(other)):
                return self._push((term, metatize(other)))
            if isinstance(term, np.ndarray) and _is_python_number(other):
                return numbers.is_number(term, np.asarray(other))
            if type(term) is TFlowMetaTensorShape and isinstance(other, tf.TensorShape | tuple | list):
                return self._push((term, TFlowMetaTensorShape(other)))
            if isinstance(term, tf.TensorShape) and isinstance(other, tuple | list):
                return self._push((TFlowMetaTensorShape(term), other))
            if type(term) is Attrs and isinstance(other, Mapping):
                return self._push((term, Attrs.of(term.op_def, other)))
            if isinstance(term, tf.DType) and isinstance(other, str | type | np.dtype):
                return bool(term == other)
        if isinstance(a, tuple | list) and isinstance(b, tuple | list):
            return len(a) == len(b) and self._push(*zip(a, b, strict=True))
        return values.same(a, b)

    def _push(self, *pairs: tuple[object, object]) -> bool:
        self.pending += reversed(pairs)
        return True

    def _bind(self, variable: Var, value: object) -> bool:
        for side in variable, value:
            if is_form(side):
                raise TermError(f"Plain unification cannot match {side}; use matcho, find or a Rule.")
        if is_var(value):
            if variable == value:
                return True
        elif self._occurs(variable, value):
            return False
        self._assign(variable, value)
        return True

    def _occurs(self, variable: Var, value: object) -> bool:
        def behind(other: Var) -> list[Var]:
            return variables_in(self.bound[other]) if other in self.bound else []

        is_ground = getattr(value, "ground", False)
        return not is_ground and variable in reachable(variables_in(value), behind, key=lambda each: each)

    def _tensors(self, a: Tensor, b: Tensor) -> bool:
        if a.given_dtype is not None or b.given_dtype is not None:
            self._push_unless_none(a.dtype, b.dtype)
        if type(a.value_index) is type(b.value_index) is int:
            self.pending.append((a.op, b.op))
            return a.value_index == b.value_index
        return self._push((a.value_index, b.value_index), (a.op, b.op))

    def _ops(self, a: Op, b: Op) -> bool:
        if a.type != b.type and type(a.type) is type(b.type) is str:
            return self._products(a, b) or self._products(b, a)
        if pair_of(a, b) in self.seen:
            return True
        self.seen.add(pair_of(a, b))
        for written, other in (a, b), (b, a):
            # One written placeholder or stateful op stands for one op of the graph, not for two alike.
            token = getattr(written.node_def, "token", None)
            if token is not None and self.tokens.setdefault(token, other) is not other:
                self._push((self.tokens[token], other))
        if a.control_inputs and b.control_inputs:
            self._push((a.control_inputs, b.control_inputs))
        return self._push((a.op_def, b.op_def), (a.node_def, b.node_def), (a.inputs, b.inputs))

    def _products(self, written: Op, plain: Op) -> bool:
        """Unify a batched product that was traced without ranks with a `MatMul`, as it is on matrices."""
        if plain.type != "MatMul" or written.ground or not may_be_matmul(written):
            return False
        product = as_matmul(written, plain.output(0).dtype)
        self.made.append(product)
        return product is not written and self._push((product, plain))

    def _node_defs(self, a: TFlowMetaNodeDef, b: TFlowMetaNodeDef) -> bool:
        if a.token != b.token and None not in (a.token, b.token):
            return False
        self._push_unless_none(a.name, b.name)
        for mine, theirs in (a.device, b.device), (b.device, a.device):
            if is_var(mine) or (mine and theirs):
                self._push((mine, theirs))
        for mine, theirs in (a.attr, b.attr), (b.attr, a.attr):
            if is_var(mine) and type(theirs) is Attrs and theirs.rest is None:
                return self._push((a.op, b.op), (mine, theirs.without(())))
        attrs = _attrs_with_callees_of(a, b), b.attr if a.name is None else _attrs_with_callees_of(b, a)
        return self._push((a.op, b.op), attrs)

    def _push_unless_none(self, a: object, b: object) -> None:
        if a is not None and b is not None:
            self.pending.append((a, b))
        elif is_var(a) or is_var(b):
            # An unbound variable is bound to `None`. A bound one keeps its value.
            variable = self._resolved(b if a is None else a)
            if is_var(variable):
                self.pending.append((variable, None))

    def _attrs(self, a: Attrs, b: Attrs) -> bool:
        for literal, other in (a, b), (b, a):
            if literal.number is not None and other.ground:
                return is_literal_value(literal, other.get("value"))
        for key in sorted(a.given.keys() | b.given.keys()):
            is_weak = (key in a.free or key in b.free) and not (is_var(a.get(key)) or is_var(b.get(key)))
            if key in a and key in b and key != SHAPE_HINT and not is_weak:
                self.pending.append((a[key], b[key]))
        if a.rest is not None and b.rest is not None:
            return self._push((a.rest, b.rest))
        for mine, theirs in (a, b), (b, a):
            if mine.rest is not None:
                self._push((mine.rest, theirs.without(mine.given)))
        return True

    def _operators(self, a: TFlowMetaOperator, b: TFlowMetaOperator) -> bool:
        if (a.node_def is None or b.node_def is None) and a.ground and b.ground and a != b:
            return False
        self._push_unless_none(a.node_def, b.node_def)
        return a.value_index == b.value_index and self._push((a.op_def, b.op_def))


def _is_python_number(value: object) -> bool:
    """Whether `value` is a number, or a list of numbers, that has no dtype yet."""
    leaves = tf.nest.flatten(value) if isinstance(value, list) else [value]
    return bool(leaves) and all(type(leaf) in (int, float, complex) for leaf in leaves)


def _specificity(value: object) -> tuple[int, ...]:
    """Orders values that unify by how much they leave open.

    Terms of Python numbers unify whatever their dtypes. Dtypes break that tie, so that order does not.
    """
    if isinstance(value, np.ndarray | np.generic | tf.DType | tf.TensorShape | values.AttrList):
        return (1,)
    op = op_of(value)
    if op is None or not op.ground:
        return ()
    dtypes = [-dtype.as_datatype_enum for dtype in op.dtypes or () if dtype is not None]
    return 1, op.source is not None, op.name is not None, not op.node_def.attr.free, *dtypes


def _attrs_with_callees_of(written: TFlowMetaNodeDef, node: TFlowMetaNodeDef) -> Attrs | Var:
    """The attrs of a traced pattern's node, with `node`'s names for the functions that are the same."""
    if not written.library or written.name is not None or not (written.ground and node.ground):
        return written.attr
    keys = [key for key in written.attr.schema.function_attrs if calls_the_same(written, node, key)]
    return written.attr.updated({key: node.attr.get(key) for key in keys})


_STEPS: dict[type, Callable[..., bool]] = {
    Tensor: _Unifier._tensors,
    Op: _Unifier._ops,
    TFlowMetaNodeDef: _Unifier._node_defs,
    Attrs: _Unifier._attrs,
    TFlowMetaOperator: _Unifier._operators,
    TFlowMetaOpDef: lambda _, a, b: a == b,
    TFlowMetaTensorShape: lambda self, a, b: self._push((a.dims, b.dims)),
    tuple: lambda self, a, b: len(a) == len(b) and self._push(*zip(a, b, strict=True)),
    str: lambda _, a, b: a == b,
}
