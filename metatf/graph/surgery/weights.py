"""`with_weights`: a stored model with other values in its checkpoint."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from metatf.errors import TargetError
from metatf.graph.program.state import Variable, resource_of
from metatf.graph.surgery.copied_weights import with_copies_replaced
from metatf.graph.surgery.freezing import assigned_on_loading
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.graph.targets.saved_model.state_reading import SavedValue
from metatf.ops.library import suggestion


def with_weights(model: TFlowMetaGraph, arrays: Mapping[str, ArrayLike]) -> TFlowMetaGraph:
    """A copy of a loaded model with new values for some variables, by their names in `model.weights`.

    A value must have its variable's shape, and is converted to its dtype. A value that would not reach what
    the model runs is refused.
    """
    if not isinstance(model, TFlowMetaGraph) or model.bundle is None:
        raise TargetError(
            "with_weights takes a model from `load` that has a checkpoint. For a live model, assign its "
            "variables; for a frozen one, `substitute` its constants."
        )
    entries, weights = model.bundle.stored_tensors(), model.weights
    has_duplicates = bool(model.second_keys) or model.stored_objects.has_unused_duplicates(model.state)
    values, assigned = {}, assigned_on_loading(model.program())
    for name, array in arrays.items():
        variable = model.state.variables[name] if name in weights else None
        if variable is None or not isinstance(variable.value, SavedValue):
            raise TargetError(f"The model has no stored variable {name!r}.{suggestion(name, list(weights))}")
        saved, value = variable.value, _converted(name, array, variable)
        if resource_of(model.by_name[name]) in assigned and not np.array_equal(value, weights[name]):
            raise TargetError(
                f"The model's init op assigns the variable {name!r} after the checkpoint is read, which "
                "would undo a new value. `substitute` what it assigns."
            )
        values[name] = value
        if has_duplicates and name not in model.objects.by_node:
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
        entries[saved.key] = entries[model.second_keys.get(name, saved.key)] = value
    return with_copies_replaced(model, values).with_bundle(model.bundle.with_checkpoint(entries))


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
