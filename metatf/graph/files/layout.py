"""Which files in a folder belong to a SavedModel."""

from __future__ import annotations

import contextlib
import os

from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from metatf.graph.files import paths
from metatf.graph.files.paths import gfile, join
from metatf.graph.targets.bundle import CHECKPOINT_FILE, CHECKPOINT_PREFIX, SourceFile

GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
FINGERPRINT = "fingerprint.pb"
ASSETS_COLLECTION = "saved_model_assets"

_SIDE_FILES = ("keras_metadata.pb", "tfhub_module.pb")
_SIDE_FOLDERS = ("variables", "assets", "assets.extra", "debug")
_DEBUG_INFO = "debug/saved_model_debug_info.pb"


def graph_file(folder: str) -> str | None:
    """The file with the graph, if `folder` is a SavedModel."""
    return next((join(folder, name) for name in GRAPH_FILES if paths.exists(join(folder, name))), None)


def side_files(folder: str) -> dict[str, SourceFile]:
    """What goes with a SavedModel's graph: variables, assets, and whatever else lies in its folder.

    Hidden folders are left out, and so are other SavedModels. Links are followed, but not round in a circle.
    """
    files = {}
    pending = [(name, {folder}) for name in paths.names_in(folder) if name not in (*GRAPH_FILES, FINGERPRINT)]
    for name, above in pending:
        path = join(folder, name)
        if _is_file(path):
            files[name] = SourceFile.at(path, folder)
        if not gfile.isdir(path) or (real := paths.resolved(path)) in above:
            continue
        if is_needed(name) or not (name.startswith(".") or graph_file(path)):
            pending += [(f"{name}/{inner}", above | {real}) for inner in paths.names_in(path)]
    return files


def checkpoint_beside(meta_file: str) -> dict[str, SourceFile]:
    """The checkpoint that a saver wrote with a `.meta` file, by the names that it has in a SavedModel."""
    folder, stem = os.path.split(os.path.splitext(meta_file)[0])
    endings = [name.removeprefix(stem) for name in paths.names_in(folder) if name.startswith(f"{stem}.")]
    return {
        CHECKPOINT_PREFIX + ending: SourceFile.at(join(folder, stem + ending))
        for ending in endings
        if ".index" in endings and CHECKPOINT_FILE.fullmatch(CHECKPOINT_PREFIX + ending)
    }


def is_needed(name: str) -> bool:
    """Whether the model depends on this file of its folder, as it does not on a log or a licence."""
    return name.partition("/")[0] in ("variables", "assets", *_SIDE_FILES)


def own_files(folder: str) -> list[str]:
    """What is surely part of the SavedModel in `folder`, its graph first. Links are not followed."""
    own = [name for name in (*GRAPH_FILES, FINGERPRINT, *_SIDE_FILES) if paths.exists(join(folder, name))]
    for part in _SIDE_FOLDERS:
        path = join(folder, part)
        if paths.is_real_folder(path) and paths.names_in(path):
            names = [f"{part}/{name}" for name in paths.leaves(path)]
            known = _named_assets(folder) if part == "assets" else {_DEBUG_INFO}
            own += [name for name in names if name in known or CHECKPOINT_FILE.fullmatch(name)]
        elif gfile.isdir(path):
            own.append(part)
    return own


def _is_file(path: str) -> bool:
    return os.path.isfile(path) if paths.is_local(path) else gfile.exists(path) and not gfile.isdir(path)


def _named_assets(folder: str) -> set[str]:
    """The assets that the graph in `folder` names. If it is damaged or text, they count as the user's."""
    assets: list[AssetFileDef] = []
    with contextlib.suppress(DecodeError, FileNotFoundError):
        for graph in SavedModel.FromString(paths.read(join(folder, GRAPH_FILES[0]))).meta_graphs:
            assets += graph.asset_file_def
            packed = graph.collection_def[ASSETS_COLLECTION].any_list.value
            assets += [AssetFileDef.FromString(item.value) for item in packed]
    return {f"assets/{asset.filename}" for asset in assets}
