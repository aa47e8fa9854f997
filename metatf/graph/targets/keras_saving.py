"""A rewritten model and Keras's files: it loads its original's weights, and refuses to be saved whole.

Keras empties a file first, and asks the model for its configuration afterwards. It calls no method of a
nested model before that, so the check has to wrap Keras's own writers.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import tensorflow as tf

from metatf.errors import SaveError

if TYPE_CHECKING:
    import keras

_WRITERS = {
    "keras": {"saving.saving_lib": "save_model", "legacy.saving.legacy_h5_format": "save_model_to_hdf5"},
    "tf_keras": {"saving.saving_lib": "save_model", "saving.legacy.hdf5_format": "save_model_to_hdf5"},
}


class _NotSavable(SaveError, NotImplementedError):
    """Keras takes a `NotImplementedError` from `get_config` to mean that a model has no configuration."""


def refuse_to_save(model: keras.Model) -> NoReturn:
    """The `get_config` of a rewritten model."""
    raise _NotSavable(
        f"A Keras file or clone cannot hold the edits of {model.name!r}, which are in no configuration. "
        "`export` it, or call `save_weights` on the original, which has the same weights."
    )


def weights_loader(load: Callable[..., Any], original: keras.Model) -> Callable[..., Any]:
    """A `load_weights` that also takes a file of the original, whose layers lie one level higher."""

    def load_weights(self: keras.Model, filepath: object, *args: Any, **kwargs: Any) -> Any:
        if tf.io.gfile.exists(f"{filepath}.index"):  # a wrong checkpoint raises nothing, so check its keys
            keys = [key.split("/") for key, _ in tf.train.list_variables(str(filepath))]
            is_own = any(part in ("original", "added") for key in keys for part in key)
            loader = functools.partial(load, self) if is_own else original.load_weights
            return loader(filepath, *args, **kwargs)
        try:
            return load(self, filepath, *args, **kwargs)
        except ValueError:
            return original.load_weights(filepath, *args, **kwargs)

    return load_weights


@functools.cache
def guard_writers(library: ModuleType) -> None:
    """Make Keras's writers refuse a rewritten model before they touch a file. Others save as before."""
    for path, name in _WRITERS[library.__name__].items():
        module = importlib.import_module(f"{library.__name__}.src.{path}")
        setattr(module, name, _guarded(getattr(module, name), library))
    cloning: Any = importlib.import_module(f"{library.__name__}.src.models.cloning")
    clone = cloning._clone_sequential_model

    def guarded_clone(model: keras.Model, *args: object, **kwargs: object) -> object:
        """Keras clones a subclass of `Sequential` from its layers alone, which have no edits."""
        if type(model).get_config is refuse_to_save:
            refuse_to_save(model)
        return clone(model, *args, **kwargs)

    cloning._clone_sequential_model = guarded_clone


def _guarded(write: Callable[..., object], library: ModuleType) -> Callable[..., object]:
    @functools.wraps(write)
    def guarded(model: keras.Model, *args: object, **kwargs: object) -> object:
        layers = model._flatten_layers() if isinstance(model, library.layers.Layer) else ()
        if any(type(layer).get_config is refuse_to_save for layer in layers):
            library.saving.serialize_keras_object(model)  # raises, unless its config rebuilds that part
        return write(model, *args, **kwargs)

    return guarded
