"""A Keras model that runs an edited graph of another, and otherwise trains and predicts as that one does."""

from __future__ import annotations

from types import MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from metatf.errors import TargetError
from metatf.graph.targets.keras_calls import EditedCalls, FunctionEdit, added_losses
from metatf.graph.targets.keras_inputs import call_parameters, is_keras_model, library_of, symbolic_inputs
from metatf.graph.targets.keras_saving import guard_writers, refuse_to_save, weights_loader
from metatf.graph.targets.keras_steps import HOOKS, EditedMethods, inside_the_model, own_methods

if TYPE_CHECKING:
    import keras

_SETTINGS = ("_dtype_policy", "_call_has_training_arg", "_compute_loss_has_training_arg")
"""What `compile` and the steps read: whether to scale the loss, and where to pass `training`."""

_CALLING = ("__call__", "call", "build", "compute_mask", "compute_output_spec", "compute_output_shape")
"""The methods whose overrides the original runs inside the edited graph, so that they must not run again."""


def as_keras_model(model: keras.Model, edit: FunctionEdit) -> keras.Model:
    """A model over the same weights, which computes what `edit` makes of the graph of `model`."""
    if not is_keras_model(model):
        raise TargetError(f"`as_model=True` needs a Keras model, not a {type(model).__name__}.")
    library, inputs = library_of(model), symbolic_inputs(model)
    guard_writers(library)
    with tf.init_scope():
        calls = EditedCalls(model, edit)
        for training in () if calls.specs is None else (True, False):
            calls.edits_for(calls.specs, training)
        new = _wrapper(library, calls)
        if inputs is not None:
            new = library.Model(inputs, new(inputs), name=model.name)
        if calls.added:
            new.added = [_as_weight(library, variable) for variable in calls.added]
        if getattr(model, "output_names", None):
            new.output_names = list(model.output_names)  # losses and metrics may be keyed by them
        vars(new).update({name: vars(model)[name] for name in _SETTINGS if name in vars(model)})
        _adopt_metrics(new, model)
        _adopt_behaviour(library, new, calls)
        _compile_alike(library, new, model, shares_optimizer=not calls.added)
    return new


def _wrapper(library: ModuleType, calls: EditedCalls) -> keras.Model:
    """A model that has the original as its only layer, and calls it through the edited graphs."""
    model = calls.model
    infers_by_default = getattr(call_parameters(model).get("training"), "default", False) is None

    class Rewritten(library.Model):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__(name=f"{model.name}_rewritten", autocast=False)
            self.original = model
            self.built = self.supports_masking = True
            # The original checks and converts its own arguments.
            self._convert_input_args, self._allow_non_tensor_positional_args = False, True

        def call(self, inputs: Any, *args: Any, training: Any = None, mask: Any = None, **kwargs: Any) -> Any:
            with inside_the_model() as is_in_a_method:
                if training is None and infers_by_default and not is_in_a_method:
                    training = False  # else a layer such as `RandomFlip` trains
                outputs = calls((inputs, *args), kwargs, training, mask)
            # Move the losses here, since tf-keras does not clear those of the original while it saves.
            added_losses(self).extend(added_losses(model))
            added_losses(model).clear()
            _adopt_metrics(self, model)  # a model may build itself in its first call
            return outputs

        def compute_mask(self, inputs: Any, mask: Any = None) -> None:
            """The outputs have their masks already."""

        def compute_output_spec(
            self, *args: Any, training: Any = None, mask: Any = None, **kwargs: Any
        ) -> Any:
            return model.compute_output_spec(*args, **kwargs)

        get_config = refuse_to_save
        trainable = _trainable(library, calls)

    return Rewritten()


def _trainable(library: ModuleType, calls: EditedCalls) -> property:
    """A `trainable` that follows the original's, but stays true while rules have added weights."""

    def is_trainable(self: keras.Model) -> bool:
        return self._trainable and (calls.model.trainable or bool(calls.added))

    return property(is_trainable, library.Model.trainable.fset)


def _adopt_metrics(new: keras.Model, model: keras.Model) -> None:
    """Give `new` the metrics of `model`. Keras 3 neither resets nor reports those of a nested model."""
    if library_of(model).__name__ == "keras" and hasattr(model, "fit"):
        new._metrics.extend([each for each in model._metrics if all(each is not own for own in new._metrics)])


def _adopt_behaviour(library: ModuleType, new: keras.Model, calls: EditedCalls) -> None:
    """Make `new` an instance of the user's class, if `model` is one, so that it runs the user's steps."""
    own, model, methods = type(new), calls.model, EditedMethods(calls)
    members: dict[str, object] = {"get_config": refuse_to_save, "trainable": _trainable(library, calls)}
    if isinstance(model, library.Model):
        members["load_weights"] = weights_loader(own.load_weights, model)
    if library.__name__ == "tf_keras":  # it loads a "model" from its graph, not from a configuration
        members["_object_identifier"] = "_tf_keras_model"
    bases = [own]
    if isinstance(model, library.Model) and not type(model).__module__.startswith(f"{library.__name__}.src."):
        bases = [type(model)] if isinstance(model, own) else [own, type(model)]
        members |= {name: methods.wrapped(name, each) for name, each in own_methods(model).items()}
        members |= {name: getattr(own, name) for name in _CALLING if hasattr(own, name)}
        members["__module__"] = type(model).__module__
        members["layers"] = property(lambda self: model.layers)
        members["__getattr__"] = lambda self, name: getattr(model, name)
        if vars(new).get("original") is not model:
            new.original = model  # `layers` no longer leads to the model's own weights
        if symbolic_inputs(new) is None:  # `export` then asks what the model was built for
            vars(new).pop("_build_shapes_dict", None)
    object.__setattr__(new, "__class__", type(type(model).__name__, tuple(bases), members))
    for name in vars(model).keys() & HOOKS:  # a step that was set on the instance
        step = vars(model)[name]
        method = step.__func__ if getattr(step, "__self__", None) is model else staticmethod(step)
        vars(new)[name] = MethodType(methods.wrapped(name, method), new)


def _compile_alike(library: ModuleType, new: keras.Model, model: keras.Model, shares_optimizer: bool) -> None:
    """Compile `new` as `model` was. What else a subclass's `compile` set is read from the original."""
    if getattr(model, "_is_compiled", False):  # tf-keras
        settings = model._get_compile_args() | {"run_eagerly": model._run_eagerly}
        settings |= {
            "jit_compile": model._jit_compile,
            "steps_per_execution": int(model._steps_per_execution),
        }
    elif getattr(model, "compiled", False):
        settings = model._compile_config.config | {"auto_scale_loss": False}
    else:
        return
    optimizer = model.optimizer
    if optimizer is not None and not shares_optimizer:  # a built optimizer takes no new weights
        optimizer = type(optimizer).from_config(optimizer.get_config())
    library.Model.compile(new, **settings | {"optimizer": optimizer})


def _as_weight(library: ModuleType, variable: tf.Variable) -> keras.Variable:
    """`variable` in a form that Keras tracks. Keras 3 needs its own class, which can wrap TensorFlow's."""
    if library.__name__ == "tf_keras":
        return variable
    return library.Variable(variable, dtype=variable.dtype.name, trainable=variable.trainable)
