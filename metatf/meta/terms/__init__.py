"""The terms themselves: immutable mirrors of TensorFlow's objects."""

from metatf.meta.terms import loops
from metatf.meta.terms.attrs import LABEL, SHAPE_HINT, Attrs
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op, Tensor, Value, make_op, make_tensor, op_of, with_node
from metatf.meta.terms.dtypes import constant, constant_value, type_problem, weak_attr, with_dtype
from metatf.meta.terms.keys import Identity, identity_of, is_same, value_key
from metatf.meta.terms.node_def import make_node_def
from metatf.meta.terms.printer import InfixPrinter, Printer, array_text
from metatf.meta.terms.rebuilding import rebuilt, retyped, with_inputs
from metatf.meta.terms.symbol import Dims, dims_in, remember
from metatf.meta.terms.traversal import behind_identities, postorder, reachable
from metatf.meta.terms.types import Attr, Bindings, Input, TensorLike, TensorTerm, Term, Var
from metatf.meta.terms.variables import is_form, is_var, var

__all__ = [
    "LABEL",
    "SHAPE_HINT",
    "Attr",
    "Attrs",
    "Bindings",
    "Dims",
    "Identity",
    "InfixPrinter",
    "Input",
    "Op",
    "Printer",
    "Tensor",
    "TensorLike",
    "TensorTerm",
    "Term",
    "Value",
    "Var",
    "array_text",
    "behind_identities",
    "constant",
    "constant_value",
    "dims_in",
    "identity_of",
    "is_form",
    "is_same",
    "is_var",
    "loops",
    "make_node_def",
    "make_op",
    "make_tensor",
    "op_of",
    "postorder",
    "rare_collections",
    "reachable",
    "rebuilt",
    "remember",
    "retyped",
    "type_problem",
    "value_key",
    "var",
    "weak_attr",
    "with_dtype",
    "with_inputs",
    "with_node",
]
