"""Whole programs: targets, functions, files, queries and Grappler."""

from metatf.graph.files.loading import load
from metatf.graph.files.saving import save
from metatf.graph.surgery.freezing import freeze
from metatf.graph.surgery.grappler import normalize_tf_graph
from metatf.graph.surgery.queries import find_variables, get_collection
from metatf.graph.surgery.substitution import rename, substitute
from metatf.graph.targets.meta_graph import TFlowMetaGraph

__all__ = [
    "TFlowMetaGraph",
    "find_variables",
    "freeze",
    "get_collection",
    "load",
    "normalize_tf_graph",
    "rename",
    "save",
    "substitute",
]
