"""Whole programs: targets, functions, files, queries and Grappler."""

from metatf.graph.files.loading import load
from metatf.graph.files.saving import save
from metatf.graph.surgery.composing import compose
from metatf.graph.surgery.extraction import add_outputs, extract
from metatf.graph.surgery.freezing import freeze
from metatf.graph.surgery.grappler import normalize_tf_graph
from metatf.graph.surgery.inlining import inline
from metatf.graph.surgery.queries import find_variables, get_collection
from metatf.graph.surgery.renaming import rename, rename_signature
from metatf.graph.surgery.sizes.reshaping import set_shapes
from metatf.graph.surgery.substitution import substitute
from metatf.graph.surgery.weights import with_weights
from metatf.graph.targets.meta_graph import TFlowMetaGraph

__all__ = [
    "TFlowMetaGraph",
    "add_outputs",
    "compose",
    "extract",
    "find_variables",
    "freeze",
    "get_collection",
    "inline",
    "load",
    "normalize_tf_graph",
    "rename",
    "rename_signature",
    "save",
    "set_shapes",
    "substitute",
    "with_weights",
]
