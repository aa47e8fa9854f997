"""Turns a `.keras` or `.h5` file into a temporary SavedModel, without running code from the file."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import weakref
import zipfile

import tensorflow as tf

from metatf.errors import LoadError, MetaTFError
from metatf.graph.files import paths
from metatf.graph.files.exporting import export
from metatf.graph.targets.function_adapters import FunctionAdapter
from metatf.graph.targets.kinds import adapter_for

_ENDINGS = {b"PK\x03\x04": ".keras", b"\x89HDF": ".h5"}
_LOAD_IT_YOURSELF = (
    "Load it with `keras.models.load_model` (or `tf_keras`, if Keras 2 wrote it), and pass that model."
)


class TemporaryFolder(str):
    """The path of a folder that is deleted once no model refers to it."""


def keras_ending(path: str) -> str | None:
    """The ending that Keras expects of this file, if it starts as Keras's files do."""
    return _ENDINGS.get(paths.read(path, 4))


def as_saved_model(path: str, ending: str) -> str:
    """A folder with the model that the Keras file holds, as it runs at inference."""
    with tempfile.TemporaryDirectory() as scratch:
        if not (paths.is_local(path) and path.endswith(ending)):
            paths.copy_file(path, path := os.path.join(scratch, f"model{ending}"))
        _check_holds_a_model(path, ending)
        folder = TemporaryFolder(os.path.realpath(tempfile.mkdtemp(prefix="metatf-")))
        weakref.finalize(folder, _delete, str(folder), os.getpid())
        try:
            adapter = adapter_for(_read(path))
            assert isinstance(adapter, FunctionAdapter)
            export(adapter.traces(), folder)
        except MetaTFError:
            raise
        except Exception as error:
            raise LoadError(
                f"its Keras model cannot be traced: {_reason(error)}. {_LOAD_IT_YOURSELF}"
            ) from error
    return folder


def _delete(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked worker
        shutil.rmtree(folder, ignore_errors=True)


def _check_holds_a_model(path: str, ending: str) -> None:
    if ending != ".keras":
        return
    if not zipfile.is_zipfile(path):
        raise LoadError("it is a zip archive that is cut off or damaged. Export or fetch it again.")
    with zipfile.ZipFile(path) as archive:
        if "config.json" not in archive.namelist():
            raise LoadError("it is a zip archive, but no .keras file. Unpack it first.")


def _read(path: str) -> tf.Module:
    import keras  # slow to import, and only these files need it

    if keras.backend.backend() != "tensorflow":
        raise LoadError(f"Keras is set to run on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
    try:
        with tf.init_scope():
            return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # Keras raises whatever a layer's constructor does
        ending = os.path.splitext(path)[1]
        raise LoadError(
            f'Keras\'s safe mode gives "{_reason(error)}" for this {ending} file. {_LOAD_IT_YOURSELF}'
        ) from error


def _reason(error: BaseException) -> str:
    """The first sentence of the innermost error. The outer ones quote the model's whole configuration."""
    while (inner := error.__cause__ or error.__context__) is not None and "could not be deserialized" in str(
        error
    ):
        error = inner
    return re.split(r"\.\s|\n", str(error).strip())[0].rstrip(".")[:200]
