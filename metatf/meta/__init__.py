"""Terms that mirror TensorFlow's objects, `mt` to write them, and conversion both ways."""

import importlib

from metatf._install import check_logic_libraries

check_logic_libraries()

from metatf.meta import facts  # noqa: F401
from metatf.meta.accessor import TFlowMetaAccessor, mt
from metatf.meta.convert import reification  # noqa: F401 (terms reach these by name)
from metatf.meta.operator import TFlowMetaOperator
from metatf.meta.terms import (
    describing,  # noqa: F401 (terms reach these by name)
    pickling,  # noqa: F401 (terms reach these by name)
    traversal,  # noqa: F401 (terms reach these by name)
)
from metatf.meta.terms.core import TFlowMetaOp, TFlowMetaTensor
from metatf.meta.terms.node_def import TFlowMetaNodeDef
from metatf.meta.terms.symbol import OpDefFactoryType, TFlowMetaOpDef, TFlowMetaSymbol, TFlowMetaTensorShape
from metatf.meta.terms.variables import enable_lvar_defaults, var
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
    importlib.import_module("metatf.meta.logic.dispatch")


load_dispatcher()
