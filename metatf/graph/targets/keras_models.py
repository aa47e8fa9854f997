"""Keras models as targets: what they take as inputs, and a model that runs an edited graph of one.

Keras 3 and tf-keras share no base class, and neither should be imported just to ask. So a model is known by
what it has, and its library is the one that defines it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

import tensorflow as tf

from metatf import _tf
from metatf.errors import TargetError

if TYPE_CHECKING:
    import keras

Tensors = TypeVar("Tensors")
"""A tensor, or a nest of them."""

FunctionEdit = Callable[[_tf.ConcreteFunction], _tf.ConcreteFunction]


def is_keras_model(target: object) -> bool:
    """Whether `target` is a model or a layer, of either Keras."""
    return callable(target) and hasattr(target, "trainable_weights")


def input_specs(model: keras.Model) -> tf.TypeSpec | list[tf.TypeSpec] | dict[str, tf.TypeSpec] | None:
    """What the model takes, with the inputs' names; `None` for one that does not say, as a subclass."""
    inputs = _symbolic_inputs(model)
    return None if inputs is None else tf.nest.map_structure(_spec_of, inputs)


def as_keras_model(model: keras.Model, edit: FunctionEdit) -> keras.Model:
    """A model over the same weights, which computes what `edit` makes of the graph of `model`."""
    if not is_keras_model(model):
        raise TargetError(f"`as_model=True` needs a Keras model, not a {type(model).__name__}.")
    library, inputs = _library_of(model), _symbolic_inputs(model)
    with tf.init_scope():
        calls = _EditedCalls(model, edit)
        if inputs is None:
            return _wrapper(library, calls)
        new = library.Model(inputs, _wrapper(library, calls)(inputs), name=model.name)
    if getattr(model, "output_names", None):
        new.output_names = list(model.output_names)  # losses and metrics may be keyed by them
    return new


def _library_of(model: keras.Model) -> ModuleType:
    is_keras_2 = any(base.__module__.startswith("tf_keras.") for base in type(model).__mro__)
    return sys.modules["tf_keras" if is_keras_2 else "keras"]


def _symbolic_inputs(model: keras.Model) -> keras.KerasTensor | None:
    nests = (getattr(model, name, None) for name in ("_inputs_struct", "_nested_inputs", "inputs"))
    inputs = next((nest for nest in nests if nest is not None), None)
    return inputs[0] if isinstance(inputs, list) and len(inputs) == 1 else inputs


def _spec_of(symbol: keras.KerasTensor) -> tf.TypeSpec:
    spec = getattr(symbol, "type_spec", None)  # tf-keras
    if spec is not None and not isinstance(spec, tf.TensorSpec):
        return spec
    if getattr(symbol, "sparse", False):
        return tf.SparseTensorSpec(symbol.shape, symbol.dtype)
    if getattr(symbol, "ragged", False):
        return tf.RaggedTensorSpec(symbol.shape, symbol.dtype)
    return tf.TensorSpec(symbol.shape, symbol.dtype, name=symbol.name)


class _EditedCalls:
    """Calls a model through edited graphs: one for each mode, and for each choice of trainable layers."""

    def __init__(self, model: keras.Model, edit: FunctionEdit) -> None:
        self.model, self.edit, self.specs = model, edit, input_specs(model)
        self.functions: dict[tuple[bool, ...], _tf.Function] = {}
        self.edited: dict[int, _tf.ConcreteFunction] = {}
        self.created: list[tf.Variable] = []
        """The variables that the rules made while they edited the first graph."""
        self.added: list[tf.Variable] = []
        """The variables that the edited graphs use beside the model's."""
        if self.specs is not None:
            self._graph(self.specs, {}, training=True)
            self._graph(self.specs, {}, training=False)

    def __call__(self, inputs: Tensors, training: bool, mask: Tensors | None) -> Tensors:
        given = {
            at: tf.convert_to_tensor(each)
            for at, each in enumerate(tf.nest.flatten(mask))
            if each is not None
        }
        specs = {at: tf.TensorSpec([None] * len(each.shape), each.dtype) for at, each in given.items()}
        graph = self._graph(inputs if self.specs is None else self.specs, specs, training)
        outputs, masks, losses = graph(inputs, given)
        for output, its_mask in zip(tf.nest.flatten(outputs), masks, strict=True):
            if its_mask is not None:
                output._keras_mask = its_mask
        for layer, its_losses in zip(self.model._flatten_layers(), losses, strict=True):
            for loss in its_losses:
                layer.add_loss(loss)
        return outputs

    def _graph(
        self, inputs: object, masks: Mapping[int, tf.TensorSpec], training: bool
    ) -> _tf.ConcreteFunction:
        # Batch norm asks whether it is trainable, so another choice needs another trace.
        key = (training, *(layer.trainable for layer in self.model._flatten_layers()))
        if key not in self.functions:
            self.functions[key] = tf.function(lambda inputs, masks: _run(self.model, inputs, masks, training))
        trace = self.functions[key].get_concrete_function(inputs, masks)
        if id(trace) not in self.edited:
            with tf.init_scope():
                self.edited[id(trace)] = self._edit_again(trace) if self.edited else self._edit_first(trace)
        return self.edited[id(trace)]

    def _edit_first(self, trace: _tf.ConcreteFunction) -> _tf.ConcreteFunction:
        def create(next_creator: Callable[..., tf.Variable], **options: object) -> tf.Variable:
            self.created.append(next_creator(**options))
            return self.created[-1]

        with tf.variable_creator_scope(create):
            edited = self.edit(trace)
        self.added = self._unknown_variables(edited, trace)
        if self.added and self.specs is None:
            raise TargetError(
                f"A model that does not declare its inputs cannot gain the variable {self.added[0].name!r}. "
                "Wrap it first, as in `keras.Model(inputs, model(inputs))`."
            )
        return edited

    def _edit_again(self, trace: _tf.ConcreteFunction) -> _tf.ConcreteFunction:
        """A rule that makes variables gets those that it made before, or training would not reach them."""
        unused = list(self.created)

        def reuse(next_creator: Callable[..., tf.Variable], **options: object) -> tf.Variable:
            new = next_creator(**options)
            is_same = unused and (unused[0].name, unused[0].shape) == (new.name, new.shape)
            return unused.pop(0) if is_same else new

        with tf.variable_creator_scope(reuse):
            edited = self.edit(trace)
        if self._unknown_variables(edited, trace) or 0 < len(unused) < len(self.created):
            raise TargetError(
                "The rules bring other variables into this model's graph for training than for inference. "
                "Make each variable once, and have the rule look it up by the name of the matched node."
            )
        return edited

    def _unknown_variables(
        self, edited: _tf.ConcreteFunction, trace: _tf.ConcreteFunction
    ) -> list[tf.Variable]:
        known = {id(variable.handle) for variable in (*self.added, *self.model.variables, *trace.variables)}
        return [variable for variable in edited.variables if id(variable.handle) not in known]


def _run(
    model: keras.Model, inputs: Tensors, given: Mapping[int, tf.Tensor], training: bool
) -> tuple[Tensors, list[tf.Tensor | None], list[list[tf.Tensor]]]:
    """The outputs; and the masks and losses, which Keras passes on by ways that do not leave a function."""
    model._clear_losses()
    for position, mask in given.items():
        tf.nest.flatten(inputs)[position]._keras_mask = mask
    outputs = model(inputs, training=training)
    masks = [getattr(output, "_keras_mask", None) for output in tf.nest.flatten(outputs)]
    losses = [list(_added_losses(layer)) for layer in model._flatten_layers()]
    model._clear_losses()
    return outputs, masks, losses


def _added_losses(layer: keras.Layer) -> Sequence[tf.Tensor]:
    """Not the penalties on weights, which Keras finds by itself."""
    return layer._eager_losses if hasattr(layer, "_eager_losses") else layer._losses


def _wrapper(library: ModuleType, calls: _EditedCalls) -> keras.Model:
    class Rewritten(library.Model):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__(name=f"{calls.model.name}_rewritten", autocast=False)
            self.original = calls.model
            self.added = [_as_weight(library, variable) for variable in calls.added]
            self.built = calls.model.built

        def call(self, inputs: Tensors, training: bool | None = None, mask: Tensors | None = None) -> Tensors:
            return calls(inputs, bool(training), mask)

        def get_config(self) -> dict[str, str]:
            raise NotImplementedError("A rewritten model's edits are in no configuration. `export` it.")

    return Rewritten()


def _as_weight(library: ModuleType, variable: tf.Variable) -> keras.Variable:
    """Keras 3 tracks only its own kind of variable, which can wrap one of TensorFlow's."""
    if library.__name__ == "tf_keras":
        return variable
    return library.Variable(variable, dtype=variable.dtype.name, trainable=variable.trainable)
