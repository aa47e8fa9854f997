"""Terms that mirror TensorFlow's objects, `mt` to write them, and conversion both ways."""

from metatf._install import check_logic_libraries

check_logic_libraries()

from metatf.meta.notation.accessor import TFlowMetaAccessor, mt
from metatf.meta.notation.operator import TFlowMetaOperator
from metatf.meta.registration import load_dispatcher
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
