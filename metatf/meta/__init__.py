"""Terms that mirror TensorFlow's objects, `mt` to write them, and conversion both ways."""

import importlib

from metatf._install import check_logic_libraries

check_logic_libraries()

from metatf.meta import describing, pickling, reification, traversal  # noqa: F401 (terms reach these by name)
from metatf.meta.accessor import TFlowMetaAccessor, mt
from metatf.meta.node_def import TFlowMetaNodeDef
from metatf.meta.operator import TFlowMetaOperator
from metatf.meta.symbol import (
    OpDefFactoryType,
    TFlowMetaOpDef,
    TFlowMetaSymbol,
    TFlowMetaTensorShape,
)
from metatf.meta.terms import TFlowMetaOp, TFlowMetaTensor
from metatf.meta.variables import enable_lvar_defaults, var
from metatf.ops.library import MetaOpDefLibrary

__all__ = [
    "MetaOpDefLibrary",
    "OpDefFactoryType",
    "TFlowMetaAccessor",
    "TFlowMetaNodeDef",
    "TFlowMetaOp",
    "TFlowMetaOpDef",
    "TFlowMetaOperator",
    "TFlowMetaSymbol",
    "TFlowMetaTensor",
    "TFlowMetaTensorShape",
    "enable_lvar_defaults",
    "load_dispatcher",
    "mt",
    "var",
]


def load_dispatcher() -> None:
    """Register terms with `unification`, `etuples` and `kanren`. Importing `mt` already does."""
    importlib.import_module("metatf.dispatch")


load_dispatcher()
