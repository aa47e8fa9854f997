"""Traces a log-probability function at its example arguments."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from metatf.errors import TargetError
from metatf.graph.surgery.inlining import inlined
from metatf.meta import mt


@dataclasses.dataclass(frozen=True)
class Model:
    """A traced log-probability, with room for the change of variables.

    `function(*original, *standard)` gives `(total, *original, *standard)`, and only `original` goes into
    `total`. A change of variables is then a substitution for some of those inputs.
    """

    function: Any
    names: tuple[str, ...]
    original: tuple[Any, ...]
    standard: tuple[Any, ...]
    total: Any


def specs_of(examples: Sequence[Any]) -> tuple[tf.TensorSpec, ...]:
    """The shape and dtype of each example argument."""
    if not examples:
        raise TargetError("Pass an example of each argument after the function: `(log_prob, mu, tau, ...)`.")
    specs = []
    for position, example in enumerate(examples):
        try:
            tensor = example if isinstance(example, tf.TensorSpec) else tf.convert_to_tensor(example)
        except (TypeError, ValueError, tf.errors.InvalidArgumentError) as error:
            raise TargetError(
                f"Example argument {position} is a {type(example).__name__} that is not one tensor. "
                "Write the log-probability with one argument for each part of the state."
            ) from error
        specs.append(tf.TensorSpec(tensor.shape, tensor.dtype))
    return tuple(specs)


def trace(log_prob: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> Model:
    """`log_prob` as one graph."""
    if not callable(log_prob):
        hint = " Pass its `log_prob` method." if hasattr(log_prob, "log_prob") else ""
        raise TargetError(f"A log-probability is a function, not a {type(log_prob).__name__}.{hint}")
    count, names = len(specs), _argument_names(log_prob, len(specs))

    def model(*inputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        # Its own `tf.function` gives it AutoGraph, which leaves this package's code and callees alone.
        total = tf.function(log_prob)(*inputs[:count])
        if not (isinstance(total, tf.Tensor) and total.dtype.is_floating):
            found = total.dtype.name if isinstance(total, tf.Tensor) else type(total).__name__
            raise TargetError(f"The log-probability must return one floating-point tensor, not {found}.")
        return (total, *inputs)

    labels = [name if name.isascii() and name[0] != "_" else "argument" for name in names]
    labels += [f"{label}_standard" for label in labels]
    inputs = [tf.TensorSpec(s.shape, s.dtype, label) for s, label in zip([*specs] * 2, labels, strict=True)]
    function = inlined(tf.function(model, autograph=False).get_concrete_function(*inputs))
    terms = tuple(map(mt, function.inputs[: 2 * count]))
    return Model(function, names, terms[:count], terms[count:], mt(function.outputs[0]))


def _argument_names(log_prob: Callable[..., Any], count: int) -> tuple[str, ...]:
    try:
        signature = inspect.signature(log_prob)
    except ValueError:
        return tuple(f"args_{position}" for position in range(count))
    try:
        signature.bind(*range(count))
    except TypeError as error:
        raise TargetError(f"The log-probability does not take {count} example arguments: {error}.") from error
    names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return tuple(names[i] if i < len(names) else f"args_{i}" for i in range(count))
