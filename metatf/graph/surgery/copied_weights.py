"""Finds the constants that tracing made of a variable, as it does of the statistics of a `Normalization`."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from metatf.errors import TargetError
from metatf.graph.program.body import Body, map_ops, named_constant
from metatf.graph.program.calls import CALLERS, arguments_of, functions_of
from metatf.graph.program.program import Program
from metatf.graph.program.tensors import shape_of
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.graph.targets.saved_model.objects import of_optimizers, stem
from metatf.graph.targets.stored_edits import edit_meta_graph
from metatf.meta.terms import Op, constant_value

_STATISTICS = {"mean": ("Sub", "Add", "AddV2"), "variance": ("Sqrt",)}
"""The ops of a Keras `Normalization` that read each copy. Both copies may hold the same numbers."""
_ONLY_IN_TRAINING = re.compile(r"(^|[/_])(metrics|seed_generator)[/_]|\.OPTIMIZER_SLOT")


def with_copies_replaced(model: TFlowMetaGraph, values: Mapping[str, np.ndarray]) -> TFlowMetaGraph:
    """`model`, with `values` in the constants that stand for those variables that no signature reads."""
    replacements: dict[str, np.ndarray] = {}
    for name, is_in_use in _unserved(model, values).items():
        old = model.weights[name]
        if np.array_equal(old, values[name], equal_nan=old.dtype.kind == "f"):
            continue
        copies = _copies(model.program(), name, old)
        if not (copies or is_in_use) and _may_have_a_copy(model.program(), old):
            raise TargetError(
                f"No signature or saved function reads the variable {name!r}, so a new value would not reach "
                "what runs: the model may have been traced with a copy of it. Leave it out, or change the "
                "copy with `substitute`."
            )
        for op in copies:
            like = constant_value(op.output(0))
            assert like is not None
            replacements[op.name] = values[name].reshape(like.shape).astype(like.dtype)
    if not replacements:
        return model

    def replaced(op: Op) -> Op:
        return named_constant(replacements[op.name], op.name).op if op.name in replacements else op

    return edit_meta_graph(model, lambda p: p.with_main(map_ops(p.main, replaced)), edits_others=False)


def _unserved(model: TFlowMetaGraph, values: Mapping[str, np.ndarray]) -> dict[str, bool]:
    """The variables that may have copies, and whether a saved function or training has a use for each."""
    objects, keys = model.objects, model.stored_objects.keys
    if not objects.graph.nodes:  # a graph of version 1 reads its variables where it needs them
        return {}
    internal = filter(objects.is_keras_internal, objects.exports)
    functions = set(objects.graph.concrete_functions).difference(internal)
    read = {keys.get(at) for name in functions for at in objects.bound_inputs(name)}
    trained = {keys.get(at) for at in of_optimizers(objects.graph)}
    stored = {name: str(model.state.variables[name].key) for name in values if name not in objects.by_node}
    return {
        name: key in read or bool(_ONLY_IN_TRAINING.search(f"{name}/{key}"))
        for name, key in stored.items()
        if key not in trained
    }


def _may_have_a_copy(program: Program, value: np.ndarray) -> bool:
    """Whether a constant may have been computed from `value`. Counters and scalar literals do not count."""
    dtype = tf.as_dtype(value.dtype)
    if dtype.is_integer and not value.ndim:
        return False
    saved = [name for name, export in program.exports.items() if not export.alias]
    for body in (program.main, *program.library.reached_from(program.main.ops, saved)):
        for op in body.of_type(["Const"]):
            held = op.output(0)
            size, is_real = shape_of(held).num_elements(), held.dtype.is_floating
            if is_real and (size > 1 or body is program.main or value.size == 1):
                return True
            if op.dtypes == (dtype,) and size == value.size and dtype != tf.string:
                return True
    return False


def _copies(program: Program, name: str, value: np.ndarray) -> list[Op]:
    """The captured constants that hold `value`, and that the variable's own layer reads."""
    scope, _, leaf = name.rpartition("/")
    layer, role = stem(scope.rpartition("/")[2]), stem(leaf)

    def is_in_the_layer(user: Op) -> bool:
        scopes = map(stem, str(user.name).split("/")[:-1])
        return layer in ("", *scopes) and user.type in _STATISTICS.get(role, [user.type])

    def holds_the_value(op: Op) -> bool:
        held = constant_value(op.output(0)) if op.type == "Const" and op.dtypes != (tf.string,) else None
        if held is None or held.size != value.size:
            return False
        is_same_kind = (held.dtype.kind in "iub") == (value.dtype.kind in "iub")
        return is_same_kind and np.array_equal(held.reshape(-1), value.reshape(-1).astype(held.dtype))

    if role not in _STATISTICS and len(np.unique(value)) < 2:
        return []  # any constant might hold that number
    candidates = filter(holds_the_value, program.main.ops if value.dtype != object else ())
    users = {op.name: (op, _users(program, program.main, op)) for op in candidates}
    found = [op for op, ops in users.values() if ops and all(map(is_in_the_layer, ops))]
    return found if len(found) == 1 else []


def _users(program: Program, body: Body, source: Op) -> list[Op]:
    """The ops that compute with `source`, in whichever functions it is passed to."""
    found = []
    for op in (op for op in body.ops if any(tensor.op is source for tensor in op.flat)):
        if op.type not in CALLERS:
            found.append(op)
            continue
        for inner in filter(None, (program.library.body(name, op) for name in functions_of(op))):
            pairs = zip(inner.inputs, arguments_of(op), strict=True)
            found += [
                each for parameter, t in pairs if t.op is source for each in _users(program, inner, parameter)
            ]
    return found
