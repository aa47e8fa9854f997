"""Whole programs: targets, functions, files, queries and Grappler."""

from metatf.graph.freezing import freeze
from metatf.graph.grappler import normalize_tf_graph
from metatf.graph.loading import load
from metatf.graph.meta_graph import TFlowMetaGraph
from metatf.graph.saving import save
from metatf.graph.surgery import rename, substitute

__all__ = ["TFlowMetaGraph", "freeze", "load", "normalize_tf_graph", "rename", "save", "substitute"]
