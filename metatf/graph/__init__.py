"""Whole programs: targets, functions, files, queries and Grappler."""

from metatf.graph.freezing import freeze
from metatf.graph.grappler import normalize_tf_graph
from metatf.graph.loading import load
from metatf.graph.meta_graph import TFlowMetaGraph
from metatf.graph.queries import find_variables, get_collection
from metatf.graph.saving import save
from metatf.graph.surgery import rename, substitute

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
