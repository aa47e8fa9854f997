"""`with_weights`: a stored model with other values in its checkpoint."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from metatf.errors import TargetError
from metatf.graph.program.state import Variable
from metatf.graph.targets.bundle import CHECKPOINT_FILE
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.graph.targets.saved_model.state_reading import SavedValue
from metatf.graph.targets.saved_model.twins import shows_twins
from metatf.ops.library import suggestion


def with_weights(model: TFlowMetaGraph, arrays: Mapping[str, ArrayLike]) -> TFlowMetaGraph:
    """A copy of a loaded model with new values for some variables, by their names in `model.weights`.

    A value must have its variable's shape, and is converted to its dtype.
    """
    if not isinstance(model, TFlowMetaGraph) or model.bundle is None:
        raise TargetError(
            "with_weights takes a SavedModel from `load`. For a live model, assign its variables."
        )
    entries, weights = model.bundle.stored_tensors(), model.weights
    has_twins = bool(model.twin_keys) or shows_twins(model.objects, model.state)
    for name, array in arrays.items():
        variable = model.state.variables[name] if name in weights else None
        if variable is None or not isinstance(variable.value, SavedValue):
            raise TargetError(f"The model has no stored variable {name!r}.{suggestion(name, list(weights))}")
        saved, value = variable.value, _converted(name, array, variable)
        if has_twins and name not in model.objects.by_node:
            if np.array_equal(value, weights[name]):
                continue
            raise TargetError(
                f"The model stores variables twice, once for each loader. No signature uses {name!r}, so its "
                "second copy cannot be found. Load the model with tf.saved_model.load, and assign it there."
            )
        if saved.part:
            whole = np.array(SavedValue(lambda: entries, saved.key).read())
            whole[saved.slices()] = value
            value = whole
        value.flags.writeable = False
        entries[saved.key] = entries[model.twin_keys.get(name, saved.key)] = value
    files = {name: file for name, file in model.bundle.files.items() if not CHECKPOINT_FILE.fullmatch(name)}
    return model.with_bundle(dataclasses.replace(model.bundle, files=files, checkpoint=entries))


def _converted(name: str, array: ArrayLike, variable: Variable) -> np.ndarray:
    """A copy of `array` in the variable's dtype."""
    given, dtype = np.asarray(array), variable.dtype
    if not variable.shape.is_compatible_with(given.shape):
        raise TargetError(f"The variable {name!r} has the shape {variable.shape}, not {given.shape}.")
    is_text = given.dtype.kind in "OSU"
    if dtype == tf.string and is_text:
        return np.vectorize(tf.compat.as_bytes, [object])(given)
    if dtype != tf.string and not is_text and (dtype.is_complex or given.dtype.kind != "c"):
        with np.errstate(all="ignore"):
            value = given.astype(dtype.as_numpy_dtype)
        rounds = (dtype.is_floating or dtype.is_complex) and np.array_equal(
            np.isfinite(value), np.isfinite(given)
        )
        if rounds or np.array_equal(value, given):
            return value
    raise TargetError(f"The variable {name!r} is {dtype.name}, which cannot hold these {given.dtype} values.")
