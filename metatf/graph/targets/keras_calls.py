"""Calls a Keras model through edited graphs, and carries its masks, logits and losses in and out of them."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tensorflow as tf

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.targets.keras_inputs import MASK, call_parameters, input_specs, library_of, with_keywords
from metatf.graph.targets.keras_logits import ACTIVATIONS, LOGITS, Ending, may_have_logits, with_logits

if TYPE_CHECKING:
    import keras


class FunctionEdit(NamedTuple):
    """What is done to each graph of a model."""

    apply: Callable[[_tf.ConcreteFunction], _tf.ConcreteFunction]
    steps: Callable[[], int]
    """How many rewrites `apply` has made so far."""


class _LayerState(NamedTuple):
    """What a call leaves on a layer."""

    losses: list[tf.Tensor]
    attributes: dict[str, Any]
    """The tensors that it set as attributes, such as one that the model keeps for its `compute_loss`."""


class _Results(NamedTuple):
    """What one call of a model leaves. Outputs are keyed by their flat position."""

    marked: dict[int, tf.Tensor]
    """A copy of each output whose logits Keras has marked. It gives those logits in the edited graph."""
    unmarked: dict[int, tf.Tensor]
    """A copy of each output whose logits Keras finds only in a graph, behind its last op."""
    outputs: Any
    masks: dict[int, tf.Tensor]
    layers: list[_LayerState]


@dataclasses.dataclass(frozen=True)
class _Edited:
    function: _tf.ConcreteFunction
    endings: Mapping[int, Ending]
    edits: int


class EditedCalls:
    """Calls a model through one edited graph for each mode, kind of arguments and set of trainable layers."""

    def __init__(self, model: keras.Model, edit: FunctionEdit) -> None:
        self.model, self.edit, self.specs = model, edit, input_specs(model)
        self.functions: dict[tuple[bool, ...], _tf.Function] = {}
        self.edited: dict[int, _Edited] = {}
        self.created: list[tf.Variable] = []
        """The variables that the rules made while they edited the first graph."""
        self.added: list[tf.Variable] = []
        """The variables that the edited graphs use beside the model's."""
        self.latest_edits = 0
        """How many rewrites the graph of the latest call has."""

    def edits_for(self, specs: object, training: bool = False) -> int:
        """Edit the graph for such inputs now, and count its rewrites."""
        return self._graph((specs,), {"training": training}, {}).edits

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], training: Any, mask: Any) -> Any:
        model, parameters = self.model, call_parameters(self.model)
        further = {} if training is None else {"training": training}
        has_mask = any(each is not None for each in tf.nest.flatten(mask))
        if has_mask and "mask" in parameters:
            further["mask"] = mask
        kwargs = with_keywords(model, args, kwargs, **further)
        if _is_inferring_shapes(model):
            return model(*args, **kwargs)
        masks = _masks_of((args, kwargs))
        if has_mask and "mask" not in parameters:
            masks |= {at: each for at, each in enumerate(tf.nest.flatten(mask)) if each is not None}
        args, kwargs, masks = tf.nest.map_structure(_as_tensor, (tuple(args), kwargs, masks))
        specs = {name: _of_any_size(each) if name == "mask" else each for name, each in kwargs.items()}
        edited = self._graph((*map(self._declared, args[:1]), *args[1:]), specs, _of_any_size(masks))
        self.latest_edits = edited.edits
        return self._restored(edited.function(args, kwargs, masks), edited.endings)

    def _declared(self, inputs: Any) -> Any:
        """The specs that the model declares, where `inputs` fit them, so that one graph serves all sizes."""
        given, specs = tf.nest.flatten(inputs), tf.nest.flatten(self.specs)
        if self.specs is None or len(given) != len(specs):
            return inputs
        fitting = [
            spec
            if tf.is_tensor(each) and tf.type_spec_from_value(each).is_subtype_of(_unnamed(spec))
            else each
            for each, spec in zip(given, specs, strict=True)
        ]
        return tf.nest.pack_sequence_as(inputs, fitting)

    def _restored(self, results: _Results, endings: Mapping[int, Ending]) -> Any:
        """The outputs, with logits and masks attached. The layers get their losses and attributes."""
        outputs = tf.nest.flatten(results.outputs)
        for position, ending in endings.items():
            logits = (results.marked | results.unmarked)[position]
            if ending.is_last:
                outputs[position] = ACTIVATIONS[ending.activation](logits)
            if position in results.marked:
                setattr(outputs[position], LOGITS, logits)
        for position, mask in results.masks.items():
            setattr(outputs[position], MASK, mask)
        for layer, (losses, attributes) in zip(self.model._flatten_layers(), results.layers, strict=True):
            added_losses(layer).extend(losses)
            vars(layer).update(attributes)
        return tf.nest.pack_sequence_as(results.outputs, outputs)

    def _graph(self, args: Sequence[Any], kwargs: Mapping[str, Any], masks: Mapping[int, Any]) -> _Edited:
        # Batch norm asks whether it is trainable, so another choice needs another trace.
        key = tuple(layer.trainable for layer in self.model._flatten_layers())
        if key not in self.functions:
            self.functions[key] = tf.function(
                lambda inputs, keys, masks: run_traced(self.model, inputs, keys, masks)
            )
        trace = self.functions[key].get_concrete_function(args, kwargs, masks)
        if id(trace) not in self.edited:
            self.edited[id(trace)] = self._edited(trace)
        return self.edited[id(trace)]

    @tf.autograph.experimental.do_not_convert
    def _edited(self, trace: _tf.ConcreteFunction) -> _Edited:
        results = trace.structured_outputs
        copied = [*sorted(results.marked), *sorted(results.unmarked)]
        with tf.init_scope():
            start = self.edit.steps()
            edited = with_logits(self._with_edits(trace), {output: at for at, output in enumerate(copied)})
            return _Edited(*edited, self.edit.steps() - start)

    def _with_edits(self, trace: _tf.ConcreteFunction) -> _tf.ConcreteFunction:
        return self._edit_again(trace) if self.edited else self._edit_first(trace)

    def _create(self, next_creator: Callable[..., tf.Variable], **options: object) -> tf.Variable:
        self.created.append(next_creator(**options))
        return self.created[-1]

    def _edit_first(self, trace: _tf.ConcreteFunction) -> _tf.ConcreteFunction:
        with tf.variable_creator_scope(self._create):
            edited = self.edit.apply(trace)
        self.added = self.unknown_variables(edited, trace)
        if self.added and self.specs is None:
            raise TargetError(
                f"A model that does not declare its inputs cannot gain the variable {self.added[0].name!r}. "
                "Wrap it first, as in `keras.Model(inputs, model(inputs))`."
            )
        return edited

    def _edit_again(self, trace: _tf.ConcreteFunction) -> _tf.ConcreteFunction:
        """Edit a further graph. A rule that makes variables gets those it made before, so that they train."""
        unused = list(self.created)

        def reuse(next_creator: Callable[..., tf.Variable], **options: object) -> tf.Variable:
            new = next_creator(**options)
            is_same = unused and (unused[0].name, unused[0].shape) == (new.name, new.shape)
            return unused.pop(0) if is_same else new

        with tf.variable_creator_scope(reuse):
            edited = self.edit.apply(trace)
        if self.unknown_variables(edited, trace) or 0 < len(unused) < len(self.created):
            raise TargetError(
                "The rules bring other variables into this model's graph for training than for inference. "
                "Make each variable once, and have the rule look it up by the name of the matched node."
            )
        return edited

    def unknown_variables(
        self, edited: _tf.ConcreteFunction, trace: _tf.ConcreteFunction
    ) -> list[tf.Variable]:
        known = {id(variable.handle) for variable in (*self.added, *self.model.variables, *trace.variables)}
        return [variable for variable in edited.variables if id(variable.handle) not in known]


def run_traced(
    model: keras.Model, args: Sequence[Any], kwargs: Mapping[str, Any], masks: Mapping[int, tf.Tensor]
) -> _Results:
    """Call the model while it is traced, and leave none of the trace's tensors on its layers."""
    for position, mask in masks.items():
        setattr(tf.nest.flatten((args, kwargs))[position], MASK, mask)
    before = {
        id(layer): _LayerState(list(added_losses(layer)), dict(vars(layer)))
        for layer in model._flatten_layers()
    }
    model._clear_losses()
    outputs = model(*args, **kwargs)
    layers = [
        _taken_from(layer, before.get(id(layer), _LayerState([], {}))) for layer in model._flatten_layers()
    ]
    copies = {at: each for at, each in enumerate(tf.nest.flatten(outputs)) if may_have_logits(each)}
    marked = {at: each for at, each in copies.items() if hasattr(each, LOGITS)}
    unmarked = {at: each for at, each in copies.items() if at not in marked}
    return _Results(marked, unmarked, outputs, _masks_of(outputs), layers)


@tf.autograph.experimental.do_not_convert
def _taken_from(layer: keras.Layer, before: _LayerState) -> _LayerState:
    """Put a layer back as it was `before` the present trace, and return what that trace gave it."""
    graph, losses = tf.compat.v1.get_default_graph(), added_losses(layer)
    symbolic = {name: each for name, each in vars(layer).items() if isinstance(each, _tf.SymbolicTensor)}
    given = _LayerState(
        list(filter(tf.is_tensor, losses)),
        {name: each for name, each in symbolic.items() if each.graph is graph},
    )
    losses[:] = before.losses
    vars(layer).update({name: before.attributes.get(name) for name in given.attributes})
    return given


def added_losses(layer: keras.Layer) -> list[tf.Tensor]:
    """The list of losses that calls added to a layer. Keras finds penalties on weights by itself."""
    return layer._eager_losses if hasattr(layer, "_eager_losses") else layer._losses


@tf.autograph.experimental.do_not_convert
def _masks_of(nest: object) -> dict[int, tf.Tensor]:
    masks = [getattr(each, MASK, None) for each in tf.nest.flatten(nest)]
    return {position: mask for position, mask in enumerate(masks) if mask is not None}


def _as_tensor(value: object) -> object:
    return tf.convert_to_tensor(value) if isinstance(value, np.ndarray) else value


def _of_any_size(masks: Any) -> Any:
    def spec(mask: object) -> object:
        return tf.TensorSpec([None] * mask.shape.rank, mask.dtype) if isinstance(mask, tf.Tensor) else mask

    return tf.nest.map_structure(spec, masks)


def _unnamed(spec: tf.TypeSpec) -> tf.TypeSpec:
    return tf.TensorSpec(spec.shape, spec.dtype) if isinstance(spec, tf.TensorSpec) else spec


def _is_inferring_shapes(model: keras.Model) -> bool:
    """Whether Keras 3 is only inferring output shapes. A trace made then would lack variable updates."""
    if library_of(model).__name__ != "keras":
        return False
    scopes = sys.modules["keras.src.backend.common.global_state"]
    if scopes.get_global_attribute("symbolic_scope") is not None:
        return True
    if scopes.get_global_attribute("stateless_scope") is not None:
        raise TargetError(
            f"The edited graph of {model.name!r} reads the model's own variables, so it has no "
            "`stateless_call`. Assign the values to the variables, and call the model."
        )
    return False
