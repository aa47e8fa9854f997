"""Turns a `.keras` or `.h5` file into a temporary SavedModel, without running code from the file."""

from __future__ import annotations

import json
import os
import re
import tempfile
import zipfile
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from metatf.errors import LoadError, MetaTFError
from metatf.graph.files import paths
from metatf.graph.files.exporting import export
from metatf.graph.targets.kinds import adapter_for

_ENDINGS = {b"PK\x03\x04": ".keras", b"\x89HDF": ".h5"}
_LOAD_IT_YOURSELF = (
    "Load it with `keras.models.load_model` (or `tf_keras`, if Keras 2 wrote it), and pass that model."
)

_CALLS_PYTHON = ("Lambda", "__lambda__", "TensorFlowOpLayer", "InstanceMethod", "ClassMethod")
_ACTIVATION_MODULES = ("builtins", "keras.activations", "tf_keras.activations")
_KERAS_MODULE = re.compile(
    r"(tf_)?keras(\.src)?(\.(layers|engine|initializers|regularizers|constraints|mixed_precision)[\w.]*)?"
)
_ARITHMETIC = re.compile(
    r"(math|nn|linalg|__operators__)\.\w+|(compat\.v1\.)?(cast|clip_by_value|concat|convert_to_tensor"
    r"|expand_dims|gather|identity|pad|reshape|shape|split|squeeze|stack|tile|transpose|unstack|where"
    r"|broadcast_to|einsum|gather_nd|image\.resize|one_hot|(ones|zeros)_like|repeat|reverse|stop_gradient)"
)
"""The functions that Keras 2 makes a layer of, where a model applies them to its tensors."""


def keras_ending(path: str) -> str | None:
    """The ending that Keras expects of this file, if it starts as Keras's files do."""
    return _ENDINGS.get(paths.read(path, 4))


def as_saved_model(path: str, ending: str) -> str:
    """A folder with the model that the Keras file holds, as it runs at inference."""
    with tempfile.TemporaryDirectory() as scratch:
        if not (paths.is_local(path) and path.endswith(ending)):
            paths.copy_file(path, path := os.path.join(scratch, f"model{ending}"))
        folder = paths.temporary_folder()
        try:
            export(adapter_for(_read(path)).traces(), folder)
        except MetaTFError:
            raise
        except Exception as error:
            raise LoadError(
                f"its Keras model cannot be traced: {_reason(error)}. {_LOAD_IT_YOURSELF}"
            ) from error
    return folder


def _read(path: str) -> tf.Module:
    try:
        with tf.init_scope():
            version, config = _header(path)
            # Keras 3 would read a Keras 2 file too, but gives names such as `hard_sigmoid` another meaning.
            return _read_keras_2(path, config) if version.startswith(("1.", "2.")) else _read_keras_3(path)
    except LoadError:
        raise
    except Exception as error:  # Keras raises whatever a layer's constructor does
        ending = os.path.splitext(path)[1]
        raise LoadError(
            f'Keras\'s safe mode gives "{_reason(error)}" for this {ending} file. {_LOAD_IT_YOURSELF}'
        ) from error


def _header(path: str) -> tuple[str, str | bytes]:
    """The version of Keras that wrote a file, and the model's configuration as JSON."""
    if path.endswith(".keras"):
        if not zipfile.is_zipfile(path):
            raise LoadError("it is a zip archive that is cut off or damaged. Export or fetch it again.")
        with zipfile.ZipFile(path) as archive:
            if "config.json" not in archive.namelist():
                raise LoadError("it is a zip archive, but no .keras file. Unpack it first.")
            metadata = archive.read("metadata.json") if "metadata.json" in archive.namelist() else "{}"
            return json.loads(metadata).get("keras_version", ""), archive.read("config.json")
    import h5py

    with h5py.File(path, "r") as file:
        return tf.compat.as_str(file.attrs.get("keras_version", "")), file.attrs.get("model_config", "{}")


def _read_keras_3(path: str) -> tf.Module:
    import keras  # slow to import, and only these files need it

    if keras.backend.backend() != "tensorflow":
        raise LoadError(f"Keras is set to run on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
    return keras.saving.load_model(path, compile=False, safe_mode=True)


def _read_keras_2(path: str, config: str | bytes) -> tf.Module:
    """Load a Keras 2 file, if it holds no code. Keras 2's safe mode skips `.h5`, and allows imports."""
    import tf_keras

    for entry in _entries(json.loads(config)):
        if found := _code_in(entry):
            raise LoadError(f"safe mode refuses {found} in this Keras 2 file. {_LOAD_IT_YOURSELF}")
    return tf_keras.saving.load_model(path, compile=False, safe_mode=True)


def _entries(config: Any) -> Iterator[dict[str, Any]]:
    """Each dict in a configuration, but for the settings of `compile`, which are not read."""
    pending = [config]
    while pending:
        entry = pending.pop()
        if isinstance(entry, dict):
            yield entry
            pending += [value for key, value in entry.items() if key != "compile_config"]
        elif isinstance(entry, list):
            pending += entry


def _code_in(entry: dict[str, Any]) -> str | None:
    """What an entry would run or read, other than Keras's own layers and TensorFlow's arithmetic."""
    import tf_keras

    name, module, config = (entry.get(key) for key in ("class_name", "module", "config"))
    if isinstance(entry.get("vocabulary"), str):
        return f"the vocabulary file {entry['vocabulary']!r}"
    if "function" in entry and not _ARITHMETIC.fullmatch(str(entry["function"])):
        return "a Lambda layer" if "function_type" in entry else f"the function {entry['function']!r}"
    if name in _CALLS_PYTHON or (module and "." in f"{name}{entry.get('registered_name')}"):
        return f"a {name!r} layer"
    if name == "function":
        is_own = module in _ACTIVATION_MODULES and config in tf_keras.activations.__dict__
        return None if is_own else f"the function {config!r}"
    return None if module is None or _KERAS_MODULE.fullmatch(module) else f"the module {module!r}"


def _reason(error: BaseException) -> str:
    """The first sentence of the innermost error. The outer ones quote the model's whole configuration."""
    while "could not be deserialized" in str(error) and (inner := error.__cause__ or error.__context__):
        error = inner
    return re.split(r"\.\s|\n", str(error).strip())[0].rstrip(".")[:200]
