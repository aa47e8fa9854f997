"""`noncenter`: a hierarchical model in terms of standard variables."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
import tensorflow as tf

from metatf.errors import TargetError
from metatf.probability import auto_centering
from metatf.probability.analysis.models import Ineligible, Model
from metatf.probability.arguments import LogProb, ModelArguments, Part, State
from metatf.probability.centred_blocks import NonCenteringPlan, plan_for
from metatf.probability.recognition import read_model
from metatf.probability.reparameterization import Centering, reparameterize
from metatf.probability.runtime import tfb
from metatf.probability.transformed import Functions, Transformed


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
    is_auto = isinstance(centering, str) and centering == "auto"
    if not (centering is None or is_auto or isinstance(centering, Mapping)):
        raise TargetError(f'centering is "auto" or a dict from arguments to numbers, not {centering!r}.')
    known = ModelArguments(log_prob, example_args)
    chosen = known.positions(arguments)
    plan = plan_for(*read_model(known.model), chosen)
    shares = _shares(centering, known) if isinstance(centering, Mapping) else {}
    required = {*shares, *(() if arguments is None else chosen)}
    if failed := sorted(p for p in required if p in plan.skipped or p not in chosen):
        raise TargetError(f"Cannot non-centre {known.reasons(plan.skipped, failed)}")
    try:
        if is_auto and plan.changes:
            shares = _learned(known, plan)
        result = NonCentered(known, plan, shares)
    except Ineligible as reason:
        if required:
            raise TargetError(f"Cannot non-centre the model: {reason}.") from reason
        plan = NonCenteringPlan([], plan.skipped | dict.fromkeys(plan.changed, str(reason)), [])
        result = NonCentered(known, plan, {})
    if not plan.changes:
        why = known.reasons(plan.skipped, plan.skipped)
        warnings.warn(f"No argument qualifies, so the model is unchanged. {why}", stacklevel=2)
    elif plan.refused:
        warnings.warn(f"Left centred: {known.reasons(plan.skipped, plan.refused)}", stacklevel=2)
    return result


class NonCentered(Transformed):
    """What `noncenter` returns. A state has the original's arguments and shapes, with `z` in place of `x`.

    `log_prob` is the original log-probability at `to_original(*state)`, plus the log-Jacobian of that map.
    """

    centering: dict[int, np.ndarray]
    """How centred the elements of an argument stayed, by position, if that was given or learned."""

    def __init__(self, arguments: ModelArguments, plan: NonCenteringPlan, centering: Centering) -> None:
        super().__init__(arguments, plan.changed, plan.skipped)
        self.centering, self._plan = dict(centering), plan
        self._functions = _functions(self._model, plan, centering)

    def _functions_for(self, model: Model) -> Functions:
        plan = plan_for(*read_model(model), self.changed)
        if _events(plan) != _events(self._plan):
            raise Ineligible("other elements change in a single chain")
        return _functions(model, plan, self.centering)

    def to_original(self, *state: State, **named: State) -> State:
        """The original model's arguments at a state of the new one."""
        return self._mapped("to_original", self._state(state, named))

    def from_original(self, *state: State, **named: State) -> State:
        """The new model's arguments at a state of the original."""
        return self._mapped("from_original", self._state(state, named))

    def _mapped(self, name: str, state: list[tf.Tensor]) -> State:
        changed = dict(zip(self.changed, self._run(name, state), strict=True))
        return self._arguments.structured(dict(enumerate(state)) | changed)

    def _own_bijectors(self) -> dict[str, tfb.Bijector | None]:
        own: dict[str, tfb.Bijector | None] = {}
        for position in self.changed:
            changes = [change for change in self._plan.changes if change.position == position]
            name, size = self._model.names[position], self._model.specs[position].shape.num_elements()
            if all(change.site.family.support == "real" for change in changes):
                is_whole = sum(change.focus.size for change in changes) == size
                own[name] = tfb.Identity() if is_whole else None
            elif changes[0].focus.size == size:
                own[name] = tfb.Softplus()
            else:
                raise TargetError(f"The elements of {name!r} now differ in support. Sample `log_prob`.")
        return own


def _functions(model: Model, plan: NonCenteringPlan, centering: Centering) -> Functions:
    forward, backward = reparameterize(model, plan.changes, centering)
    return {
        "log_prob": forward.giving([forward.total]),
        "to_original": forward.giving([forward.outputs[1 + position] for position in plan.changed]),
        "from_original": backward.giving([backward.outputs[1 + position] for position in plan.changed]),
    }


def _events(plan: NonCenteringPlan) -> list[tuple[int, list[int]]]:
    """The elements that change within one chain."""
    found = []
    for change in plan.changes:
        size = change.focus.model.event(change.position).num_elements()
        found.append((change.position, np.unique(change.focus.block.elements % size).tolist()))
    return sorted(found)


def _shares(given: Mapping[int | str, Part], known: ModelArguments) -> dict[int, np.ndarray]:
    """The centering that the user gave, by position, with a number for each element."""
    shares = {}
    for argument, value in given.items():
        position = known.position(argument)
        name, event = known.names[position], known.model.event(position).as_list()
        try:
            shares[position] = np.broadcast_to(np.asarray(value, float), event)
        except (TypeError, ValueError) as error:
            raise TargetError(f"The centering of {name!r} is a number, or has the shape {event}.") from error
        if not np.all((shares[position] >= 0) & (shares[position] <= 1)):
            raise TargetError(f"The centering of {name!r} has to be from 0 to 1.")
    return shares


def _learned(known: ModelArguments, plan: NonCenteringPlan) -> dict[int, np.ndarray]:
    if not tf.executing_eagerly():
        raise TargetError('centering="auto" runs the model, so call it outside any graph or `tf.function`.')
    model = known.model
    half = {p: tf.constant(0.5, model.specs[p].dtype, model.event(p)) for p in plan.changed}
    shares = {position: tf.Variable(value) for position, value in half.items()}
    trial = NonCentered(known, plan, shares)
    log_prob, start = _of_floats(trial, model) if known.joint is None else _unconstrained(trial)
    learned = auto_centering.learn(log_prob, list(shares.values()), start, model.chains)
    return dict(zip(shares, learned, strict=True))


def _of_floats(trial: NonCentered, model: Model) -> tuple[auto_centering.FlatLogProb, list[tf.Tensor]]:
    """A function's log-probability in its float arguments, and their values in the examples' first chain."""
    start = {}
    for position, (example, spec) in enumerate(zip(model.examples, model.specs, strict=True)):
        part = tf.zeros(spec.shape, spec.dtype) if isinstance(example, tf.TensorSpec) else example
        start[position] = part[(0,) * model.chain_rank(position) + (...,)]
    free = [position for position, part in start.items() if part.dtype.is_floating]

    def log_prob(parts: list[tf.Tensor]) -> tf.Tensor:
        return trial._run("log_prob", list((start | dict(zip(free, parts, strict=True))).values()))[0]

    return log_prob, [start[position] for position in free]


def _unconstrained(trial: NonCentered) -> tuple[auto_centering.FlatLogProb, list[tf.Tensor]]:
    """A joint distribution's log-probability behind its default bijector, and a state of zeros."""
    bijector = trial.experimental_pin().experimental_default_event_space_bijector()
    shapes = bijector.inverse_event_shape(trial.event_shape)
    ranks = tf.nest.map_structure(lambda shape: shape.rank, shapes)

    def log_prob(parts: list[tf.Tensor]) -> tf.Tensor:
        state = tf.nest.pack_sequence_as(shapes, parts)
        return trial.log_prob(bijector.forward(state)) + bijector.forward_log_det_jacobian(state, ranks)

    return log_prob, list(map(tf.zeros, tf.nest.flatten(shapes), tf.nest.flatten(trial.dtype)))
