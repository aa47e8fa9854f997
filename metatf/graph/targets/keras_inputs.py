"""Keras models as targets: what they take as inputs, and how to call them.

Keras 3 and tf-keras share no base class, and neither should be imported just to ask. So a model is known by
what it has, and its library is the one that defines it.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import tensorflow as tf

if TYPE_CHECKING:
    import keras

MASK = "_keras_mask"
"""The attribute of a tensor by which Keras passes its mask on. It does not enter or leave a `tf.function`."""


def is_keras_model(target: object) -> bool:
    """Whether `target` is a model or a layer, of either Keras."""
    # The class comes first, since tf-keras raises an error for the weights of a model that is not built.
    return callable(target) and any(hasattr(each, "trainable_weights") for each in (type(target), target))


def library_of(model: keras.Model) -> ModuleType:
    is_keras_2 = any(base.__module__.startswith("tf_keras.") for base in type(model).__mro__)
    return sys.modules["tf_keras" if is_keras_2 else "keras"]


def symbolic_inputs(model: keras.Model) -> keras.KerasTensor | None:
    nests = (getattr(model, name, None) for name in ("_inputs_struct", "_nested_inputs", "inputs"))
    inputs = next((nest for nest in nests if nest is not None), None)
    return inputs[0] if isinstance(inputs, list) and len(inputs) == 1 else inputs


def input_specs(model: keras.Model) -> tf.TypeSpec | list[tf.TypeSpec] | dict[str, tf.TypeSpec] | None:
    """The named specs of the model's inputs; `None` for a subclassed model, which declares none."""
    inputs = symbolic_inputs(model)
    return None if inputs is None else tf.nest.map_structure(_spec_of, inputs)


def _spec_of(symbol: keras.KerasTensor) -> tf.TypeSpec:
    spec = getattr(symbol, "type_spec", None)  # tf-keras
    if spec is not None and not isinstance(spec, tf.TensorSpec):
        return spec
    if getattr(symbol, "sparse", False):
        return tf.SparseTensorSpec(symbol.shape, symbol.dtype)
    if getattr(symbol, "ragged", False):
        return tf.RaggedTensorSpec(symbol.shape, symbol.dtype)
    return tf.TensorSpec(symbol.shape, symbol.dtype, name=symbol.name)


def call_parameters(model: keras.Model) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(model, "call", model)).parameters


def with_keywords(
    model: keras.Model, args: Sequence[object], kwargs: Mapping[str, object], **further: object
) -> dict[str, object]:
    """`kwargs`, and each of `further` that the caller has not given, by name or by position."""
    positional = [name for name, each in call_parameters(model).items() if each.kind < each.VAR_POSITIONAL]
    given = {*positional[: len(args)], *(name for name, value in kwargs.items() if value is not None)}
    return {**kwargs, **{name: value for name, value in further.items() if name not in given}}


def at_inference(model: keras.Model) -> Callable[..., object]:
    """Calls the model with `training=False`. A layer such as `RandomFlip` trains unless it is told not to."""

    def call(*args: object, **kwargs: object) -> object:
        return model(*args, **with_keywords(model, args, kwargs, training=False))

    return call
