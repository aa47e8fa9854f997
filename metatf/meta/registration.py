"""Gives terms the methods whose work is done above them, and tells the logic libraries of terms."""

from __future__ import annotations

from metatf.meta.convert import functions, live, reification
from metatf.meta.convert.conversion import metatize
from metatf.meta.facts import dims_of
from metatf.meta.logic import dispatch
from metatf.meta.notation.arithmetic import apply_python_operator
from metatf.meta.notation.operator import TFlowMetaOperator, build_op
from metatf.meta.terms import pickling, printer, traversal
from metatf.meta.terms.core import hooks

hooks.equal = traversal.equal
hooks.hash_of = traversal.hash_of
hooks.term_repr = printer.term_repr
hooks.reduce_op = pickling.reduce_op

hooks.read_operation = metatize
hooks.reify_all = reification.reify_all
hooks.evaluate = reification.evaluate
hooks.validate = live.validate
hooks.check_node = live.check_node
hooks.definitions = functions.definitions

hooks.dims_of = dims_of
hooks.build_op = build_op
hooks.operator_of = TFlowMetaOperator.of
hooks.apply_python_operator = apply_python_operator


def load_dispatcher() -> None:
    """Register terms with `unification`, `etuples` and `kanren`. Importing `mt` already does."""
    dispatch.register()


load_dispatcher()
