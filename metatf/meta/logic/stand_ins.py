"""Lets a term that holds logic variables be a target: while it is edited, a leaf stands for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from metatf.errors import TargetError
from metatf.meta.logic.substitution import Substitution, open_ops, variables_in
from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.core import Op, Tensor, make_op, make_tensor, op_of
from metatf.meta.terms.dtypes import typed_op
from metatf.meta.terms.node_def import make_node_def
from metatf.meta.terms.symbol import TFlowMetaOpDef
from metatf.meta.terms.traversal import postorder
from metatf.meta.terms.variables import is_default_var, is_var

_VARIABLE = TFlowMetaOpDef("Placeholder")
_OF_ANY_DTYPE = Attrs(_VARIABLE, {}, frozenset(["dtype"]))


def unwritten_fields(term: Any) -> dict[Any, Any]:
    """The variables that `enable_lvar_defaults` put in a term, each with the value that leaves it open."""
    found: dict[Any, Any] = {}
    for op in open_ops(term):
        name, attr = getattr(op.node_def, "name", None), getattr(op.node_def, "attr", None)
        for variable, value in (name, None), (getattr(attr, "rest", attr), {}):
            if is_default_var(variable):
                found[variable] = value
    return found


class StandIns:
    def __init__(self) -> None:
        self._variables: dict[int, tuple[Op, Any]] = {}

    def hide(self, terms: Sequence[Any]) -> tuple[Any, ...]:
        """Ground terms in which each variable that stands for a tensor is a placeholder of open dtype."""
        terms = tuple(terms)
        values = unwritten_fields(terms)
        as_tensors = {t for op in open_ops(terms) for t in op.flat if is_var(t) and not is_var(op.inputs)}
        for variable in variables_in(terms):
            if variable in as_tensors or variable in terms:
                op = make_op(_VARIABLE, make_node_def("Placeholder", str(variable), _OF_ANY_DTYPE), ())
                self._variables[id(op)] = op, variable
                values[variable] = make_tensor(op, 0)
            elif variable not in values:
                raise TargetError(
                    f"A target may hold logic variables only as tensors, and {variable} is not one."
                )
        return Substitution(values.__getitem__)(terms) if values else terms

    def restore(self, terms: Sequence[Any]) -> Sequence[Any]:
        if not self._variables:
            return terms
        done: dict[int, Op] = {}

        def restored(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(restored, value))
            if id(op_of(value)) in self._variables:
                return self._variables[id(op_of(value))][1]
            op = done.get(id(op_of(value)))
            return (
                value if op is None else make_tensor(op, value.value_index) if type(value) is Tensor else op
            )

        for op in postorder(terms):
            if any(id(dep) in done or id(dep) in self._variables for dep in op.deps):
                done[id(op)] = typed_op(
                    op.op_def, op.node_def, restored(op.inputs), restored(op.control_inputs)
                )
        return restored(tuple(terms))
