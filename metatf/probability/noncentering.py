"""`noncenter`: a hierarchical model in terms of standard variables."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import tensorflow as tf

from metatf.errors import TargetError
from metatf.probability import centering as learning
from metatf.probability.batching import Chains
from metatf.probability.densities import read_model
from metatf.probability.models import Model, Refusal
from metatf.probability.reparameterization import Centering, check, reparameterize
from metatf.probability.replay import replayed
from metatf.probability.runtime import tfp
from metatf.probability.selection import Selection, select
from metatf.probability.states import LogProb, Part, Signature, State
from metatf.probability.transformed import Functions, Transformed, reasons

if TYPE_CHECKING:
    from tensorflow_probability.python.bijectors import Bijector


def noncenter(
    log_prob: LogProb,
    *example_args: State,
    arguments: Iterable[int | str] | None = None,
    centering: Mapping[int | str, Part] | Literal["auto"] | None = None,
) -> NonCentered:
    """Write each centred argument `x` of a model as `loc + scale * z`, and give the model of `z`.

    An argument, or a slice of one, is centred if it has a location-scale density whose location or scale
    depends on other elements of the state. One that cannot be changed exactly is left alone, with a warning
    that says why. There is a warning too if no argument is centred.

    Args:
        log_prob: A Python function or `tf.function` of the state, or a joint distribution. Every argument
            counts as a parameter, so observed data belongs in the closure, or in the distribution's pins.
        *example_args: A tensor, array, number or `tf.TensorSpec` for each argument, or a structure of them.
            They may have leading dimensions for chains, if the result has them too. A joint distribution
            needs none.
        arguments: The positions or names of the arguments to change, instead of all that are centred.
        centering: For some arguments, how centred they stay, from 0 (the default) to 1: a number, or an array
            with one for each element. "auto" learns that for each element, starting from the examples.

    Raises:
        TargetError: if one of `arguments` cannot be changed, or the examples do not fit the function.
    """
    if not (
        centering is None
        or isinstance(centering, Mapping)
        or (isinstance(centering, str) and centering == "auto")
    ):
        raise TargetError(f'centering is "auto" or a dict from arguments to numbers, not {centering!r}.')
    signature = Signature.of(log_prob, example_args)
    model, names = signature.trace(signature.static_specs), signature.names
    chosen = range(len(names)) if arguments is None else signature.positions(arguments)
    selection = select(*read_model(model), names, chosen)
    shares = _shares(centering, signature, model) if isinstance(centering, Mapping) else {}
    required = {*shares, *(() if arguments is None else chosen)}
    if failed := sorted(required & selection.skipped.keys()):
        raise TargetError(f"Cannot non-centre {reasons(names, selection.skipped, failed)}")
    try:
        if centering == "auto" and selection.changes:
            shares = _learned(signature, model, selection)
        result = NonCentered(signature, model, selection, shares)
    except Refusal as refusal:
        if required:
            raise TargetError(f"Cannot non-centre the model: {refusal}.") from refusal
        selection = Selection([], selection.skipped | dict.fromkeys(selection.changed, str(refusal)), [])
        result = NonCentered(signature, model, selection, {})
    if not selection.changes:
        why = reasons(names, selection.skipped, selection.skipped)
        warnings.warn(f"No argument qualifies, so the model is unchanged. {why}", stacklevel=2)
    elif selection.refused:
        warnings.warn(f"Left centred: {reasons(names, selection.skipped, selection.refused)}", stacklevel=2)
    return result


class NonCentered(Transformed):
    """What `noncenter` returns. A state has the original's arguments and shapes, with `z` in place of `x`.

    `log_prob` is the original log-probability at `to_original(*state)`, plus the log-Jacobian of that map.
    """

    centering: dict[int, np.ndarray]
    """How centred the elements of an argument stayed, by position, if that was given or learned."""

    def __init__(
        self, signature: Signature, model: Model, selection: Selection, centering: Centering
    ) -> None:
        changed = selection.changed

        def functions(model: Model, selection: Selection) -> Functions:
            result = reparameterize(model, selection.changes, centering)
            if selection.changes:
                check(model, result, signature.examples)
            forward, backward = (
                replayed(result.forward, slice(1, None)),
                replayed(result.backward, slice(1, None)),
            )
            return {
                "log_prob": replayed(result.forward, slice(1), effects=True),
                "to_original": lambda state: [x for p, x in enumerate(forward(state)) if p in changed],
                "from_original": lambda state: [z for p, z in enumerate(backward(state)) if p in changed],
            }

        def again(other: Model) -> Functions:
            repeated = select(*read_model(other), signature.names, changed)
            if _events(repeated) != _events(selection):
                raise Refusal("it changes in another way")
            return functions(other, repeated)

        super().__init__(signature, model, functions(model, selection), again)
        self.changed, self.skipped = changed, dict(sorted(selection.skipped.items()))
        self.centering, self._changes = dict(centering), selection.changes

    def to_original(self, *state: State, **named: State) -> State:
        """The original model's arguments at a state of the new one."""
        return self._mapped("to_original", self._state(state, named))

    def from_original(self, *state: State, **named: State) -> State:
        """The new model's arguments at a state of the original."""
        return self._mapped("from_original", self._state(state, named))

    def _mapped(self, name: str, state: list[tf.Tensor]) -> State:
        changed = sorted({change.position for change in self._changes})
        return self._signature.structured(
            dict(enumerate(state)) | dict(zip(changed, self._run(name, state), strict=True))
        )

    def _own_bijectors(self) -> dict[str, Bijector | None]:
        own: dict[str, Bijector | None] = {}
        for position in self.changed:
            changes = [change for change in self._changes if change.position == position]
            name, size = self._signature.names[position], self._specs[position].shape.num_elements()
            if all(change.site.family.support == "real" for change in changes):
                is_whole = sum(change.focus.size for change in changes) == size
                own[name] = tfp().bijectors.Identity() if is_whole else None
            elif changes[0].focus.size == size:
                own[name] = tfp().bijectors.Softplus()
            else:
                raise TargetError(f"The elements of {name!r} now differ in support. Sample `log_prob`.")
        return own


def _events(selection: Selection) -> list[tuple[int, list[int]]]:
    """The elements that change within one chain."""
    found = []
    for change in selection.changes:
        rank = Chains.of(change.focus.graph.model).ranks[change.position]
        size = math.prod(change.focus.argument.shape.dims[rank:])
        found.append((change.position, np.unique(change.focus.block.elements % size).tolist()))
    return sorted(found)


def _shares(given: Mapping[int | str, Part], signature: Signature, model: Model) -> dict[int, np.ndarray]:
    shares, chains = {}, Chains.of(model)
    for argument, value in given.items():
        position = signature.position(argument)
        name, event = (
            signature.names[position],
            model.arguments[position].shape.dims[chains.ranks[position] :],
        )
        try:
            shares[position] = np.broadcast_to(np.asarray(value, float), event)
        except (TypeError, ValueError) as error:
            raise TargetError(
                f"The centering of {name!r} is a number or an array of shape {list(event)}."
            ) from error
        if not np.all((shares[position] >= 0) & (shares[position] <= 1)):
            raise TargetError(f"The centering of {name!r} has to be from 0 to 1.")
    return shares


def _learned(signature: Signature, model: Model, selection: Selection) -> dict[int, np.ndarray]:
    if not tf.executing_eagerly():
        raise TargetError('centering="auto" runs the model, so call it outside any graph or `tf.function`.')
    chains = Chains.of(model)
    events = [spec.shape[rank:] for spec, rank in zip(model.specs, chains.ranks, strict=True)]
    shares = {
        p: tf.Variable(tf.fill(events[p], tf.constant(0.5, model.specs[p].dtype))) for p in selection.changed
    }
    trial = NonCentered(signature, model, selection, shares)
    start = _first_chain(signature, model, chains)
    dims = [max(learning.DRAWS // chains.shape.num_elements(), 1), *chains.shape]
    if signature.joint is None:
        free = [p for p, part in enumerate(start) if part.dtype.is_floating]

        def log_prob(parts: list[tf.Tensor]) -> tf.Tensor:
            state = dict(enumerate(start)) | dict(zip(free, parts, strict=True))
            return trial._run("log_prob", list(state.values()))[0]

        learning.learn(log_prob, list(shares.values()), [start[p] for p in free], dims)
    else:
        bijector = trial.experimental_pin().experimental_default_event_space_bijector()
        origin = bijector.inverse_event_shape(trial.event_shape)
        ranks = tf.nest.map_structure(lambda shape: shape.rank, origin)

        def log_prob(parts: list[tf.Tensor]) -> tf.Tensor:
            state = tf.nest.pack_sequence_as(origin, parts)
            return trial.log_prob(bijector.forward(state)) + bijector.forward_log_det_jacobian(state, ranks)

        zeros = [
            tf.zeros(shape, dtype)
            for shape, dtype in zip(*map(tf.nest.flatten, (origin, trial.dtype)), strict=True)
        ]
        learning.learn(log_prob, list(shares.values()), zeros, dims)
    return {position: share.numpy().astype(float) for position, share in shares.items()}


def _first_chain(signature: Signature, model: Model, chains: Chains) -> Sequence[tf.Tensor]:
    parts = zip(signature.examples, model.specs, chains.ranks, strict=True)
    whole = [
        (tf.zeros(spec.shape, spec.dtype) if isinstance(x, tf.TensorSpec) else x, rank)
        for x, spec, rank in parts
    ]
    return [part[(0,) * rank] if rank else part for part, rank in whole]
