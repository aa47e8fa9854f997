"""Match, rewrite and inspect TensorFlow graphs with unification and logic programming.

Names are imported on first use, so that `metatf --help` does not wait for TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING

from metatf._hooks import hooks

if TYPE_CHECKING:
    from metatf.errors import *  # noqa: F403
    from metatf.graph import *  # noqa: F403
    from metatf.inspection import *  # noqa: F403
    from metatf.meta import *  # noqa: F403
    from metatf.printing import *  # noqa: F403
    from metatf.profiling import *  # noqa: F403
    from metatf.rewriting import *  # noqa: F403
    from metatf.search import *  # noqa: F403
    from metatf.verification import *  # noqa: F403

_EXPORTS = {
    "errors": """LoadError MetaReificationError MetaTFError RewriteError RewriteWarning RunError SaveError
        TargetError TermError""",
    "meta": """MetaOpDefLibrary OpDefFactoryType TFlowMetaAccessor TFlowMetaNodeDef TFlowMetaOp TFlowMetaOpDef
        TFlowMetaOperator TFlowMetaSymbol TFlowMetaTensor TFlowMetaTensorShape enable_lvar_defaults
        load_dispatcher mt var""",
    "graph": """TFlowMetaGraph add_outputs compose extract find_variables freeze get_collection inline load
        normalize_tf_graph rename rename_signature save set_shapes substitute with_weights""",
    "inspection": "Summary summary",
    "search": "EGraph Proof optimize prove",
    "rewriting": "Decline Law Match Rule Trace explain find rewrite rule",
    "printing": "DepthExceededException TFlowPrinter diff draw tf_dprint",
    "profiling": """Profile add_execution_callback clear_execution_callbacks execution_callback profile record
        remove_execution_callback rename_type""",
    "verification": "check_rule verify",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
_SUBMODULES = (*_EXPORTS, "extend", "guards", "limits", "patterns", "probability", "relations", "rules")

__all__ = sorted(_MODULE_OF)


def _read_program(target: object) -> object:
    from metatf.graph.targets.kinds import meta_graph_of

    return meta_graph_of(target)


def _gradients(*args: object, **options: object) -> list:
    from metatf.graph.surgery.differentiation import gradients

    return gradients(*args, **options)


hooks.read_program = _read_program
hooks.gradients = _gradients


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return importlib.import_module(f"metatf.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'metatf' has no attribute {name!r}")
    return getattr(importlib.import_module(f"metatf.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES})
