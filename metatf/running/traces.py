"""Chooses which graphs of a `tf.function` or a Keras model to run."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import tensorflow as tf

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.targets.function_adapters import FunctionAdapter
from metatf.graph.targets.kinds import adapter_for
from metatf.graph.targets.types import Target
from metatf.meta.terms.core import Value
from metatf.running.arrays import Argument
from metatf.running.base import Runner
from metatf.running.functions import FunctionRunner


def traces_of(target: Target) -> list[_tf.ConcreteFunction]:
    """The graphs that a `tf.function` has so far. Other targets have none."""
    return _tf.existing_traces(target) if isinstance(target, _tf.Function) else []


def traces_for_both(before: Target, after: Target) -> list[_tf.ConcreteFunction]:
    """The graphs of `before`, with one for each way in which only `after` has been called."""
    traces = traces_of(before)
    if len(traces_of(after)) < 2 or not isinstance(adapter := adapter_for(before), FunctionAdapter):
        return traces
    known = {repr(_tf.input_specs(trace)) for trace in traces}
    for args, kwargs in _tf.traced_signatures(after):
        if repr((args, kwargs)) not in known:
            with contextlib.suppress(TypeError, ValueError):
                traces.append(adapter.target.get_concrete_function(*args, **kwargs))
    return list({id(trace): trace for trace in traces}.values())


def in_training(model: tf.Module, runner: Runner) -> _tf.ConcreteFunction:
    """A Keras model's graph with `training=True`, for the inputs that its `runner` takes."""

    def call(*args: object) -> object:
        return model(*args, training=True)

    try:
        return tf.function(call).get_concrete_function(*runner.program.structured_input_signature[0])
    except (TypeError, ValueError) as error:
        raise TargetError("the model cannot be traced in that way") from error


def trace_for(
    adapter: FunctionAdapter, args: Sequence[Argument], like: Runner | None
) -> _tf.ConcreteFunction:
    """The graph for `args`; without them, for the inputs of `like`, or else any."""
    function = adapter.target
    signature = like.program.structured_input_signature if isinstance(like, FunctionRunner) else None
    try:
        if args or function.input_signature is not None:
            return function.get_concrete_function(*args)
        if signature is not None:
            return function.get_concrete_function(*signature[0], **signature[1])
        return _some_trace(adapter, like)
    except TargetError:
        raise
    except (TypeError, ValueError) as error:
        raise TargetError(f"Cannot trace the function with these arguments: {error}") from error


def _some_trace(adapter: FunctionAdapter, like: Runner | None) -> _tf.ConcreteFunction:
    try:
        return adapter.traces()[0]
    except TargetError:
        try:
            return adapter.target.get_concrete_function(*(like.inputs.values() if like else ()))
        except TypeError:
            raise TargetError(
                "This function has no signature to make inputs from. Pass its arguments, or call it first."
            ) from None


def graphs_of(target: Target) -> Sequence[Target]:
    """Each trace of a `tf.function` or Keras model, or else the target itself."""
    adapter = adapter_for(target)
    return adapter.traces() if isinstance(adapter, FunctionAdapter) else [target]


def results_of(target: Target) -> Sequence[Value]:
    """The terms that a target computes."""
    return adapter_for(target).results()
