"""Refuses to save a model over its source, if only the source has something that the edits left out."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator

from metatf.errors import LoadError, SaveError
from metatf.graph.files import paths
from metatf.graph.files.loading import load
from metatf.graph.targets.bundle import CHECKPOINT_INDEX, KERAS_METADATA, Bundle
from metatf.graph.targets.meta_graph import TFlowMetaGraph

_ADVICE = "Save to another folder."


def check_function_may_replace(folder: str) -> None:
    """Refuse to save a function or a Keras model over a Keras 2 export, which may be its source."""
    if paths.exists(paths.join(folder, KERAS_METADATA)):
        raise SaveError(f"the model there has Keras metadata, which would be lost. {_ADVICE}")


def check_graph_may_replace(graph: TFlowMetaGraph, folder: str) -> None:
    """Refuse to save `graph` over a model that it was made from, and that holds more than it does."""
    bundle = graph.bundle or Bundle()
    has_values = bundle.files or bundle.checkpoint is not None
    saved = [] if has_values else [name for name, each in graph.state.variables.items() if each.key]
    if saved and paths.exists(paths.join(folder, CHECKPOINT_INDEX)):
        raise SaveError(
            f"the graph was loaded without the value of its variable {saved[0]!r}, and would take the place "
            "of a model that has weights. Load a SavedModel by its folder, or choose another path."
        )
    if folder in (bundle.folder, *bundle.sources):
        with contextlib.suppress(LoadError):  # a model that has gone or is damaged has nothing to lose
            if lost := next(_losses(load(folder), graph), None):
                raise SaveError(f"the model there has {lost}, which this edit of it lacks. {_ADVICE}")


def _losses(old: TFlowMetaGraph, new: TFlowMetaGraph) -> Iterator[str]:
    """The meta graphs, Keras metadata and saved functions that `old` has and `new` lacks."""
    theirs, ours = ([each.tags for each in model.meta_graphs()] for model in (old, new))
    if len(ours) < len(theirs):
        yield from (f"the meta graph tagged {list(tags)}" for tags in theirs if tags not in ours)
    if _has_keras_metadata(old) and not _has_keras_metadata(new):
        yield "Keras metadata"
    before, after = (Counter(each.path for each in model.objects.exports.values()) for model in (old, new))
    # An alias only repeats a signature. So does the function from which Keras makes its default signature.
    for path in sorted({each.path for each in old.objects.exports.values() if not each.alias}):
        if after[path] < before[path] and not path.endswith("_default_save_signature"):
            yield f"a trace of the saved function {path}" if after[path] else f"the saved function {path}"


def _has_keras_metadata(model: TFlowMetaGraph) -> bool:
    in_objects = any(node.user_object.metadata for node in model.shell.object_graph_def.nodes)
    return in_objects or (model.bundle is not None and KERAS_METADATA in model.bundle.files)
