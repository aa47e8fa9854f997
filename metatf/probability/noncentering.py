"""`noncenter`: a hierarchical model in terms of standard variables."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from metatf.errors import TargetError
from metatf.probability import models
from metatf.probability.batching import Chains, ends_in, over_samples
from metatf.probability.reparameterization import Reparameterization, reparameterize
from metatf.probability.selection import Selection, select


def noncenter(
    log_prob: Callable[..., Any], *example_args: Any, arguments: Iterable[int | str] | None = None
) -> NonCentered:
    """Write each centred argument `x` of a model as `loc + scale * z`, and give the model of `z`.

    An argument is centred if it has a location-scale density whose location or scale depends on other
    arguments. One that cannot be changed exactly is left alone, with a warning that says why. There is a
    warning too if no argument is centred.

    Args:
        log_prob: A Python function or `tf.function` of the state, with one tensor to an argument. Observed
            data belongs in its closure: every argument counts as a parameter.
        *example_args: A tensor, array, number or `tf.TensorSpec` for each argument. Only shapes and dtypes
            matter. They may have leading dimensions for chains, if the function's result has them too.
        arguments: The positions or names of the arguments to change, instead of all that are centred.

    Raises:
        TargetError: if one of `arguments` cannot be changed, or the examples do not fit the function.
    """
    specs = [_static(spec, position) for position, spec in enumerate(models.specs_of(example_args))]
    model = models.trace(log_prob, specs)
    chosen = None if arguments is None else _positions(arguments, model.names)
    selection = select(model, range(len(specs)) if chosen is None else chosen)
    if chosen is not None and (failed := [position for position in chosen if position in selection.skipped]):
        raise TargetError(f"Cannot non-centre {_reasons(model, selection, failed)}")
    if not selection.changed:
        reasons = _reasons(model, selection, selection.skipped)
        warnings.warn(f"No argument qualifies, so the model is unchanged. {reasons}", stacklevel=2)
    elif selection.refused:
        warnings.warn(f"Left centred: {_reasons(model, selection, selection.refused)}", stacklevel=2)
    return NonCentered(log_prob, model, selection)


class NonCentered:
    """What `noncenter` returns. A state has the original's arguments and shapes, with `z` in place of `x`.

    Each method takes states with any further leading dimensions, such as draws and chains.
    """

    changed: list[int]
    """The positions of the arguments that are now standard variables."""
    skipped: dict[int, str]
    """Why each other argument is as it was, by position."""

    def __init__(self, log_prob: Callable[..., Any], model: models.Model, selection: Selection) -> None:
        self.changed = selection.changed
        self.skipped = selection.skipped
        self._original, self._names, self._changed = log_prob, model.names, tuple(self.changed)
        specs = [tf.TensorSpec(tensor.shape.dims, tensor.dtype) for tensor in model.original]
        self._example = reparameterize(model, selection, Chains.of(specs, model.total.obj.shape))
        self._traced = tf.function(self._apply, autograph=False)

    def log_prob(self, *state: Any) -> tf.Tensor:
        """The original log-probability at `to_original(*state)`, plus the log-Jacobian of that map."""
        return self._run("log_prob", self._tensors(state))[0]

    def to_original(self, *state: Any) -> list[tf.Tensor]:
        """The original model's arguments at a state of the new one."""
        return self._mapped("to_original", state)

    def from_original(self, *state: Any) -> list[tf.Tensor]:
        """The new model's arguments at a state of the original."""
        return self._mapped("from_original", state)

    def __repr__(self) -> str:
        return f"NonCentered({', '.join(self._names[position] for position in self._changed)})"

    def _mapped(self, name: str, state: Sequence[Any]) -> list[tf.Tensor]:
        tensors = self._tensors(state)
        results = self._run(name, tensors)
        return [results[i] if i in self._changed else tensor for i, tensor in enumerate(tensors)]

    def _tensors(self, state: Sequence[Any]) -> list[tf.Tensor]:
        if len(state) != len(self._names):
            raise TargetError(
                f"A state has {len(self._names)} parts ({', '.join(self._names)}), not {len(state)}. "
                "Pass a list of them as `*state`."
            )
        tensors = []
        for name, part, spec in zip(self._names, state, self._example.chains.specs, strict=True):
            tensor = tf.convert_to_tensor(part, dtype_hint=spec.dtype)
            if tensor.dtype != spec.dtype:
                raise TargetError(f"{name!r} is {tensor.dtype.name}, but its example was {spec.dtype.name}.")
            if tensor.shape.rank is None:
                raise TargetError(f"The rank of {name!r} is unknown. Give it one with `tf.ensure_shape`.")
            tensors.append(tensor)
        return tensors

    def _run(self, name: str, state: list[tf.Tensor]) -> list[tf.Tensor]:
        # A plain call would warn of retracing, which TensorFlow counts over all models together.
        return self._traced.get_concrete_function(name, state)(name, state)

    def _apply(self, name: str, state: list[tf.Tensor]) -> list[tf.Tensor]:
        chains = self._example.chains
        for label, tensor, event in zip(self._names, state, chains.events, strict=True):
            if not ends_in(tensor, event):
                raise TargetError(f"The shape of {label!r} is {tensor.shape}, which does not end in {event}.")
        if chains.are_in(state):
            return over_samples(getattr(self._example, name), state, chains.specs)
        # The state has other chains than the example, so all of them become samples of a single chain.
        single = self._single_chain
        results = over_samples(getattr(single, name), single.chains.added(state), single.chains.specs)
        return single.chains.removed(results, is_state=name != "log_prob")

    @functools.cached_property
    def _single_chain(self) -> Reparameterization:
        wanted = self._example.chains.single()
        problem = f"This model only works with the example's chains, of shape {self._example.chains.shape}."
        try:
            model = models.trace(self._original, wanted.specs)
        except (TypeError, ValueError) as error:
            raise TargetError(problem) from error
        selection = select(model, self._changed)
        if model.total.obj.shape != wanted.shape or tuple(selection.changed) != self._changed:
            raise TargetError(problem)
        return reparameterize(model, selection, wanted)


def _static(spec: tf.TensorSpec, position: int) -> tf.TensorSpec:
    """The spec with one chain for an unknown number of them. What cancels depends on the other sizes."""
    if spec.shape.rank is None or None in spec.shape[1:].as_list():
        raise TargetError(
            f"Example argument {position} has the shape {spec.shape}. Only its first size may be unknown."
        )
    return tf.TensorSpec([1 if size is None else size for size in spec.shape], spec.dtype)


def _positions(arguments: Iterable[int | str], names: Sequence[str]) -> list[int]:
    positions = set()
    for argument in [arguments] if isinstance(arguments, str | int) else arguments:
        if argument in names:
            positions.add(names.index(argument))
        elif hasattr(argument, "__index__") and -len(names) <= operator.index(argument) < len(names):
            positions.add(operator.index(argument) % len(names))
        else:
            raise TargetError(f"The model has no argument {argument!r}. It has {', '.join(names)}.")
    return sorted(positions)


def _reasons(model: models.Model, selection: Selection, positions: Iterable[int]) -> str:
    return " ".join(f"{model.names[position]!r}: {selection.skipped[position]}." for position in positions)
