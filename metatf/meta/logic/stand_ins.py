"""Removes the logic variables from a term: by leaving fields open, or by placeholders during an edit."""

from __future__ import annotations

from collections.abc import Sequence

from metatf.errors import TargetError
from metatf.meta.logic.substitution import Substitution, open_ops, variables_in
from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.core import make_leaf
from metatf.meta.terms.rebuilding import rebuilt
from metatf.meta.terms.symbol import TFlowMetaOpDef
from metatf.meta.terms.types import Term, Value, Var
from metatf.meta.terms.variables import is_default_var, is_var

_OF_ANY_DTYPE = Attrs(TFlowMetaOpDef("Placeholder"), {}, frozenset(["dtype"]))


def unwritten_fields(term: Term | tuple[Term, ...]) -> dict[Var, object]:
    """The variables that `enable_lvar_defaults` put in a term, each with the value that leaves it open."""
    found: dict[Var, object] = {}
    for op in open_ops(term):
        name, attr = getattr(op.node_def, "name", None), getattr(op.node_def, "attr", None)
        for variable, value in (name, None), (getattr(attr, "rest", attr), {}):
            if is_default_var(variable):
                found[variable] = value
    return found


def unknown_variables(term: Term) -> list[Var]:
    """The variables in a term, apart from those that `enable_lvar_defaults` put there."""
    unwritten = unwritten_fields(term)
    return [variable for variable in variables_in(term) if variable not in unwritten]


def without_defaults(term: Term) -> Value:
    """A term that has no `unknown_variables`, with the fields that hold the other variables left open."""
    return term if term.ground else Substitution(unwritten_fields(term).__getitem__)(term)


class StandIns:
    """The placeholders that stand for the variables of one target."""

    def __init__(self) -> None:
        self._variables: list[tuple[Value, Var]] = []

    def hide(self, terms: Sequence[Term]) -> tuple[Value, ...]:
        """Ground terms in which each variable that stands for a tensor is a placeholder of open dtype."""
        terms = tuple(terms)
        values = unwritten_fields(terms)
        as_tensors = {t for op in open_ops(terms) for t in op.flat if is_var(t) and not is_var(op.inputs)}
        for variable in variables_in(terms):
            if variable in as_tensors or variable in terms:
                values[variable] = tensor = make_leaf(_OF_ANY_DTYPE, str(variable))
                self._variables.append((tensor, variable))
            elif variable not in values:
                raise TargetError(
                    f"A target may hold logic variables only as tensors, and {variable} is not one."
                )
        return Substitution(values.__getitem__)(terms) if values else terms

    def restore(self, terms: Sequence[Value]) -> Sequence[Term]:
        """Terms over the variables again."""
        if not self._variables:
            return terms
        return rebuilt(terms, self._variables, keep_shapes=False)
