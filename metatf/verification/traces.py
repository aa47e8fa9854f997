"""Chooses which graphs of a `tf.function` or a Keras model to compare."""

from __future__ import annotations

import contextlib

import tensorflow as tf

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.targets import Adapter
from metatf.running import Runner


def traces_of(adapter: Adapter) -> list[_tf.ConcreteFunction]:
    """The graphs that a `tf.function` has so far. Other targets have none."""
    return [] if adapter.function is None else _tf.existing_traces(adapter.function)


def traces_for_both(before: Adapter, after: Adapter) -> list[_tf.ConcreteFunction]:
    """The graphs of `before`, with one for each way in which only `after` has been called."""
    traces = traces_of(before)
    if before.function is None or len(traces_of(after)) < 2:
        return traces
    known = {repr(_tf.input_specs(trace)) for trace in traces}
    for args, kwargs in _tf.traced_signatures(after.function):
        if repr((args, kwargs)) not in known:
            with contextlib.suppress(TypeError, ValueError):
                traces.append(before.function.get_concrete_function(*args, **kwargs))
    return list({id(trace): trace for trace in traces}.values())


def in_training(model: tf.Module, runner: Runner) -> _tf.ConcreteFunction:
    """A Keras model's graph with `training=True`, for the inputs that its `runner` takes."""

    def call(*args: object) -> object:
        return model(*args, training=True)

    try:
        return tf.function(call).get_concrete_function(*runner.program.structured_input_signature[0])
    except (TypeError, ValueError) as error:
        raise TargetError("the model cannot be traced in that way") from error
