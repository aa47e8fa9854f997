"""Finds the logic variables in a term, and puts values in their place."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from metatf.meta.notation.arithmetic import for_its_operands
from metatf.meta.notation.operator import TFlowMetaOperator, build_op, with_others
from metatf.meta.terms.attrs import Attrs, holds_variable
from metatf.meta.terms.core import Op, Tensor, make_tensor, op_of
from metatf.meta.terms.node_def import TFlowMetaNodeDef, checked_name, make_node_def
from metatf.meta.terms.symbol import TFlowMetaOpDef, TFlowMetaTensorShape
from metatf.meta.terms.traversal import postorder
from metatf.meta.terms.types import Var
from metatf.meta.terms.variables import is_var


def open_ops(term: object) -> list[Op]:
    """The ops of a term that hold a logic variable, inputs first."""
    return postorder(term if type(term) is tuple else [term], lambda op: op.ground)


def variables_in(term: object) -> list[Var]:
    """The logic variables in a term or a tuple of terms, each once, in a stable order."""
    found = [v for op in open_ops(term) for v in _local((op.op_def, op.node_def, op.flat, op.control_inputs))]
    return list(dict.fromkeys([*found, *_local(term)]))


def _local(value: object) -> Iterator[Var]:
    """The variables in a value, not counting those in the ops that it refers to."""
    parts: tuple[object, ...] = ()
    if is_var(value):
        yield value
    elif isinstance(value, tuple):
        parts = value
    elif getattr(value, "ground", True):
        return
    elif type(value) is Tensor:
        parts = value.op, value.value_index, value.given_dtype
    elif type(value) is TFlowMetaNodeDef:
        parts = value.op, value.name, value.attr, value.device
    elif type(value) is Attrs:
        parts = *value.given.values(), value.rest
    elif type(value) is TFlowMetaOperator:
        parts = value.op_def, value.node_def
    elif type(value) is TFlowMetaTensorShape:
        parts = (value.dims,)
    for part in parts:
        yield from _local(part)


class Substitution:
    """Substitutes variables. `lookup` gives a variable's value, or the variable to keep it."""

    def __init__(self, lookup: Callable[[Var], object]) -> None:
        self.lookup = lookup
        self._ops: dict[int, tuple[Op, Op]] = {}

    def __call__(self, term: object, order: list[Op] | None = None) -> Any:
        """`term` with values for its variables. `order` is `open_ops(term)`, if that is at hand."""
        for op in open_ops(term) if order is None else order:
            if id(op) not in self._ops:
                self._ops[id(op)] = op, self._op(op)
        return self._value(term)

    def _op(self, op: Op) -> Op:
        inputs = self._value(op.inputs)
        if type(op.inputs) is tuple:
            inputs = [
                self._spliced(old, new) if type(old) is tuple else new
                for old, new in zip(op.inputs, inputs, strict=True)
            ]
        node_def = self._value(op.node_def)
        op_def = self._value(op.op_def)
        if is_var(op_def) and isinstance(getattr(node_def, "op", None), str):
            op_def = node_def.op
        return for_its_operands(build_op(op_def, node_def, inputs, self._value(op.control_inputs)))

    @staticmethod
    def _spliced(written: tuple[Any, ...], filled: tuple[Any, ...]) -> tuple[Any, ...]:
        items: list[Any] = []
        for old, new in zip(written, filled, strict=True):
            items += new if getattr(old, "splices", False) and isinstance(new, tuple) else [new]
        return tuple(items)

    def _value(self, value: Any) -> Any:
        if is_var(value):
            return self.lookup(value)
        if isinstance(value, tuple):
            return type(value)(map(self._value, value))
        if getattr(value, "ground", True):
            return value
        if type(value) is Tensor:
            op = self._value(value.op)
            if op_of(op) and value.given_dtype is None and type(value.value_index) is int:
                return make_tensor(op, value.value_index)
            return Tensor(op, self._value(value.value_index), self._value(value.given_dtype))
        if type(value) is Op:
            return self._ops[id(value)][1]
        if type(value) is TFlowMetaNodeDef:
            return self._node_def(value)
        if type(value) is Attrs:
            return self._attrs(value, value.op_def)
        if type(value) is TFlowMetaOperator:
            return TFlowMetaOperator(
                self._value(value.op_def), self._value(value.node_def), value.value_index
            )
        return TFlowMetaTensorShape(self._value(value.dims))

    def _node_def(self, node: TFlowMetaNodeDef) -> TFlowMetaNodeDef:
        op_type, attr = self._value(node.op), node.attr
        if is_var(op_type):
            attr = self._value(attr)
        elif is_var(attr):
            attr = self._value(attr)
            attr = attr if is_var(attr) else with_others(Attrs(TFlowMetaOpDef(op_type), {}), attr)
        else:
            attr = self._attrs(attr, TFlowMetaOpDef(op_type) if is_var(node.op) else attr.op_def)
        name, device = checked_name(self._value(node.name)), self._value(node.device)
        return make_node_def(op_type, name, attr, device, node.token, node.library, node.extra)

    def _attrs(self, attr: Attrs, op_def: TFlowMetaOpDef) -> Attrs:
        if attr.ground and op_def is attr.op_def:
            return attr
        filled = {key: self._value(value) for key, value in attr.given.items() if holds_variable(value)}
        new = Attrs(op_def, attr.given | Attrs.of(op_def, filled).given, attr.free)
        return new if attr.rest is None else with_others(new, self._value(attr.rest))
