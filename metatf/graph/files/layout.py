"""Which files in a folder belong to a SavedModel."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection

from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from metatf.graph.files import paths
from metatf.graph.files.paths import gfile, join
from metatf.graph.targets.bundle import CHECKPOINT_FILE, CHECKPOINT_PREFIX, KERAS_METADATA, SourceFile
from metatf.graph.targets.references import assets_of
from metatf.graph.targets.warmup import WARMUP_FILE

GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
FINGERPRINT = "fingerprint.pb"
ANY_CHECKPOINT = re.compile(r".*\.(data-\d+-of-\d+|index)|(.*/)?checkpoint")

_SIDE_FILES = (KERAS_METADATA, "tfhub_module.pb")
_SIDE_FOLDERS = ("variables", "assets", "assets.extra", "debug")
_DEBUG_INFO = "debug/saved_model_debug_info.pb"


def graph_file(folder: str) -> str | None:
    """The file with the graph, if `folder` is a SavedModel."""
    return next((join(folder, name) for name in GRAPH_FILES if paths.exists(join(folder, name))), None)


def side_files(folder: str, assets: Collection[str]) -> dict[str, SourceFile]:
    """The files that belong with a SavedModel's graph, which names `assets`. Others in `folder` do not."""
    names = [*_SIDE_FILES, _DEBUG_INFO, WARMUP_FILE, *(f"assets/{name}" for name in assets)]
    # In a download cache every file is a link, the graph's too. Elsewhere a link leads out of the model.
    takes_links = os.path.islink(graph_file(folder) or folder)
    for part in (part for part in ("variables", "assets", "assets.extra") if gfile.isdir(join(folder, part))):
        for name in paths.leaves(join(folder, part)):
            is_linked = any(map(os.path.islink, (join(folder, part), join(folder, part, name))))
            is_stray = "/." in f"/{name}" or (is_linked and not takes_links)
            # Keep subfolders of `variables`, in which custom savers write, but no other checkpoint.
            is_stray |= part == "variables" and ("/" not in name or bool(ANY_CHECKPOINT.fullmatch(name)))
            if CHECKPOINT_FILE.fullmatch(f"{part}/{name}") or not is_stray:
                names.append(f"{part}/{name}")
    inside = [name for name in sorted(set(names)) if ".." not in name.split("/")]
    return {
        name: SourceFile.at(join(folder, name), folder) for name in inside if _is_file(join(folder, name))
    }


def checkpoint_beside(meta_file: str) -> dict[str, SourceFile]:
    """The checkpoint that a saver wrote with a `.meta` file, by the names that it has in a SavedModel."""
    folder, stem = paths.parent(meta_file), os.path.splitext(os.path.basename(meta_file))[0]
    names = paths.names_in(folder) if paths.exists(join(folder, f"{stem}.index")) else []
    endings = [name.removeprefix(stem) for name in names if name.startswith(f"{stem}.")]
    return {
        CHECKPOINT_PREFIX + ending: SourceFile.at(join(folder, stem + ending))
        for ending in endings
        if CHECKPOINT_FILE.fullmatch(CHECKPOINT_PREFIX + ending)
    }


def is_needed(name: str) -> bool:
    """Whether the model needs this file of its folder to run. It can do without debug information."""
    return name.partition("/")[0] in ("variables", "assets", *_SIDE_FILES)


def own_files(folder: str) -> list[str]:
    """What is surely part of the SavedModel in `folder`, its graph first. Links are not followed."""
    own = [name for name in (*GRAPH_FILES, FINGERPRINT, *_SIDE_FILES) if paths.exists(join(folder, name))]
    for part in _SIDE_FOLDERS:
        path = join(folder, part)
        if paths.is_real_folder(path) and paths.names_in(path):
            names = [f"{part}/{name}" for name in paths.leaves(path)]
            known = _named_assets(folder) if part == "assets" else {_DEBUG_INFO, WARMUP_FILE}
            own += [name for name in names if name in known or CHECKPOINT_FILE.fullmatch(name)]
        elif gfile.isdir(path):
            own.append(part)
    return own


def _is_file(path: str) -> bool:
    return os.path.isfile(path) if paths.is_local(path) else gfile.exists(path) and not gfile.isdir(path)


def _named_assets(folder: str) -> set[str]:
    """The assets that the graph in `folder` names; none if the graph is damaged or is text."""
    with contextlib.suppress(DecodeError, FileNotFoundError):
        graphs = SavedModel.FromString(paths.read(join(folder, GRAPH_FILES[0]))).meta_graphs
        return {f"assets/{asset.filename}" for graph in graphs for asset in assets_of(graph)}
    return set()
