"""Brings the edits to a model's own methods, such as a `train_step` that calls `self.encoder` directly.

While such a method runs, each layer that it calls runs an edited graph of its own. A method that would still
miss some of the model's edits is refused.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from metatf import _tf
from metatf.errors import MetaTFError, TargetError
from metatf.graph.targets.keras_calls import EditedCalls, run_traced
from metatf.graph.targets.keras_inputs import library_of, with_keywords

if TYPE_CHECKING:
    import keras

STEPS = ("train_step", "test_step", "predict_step")
HOOKS = (*STEPS, "compute_loss", "compute_metrics")
"""The methods by which a model changes what `fit`, `evaluate` and `predict` do."""

_ADVICE = "Have it call the model, or rewrite each layer with `as_model=True` and build the model from those."


class _LayerCalls(EditedCalls):
    """The edited graphs of one layer of a rewritten model."""

    def __init__(self, layer: keras.Layer, whole: EditedCalls) -> None:
        super().__init__(layer, whole.edit)
        self.whole = whole

    def _with_edits(self, trace: _tf.ConcreteFunction) -> _tf.ConcreteFunction:
        with tf.variable_creator_scope(self._create):
            edited = self.edit.apply(trace)
        if self.whole.unknown_variables(edited, trace):
            raise TargetError(
                f"A method of {self.whole.model.name!r} calls the layer {self.model.name!r} directly, where "
                f"the rules would make other variables than in the model. {_ADVICE}"
            )
        return edited


@dataclasses.dataclass
class _Run:
    """One run of a method, and what it has called so far."""

    calls: Mapping[int, EditedCalls]
    """By the identity of each layer that is to run edited."""
    called: set[int] = dataclasses.field(default_factory=set)
    calls_the_model: bool = False
    edits: int = 0


_RUN: contextvars.ContextVar[_Run | None] = contextvars.ContextVar("run", default=None)
_USERS: Counter[int] = Counter()
"""How many runs watch each layer. The replicas of a distributed step overlap."""
_LOCK = threading.Lock()


@contextlib.contextmanager
def inside_the_model() -> Iterator[bool]:
    """Suspend the present run while the whole edited model is called. Yields whether there is a run."""
    run = _RUN.get()
    if run is not None:
        run.calls_the_model = True
    with _running(None):
        yield run is not None


@contextlib.contextmanager
def _running(run: _Run | None) -> Iterator[None]:
    token = _RUN.set(run)
    layers = [each.model for each in run.calls.values()] if run else []
    _watch(layers, 1)
    try:
        yield
    finally:
        _watch(layers, -1)
        _RUN.reset(token)


def _watch(layers: Sequence[keras.Layer], change: int) -> None:
    """Count `change` more runs that watch each layer. A watched one gets a class with its own `__call__`."""
    with _LOCK:
        for layer in layers:
            _USERS[id(layer)] += change
            if not _USERS[id(layer)]:
                del _USERS[id(layer)]
                object.__setattr__(layer, "__class__", type(layer).__base__)
            elif _USERS[id(layer)] == change:
                kind: type = type(layer)
                object.__setattr__(layer, "__class__", _watched(kind))


@functools.lru_cache(maxsize=256)
def _watched(kind: type) -> type:
    """A subclass of a layer's class, whose calls go through edited graphs during a run."""

    def watching(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(kind, name), updated=())
        def call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
            run = _RUN.get()
            if run is None or id(layer) not in run.calls or _are_symbolic(args, kwargs):
                return getattr(super(watched, layer), name)(*args, **kwargs)
            return _call_edited(run, layer, args, kwargs)

        return call

    members = {"__call__": watching("__call__"), "call": watching("call"), "__module__": kind.__module__}
    watched: Any = type(kind.__name__, (kind,), members)
    return watched


@tf.autograph.experimental.do_not_convert
def _are_symbolic(*arguments: object) -> bool:
    return any("KerasTensor" in type(each).__name__ for each in tf.nest.flatten(arguments))


@tf.autograph.experimental.do_not_convert
def _call_edited(run: _Run, layer: keras.Layer, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    calls = run.calls[id(layer)]
    training, mask = kwargs.pop("training", None), kwargs.pop("mask", None)
    layer._clear_losses()  # as each outermost call does
    with _running(None):
        outputs = calls(args, kwargs, training, mask)
    run.called.add(id(layer))
    run.edits += calls.latest_edits
    return outputs


class EditedMethods:
    """Wraps the methods that a user has written for one model."""

    def __init__(self, calls: EditedCalls) -> None:
        self.whole = calls
        self.parts = {id(calls.model): calls}
        self.checked: set[tuple[str, frozenset[int]]] = set()

    def wrapped(self, name: str, method: Any) -> Callable[..., Any]:
        """`method`, a function or a `tf.function` of the class, as a method that runs the edits."""

        @functools.wraps(method, updated=())
        def edited(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
            with self._watching(name, args):
                return method.__get__(model, type(model))(*args, **kwargs)

        return edited

    def _layers(self) -> list[keras.Layer]:
        model = self.whole.model
        return [
            each for each in model._flatten_layers() if not isinstance(each, library_of(model).metrics.Metric)
        ]

    @contextlib.contextmanager
    def _watching(self, name: str, args: Sequence[Any]) -> Iterator[None]:
        """Have the layers run edited during the method `name`, and then check that it missed no edit."""
        outer = _RUN.get()
        if outer is not None and outer.calls is self.parts:
            yield
            return
        new = [layer for layer in self._layers() if id(layer) not in self.parts]
        self.parts |= {id(layer): _LayerCalls(layer, self.whole) for layer in new}
        with _running(run := _Run(self.parts)):
            yield
        if outer is not None:
            outer.calls_the_model |= run.calls_the_model
            if run.called:
                raise TargetError(
                    f"`{name}` of {self.whole.model.name!r} calls layers directly, and so would miss the "
                    "edits of a second rewrite. Pass all the rules to one `rewrite`."
                )
        called = frozenset(run.called - {id(self.whole.model)})
        skips_the_model = name in STEPS and not (run.calls_the_model or run.called)
        if (called or skips_the_model) and (name, called) not in self.checked:
            with tf.init_scope(), _running(None):
                self._check(name, args, called)
            self.checked.add((name, called))

    def _check(self, name: str, args: Sequence[Any], called: frozenset[int]) -> None:
        """Refuse if the model's graph has edits that its layers, edited one by one, do not."""
        whole, model = self.whole, self.whole.model
        if type(model).call is library_of(model).Model.call:
            return  # it has no graph of its own
        apart = [
            layer
            for layer in self._layers()[1:]
            if id(layer) in called or called.isdisjoint(map(id, layer._flatten_layers()))
        ]
        run = _Run({id(layer): _LayerCalls(layer, whole) for layer in apart if called})

        def by_layers(inputs: object) -> None:
            with _running(run):
                run_traced(model, (inputs,), with_keywords(model, (inputs,), {}, training=False), {})

        try:
            inputs = args[0][0] if name in STEPS and isinstance(args[0], tuple) else args[0]
            specs = tf.nest.map_structure(_spec_of, inputs) if whole.specs is None else whole.specs
            edits = whole.edits_for(specs)
            tf.function(by_layers, autograph=False).get_concrete_function(specs)
        except MetaTFError:
            raise
        except Exception:  # the model takes other inputs, so the method does not stand in for it
            return
        if run.edits < edits:
            raise TargetError(
                f"`{name}` of {model.name!r} does not go through the model's `call`, and so would miss the "
                f"edits that lie outside its layers, or across them. {_ADVICE}"
            )


def own_methods(model: keras.Model) -> dict[str, Any]:
    """The hooks that the user's classes override, and the methods that they add."""
    kinds = type(model).__mro__[::-1]
    ours = ("builtins", "keras.src.", "tf_keras.src.", "tensorflow.", "metatf.")
    given = {name for kind in kinds if kind.__module__.startswith(ours) for name in vars(kind)} - {*HOOKS}
    members = {name: (kind, each) for kind in kinds for name, each in vars(kind).items()}
    return {
        name: each
        for name, (kind, each) in members.items()
        if isinstance(each, FunctionType | _tf.Function)
        and not (name in given or name.startswith("__") or kind.__module__.startswith(ours))
    }


def _spec_of(value: object) -> object:
    return tf.type_spec_from_value(value) if tf.is_tensor(value) or isinstance(value, np.ndarray) else value
