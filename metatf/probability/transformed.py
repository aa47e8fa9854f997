"""What the results of `noncenter` and `marginalize` share: states of any shape, and TFP's samplers."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import tensorflow as tf

from metatf.errors import TargetError
from metatf.extend import eagerly, printable
from metatf.probability.analysis.elements import ModelGraph
from metatf.probability.analysis.models import Ineligible, Model, StateFunction
from metatf.probability.analysis.probes import agree, finite_probes, finite_total
from metatf.probability.analysis.replay import Replay
from metatf.probability.arguments import NOT_CHOSEN, ModelArguments, State, draw_from
from metatf.probability.runtime import tfb, tfd
from metatf.probability.vectors import as_tensor

Functions = Mapping[str, Model]
"""A transformed model's functions, by name, at the shapes of one trace. Results start with the chains."""


class Transformed:
    """A model that was derived from another. Each method takes states with any leading dimensions."""

    changed: list[int]
    """The positions of the arguments that the transform changed."""
    skipped: dict[int, str]
    """Why each other argument is as it was, by position."""
    _functions: Functions

    def __init__(self, arguments: ModelArguments, changed: list[int], skipped: Mapping[int, str]) -> None:
        self._arguments, self._model = arguments, arguments.model
        self._kept = list(range(len(arguments.names)))
        """The positions that a state of the new model has."""
        self._sliced: list[int] = []
        """The positions of the arguments that lost only a slice."""
        self.changed = changed
        self.skipped = {p: skipped.get(p, NOT_CHOSEN) for p in self._kept if p in skipped or p not in changed}
        self._traced, self._single = tf.function(self._apply, autograph=False), self._traced_for_one_chain()

    def _functions_for(self, model: Model) -> Functions:
        """The same transform of the model traced with other chains. Raises `Ineligible` if it differs."""
        raise NotImplementedError

    def log_prob(self, *state: State, **named: State) -> tf.Tensor:
        """The new model's log-probability, with the shape of the state's leading dimensions."""
        return self._run("log_prob", self._state(state, named))[0]

    def __repr__(self) -> str:
        names = ", ".join("part of " * (p in self._sliced) + self._model.names[p] for p in self.changed)
        return f"{type(self).__name__}({printable(names)})"

    def _state(self, given: Sequence[State], named: Mapping[str, State]) -> list[tf.Tensor]:
        """The flat state that `_run` takes, from the arguments that the user passed to a method."""
        return self._arguments.parts(self._kept, given, named)

    def _run(self, name: str, state: list[tf.Tensor]) -> list[tf.Tensor]:
        # A plain call would warn of retracing, which TensorFlow counts over all models together.
        return self._traced.get_concrete_function(name, state)(name, state)

    def _apply(self, name: str, state: list[tf.Tensor | None]) -> list[tf.Tensor]:
        """One of the functions at a state, in which `None` stands for an argument that was removed."""
        model, given = self._model, {p: part for p, part in enumerate(state) if part is not None}
        for position, part in given.items():
            if not ends_in(part, event := model.event(position)):
                label = model.names[position]
                raise TargetError(f"The shape of {label!r} is {part.shape}, which does not end in {event}.")
        # If the state has other chains than the example, all of them become samples of a single chain.
        is_as_traced = all(self._has_traced_chains(position, part.shape) for position, part in given.items())
        function = (self._functions if is_as_traced else self._single_chain)[name]
        shapes = [model.specs[p].shape if is_as_traced else model.event(p) for p in given]

        def at(parts: list[tf.Tensor]) -> list[tf.Tensor]:
            own = dict(zip(given, parts, strict=True))
            full = [
                as_tensor(own[p], spec.dtype, spec.shape) if p in own else tf.zeros(spec.shape, spec.dtype)
                for p, spec in enumerate(function.specs)
            ]
            results = map(Replay(function, full, effects=name == "log_prob"), function.outputs)
            return [y if is_as_traced else tf.reshape(y, y.shape[model.chains.rank :]) for y in results]

        # `vectorized_map` silently drops custom gradients. An auto-batched model has lost them already.
        is_auto_batched = getattr(self._arguments.joint, "use_vectorized_map", False)
        vectorize = is_auto_batched or not (model.has_custom_gradient and function.has_custom_gradient)
        return _over_samples(at, list(given.values()), shapes, vectorize)

    def _has_traced_chains(self, position: int, shape: tf.TensorShape) -> bool:
        """Whether a part's shape is known to have the trace's chains, just before its event."""
        traced, rank = self._model.specs[position].shape, self._model.chain_rank(position)
        return shape.rank >= traced.rank and shape[shape.rank - traced.rank :][:rank] == traced[:rank]

    def _traced_for_one_chain(self) -> Model | Exception:
        """The model for a single chain. It is traced at once, as the function may later read other data."""
        model, specs = self._model, []
        for position, spec in enumerate(model.specs):
            specs.append(tf.TensorSpec([1] * model.chain_rank(position) + model.event(position), spec.dtype))
        try:
            return model if specs == model.specs else self._arguments.trace(specs)
        except Exception as error:  # the user's function need not work for one chain
            return error

    @functools.cached_property
    def _single_chain(self) -> Functions:
        single, chains = self._single, self._model.chains
        problem = f"This model only works with the example's chains, of shape {chains}."
        if single is self._model:
            return self._functions
        if isinstance(single, Exception):
            raise TargetError(problem) from single
        if single.total.shape.dims != (1,) * chains.rank:
            raise TargetError(problem)
        if not _is_the_same_model(self._model, single):
            raise TargetError(f"{problem} Traced for one chain, it gave other values, as if from other data.")
        try:
            return self._functions_for(single)
        except (Ineligible, TypeError, ValueError) as error:
            raise TargetError(problem) from error

    # What TFP's windowed samplers ask of a joint distribution.

    unnormalized_log_prob = log_prob

    def experimental_pin(self, **pins: State) -> Pinned:
        """The model with some of the arguments that did not change held at values, such as observations."""
        return Pinned(self, pins)

    def __getattr__(self, name: str) -> object:
        if name not in _OF_A_JOINT or self._arguments.joint is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(Pinned(self, {}), name)

    def _own_bijectors(self) -> dict[str, tfb.Bijector | None]:
        """The default bijector of each non-centred argument, by name, or `None` if it keeps its old one."""
        return {}


def ends_in(tensor: tf.Tensor, shape: tf.TensorShape) -> bool:
    """Whether the tensor's last dimensions may be `shape`."""
    extra = tensor.shape.rank - shape.rank
    return extra >= 0 and tensor.shape[extra:].is_compatible_with(shape)


def _over_samples(
    function: StateFunction, state: Sequence[tf.Tensor], shapes: Sequence[tf.TensorShape], vectorize: bool
) -> list[tf.Tensor]:
    """`function` at each index of the dimensions that lead `shapes` in `state`. Those broadcast together.

    The traced graph is mapped, not the user's function traced again, so the functions of a model agree even
    if it was written for one state only.
    """
    ranks = [x.shape.rank - shape.rank for x, shape in zip(state, shapes, strict=True)]
    leads = [x.shape[:rank] for x, rank in zip(state, ranks, strict=True)]
    state = [tf.ensure_shape(x, lead + shape) for x, lead, shape in zip(state, leads, shapes, strict=True)]
    if not any(ranks):
        return function(state)
    static = functools.reduce(tf.broadcast_static_shape, leads)
    if static.is_fully_defined():
        samples, count = tf.constant(static.as_list(), tf.int32), static.num_elements()
    else:
        dynamic = [tf.shape(x)[:rank] for x, rank in zip(state, ranks, strict=True)]
        samples = functools.reduce(tf.broadcast_dynamic_shape, dynamic)
        count = tf.reduce_prod(samples)

    def with_samples(shape: tf.TensorShape) -> tf.Tensor:
        return tf.concat([samples, tf.constant(shape.as_list(), tf.int32)], 0)

    rows = {
        position: tf.reshape(tf.broadcast_to(x, with_samples(shape)), [count, *shape])
        for position, (x, shape) in enumerate(zip(state, shapes, strict=True))
        if ranks[position]
    }

    def at(row: dict[int, tf.Tensor]) -> list[tf.Tensor]:
        return function([row.get(position, x) for position, x in enumerate(state)])

    if vectorize:
        results = tf.vectorized_map(at, rows, warn=False)
    else:
        specs = {position: tf.TensorSpec(shapes[position], x.dtype) for position, x in rows.items()}
        outputs = tf.function(at, autograph=False).get_concrete_function(specs).outputs
        results = tf.map_fn(at, rows, fn_output_signature=[tf.TensorSpec(y.shape, y.dtype) for y in outputs])
    return [tf.ensure_shape(tf.reshape(y, with_samples(y.shape[1:])), static + y.shape[1:]) for y in results]


_OF_A_JOINT = frozenset(
    """batch_shape batch_shape_tensor dtype event_shape event_shape_tensor experimental_shard_axis_names
    experimental_default_event_space_bijector _model_flatten _model_unflatten""".split()  # noqa: SIM905
)
"""The members that a result takes from the joint distribution that it was made from."""


class Pinned:
    """A transformed joint distribution with some arguments held at values, as TFP's samplers want it."""

    def __init__(self, model: Transformed, pins: Mapping[str, State]) -> None:
        arguments = model._arguments
        if arguments.joint is None:
            raise TargetError("Only a model that was made from a joint distribution can be pinned.")
        changed = {arguments.names[position] for position in model.changed}
        if wrong := sorted(changed & set(pins)):
            raise TargetError(f"{wrong[0]!r} was transformed. Pin it before the transform, not after.")
        if model._sliced:
            raise TargetError("A joint distribution cannot lose a slice of a variable. Sample `log_prob`.")
        self._model, self._pins = model, dict(pins)
        # No support depends on a removed argument, since that is no conjugate use. So any value will do.
        removed = [name for position, name in enumerate(arguments.names) if position not in model._kept]
        joint = _at_a_draw(arguments.joint, removed, 0) if removed else arguments.joint
        self._joint = joint.experimental_pin(**pins) if pins else joint

    def __getattr__(self, name: str) -> object:
        if name not in _OF_A_JOINT:
            raise AttributeError(f"'Pinned' object has no attribute {name!r}")
        return getattr(self._joint, name)

    def unnormalized_log_prob(self, state: State) -> tf.Tensor:
        return self._model.log_prob(**_variables_of(self._joint, state), **self._pins)

    def experimental_default_event_space_bijector(self) -> tfb.Bijector:
        own = self._model._own_bijectors()
        _check_supports(self._joint, list(own))
        return _with_bijectors(self._joint, {name: b for name, b in own.items() if b is not None})


def _is_the_same_model(model: Model, single: Model) -> bool:
    """Whether two traces agree. They do not if the function draws its data, or reuses an older trace."""
    if not single.can_run_now or ModelGraph(single).is_random([single.total]):
        return True
    for state, one in finite_probes(single):
        copies = [np.broadcast_to(x, spec.shape) for x, spec in zip(state, model.specs, strict=True)]
        each = finite_total(model, copies)
        return each is not None and agree(each, np.broadcast_to(one, each.shape), single)
    return True


def _variables_of(joint: tfd.JointDistribution, structure: State) -> dict[str, State]:
    return dict(zip(joint._flat_resolve_names(), joint._model_flatten(structure), strict=True))


def _at_a_draw(joint: tfd.JointDistribution, names: Collection[str], seed: int) -> tfd.JointDistribution:
    """A joint distribution with some variables pinned at a draw."""
    with eagerly():
        draw = _variables_of(joint, draw_from(joint, seed))
    return joint.experimental_pin(**{name: draw[name] for name in names})


def _check_supports(joint: tfd.JointDistribution, changed: Collection[str]) -> None:
    """Raise if another variable's support follows a changed one: its bijector would get `z`, not `x`."""
    others = [name for name in joint._flat_resolve_names() if name not in changed]
    if not (changed and others):
        return

    def origin(model: tfd.JointDistribution) -> list[tf.Tensor]:
        bijector = model.experimental_default_event_space_bijector()
        zeros = tf.nest.map_structure(tf.zeros, bijector.inverse_event_shape(model.event_shape), model.dtype)
        return model._model_flatten(bijector(zeros))

    with eagerly():
        first, second = (origin(_at_a_draw(joint, changed, seed)) for seed in (1, 2))
    for name, a, b in zip(others, first, second, strict=True):
        if not np.array_equal(a, b):
            raise TargetError(f"The support of {name!r} depends on an argument that was non-centred.")


def _with_bijectors(joint: tfd.JointDistribution, own: Mapping[str, tfb.Bijector]) -> tfb.Bijector:
    """A joint distribution's default bijector, with others for some of its variables."""
    if not own:
        return joint.experimental_default_event_space_bijector()
    names = list(events := _variables_of(joint, joint.event_shape))
    # The parts of a joint bijector have to take whole events. An idle reshape makes an elementwise one do so.
    whole = {name: own[name](tfb.Reshape(events[name], events[name])) for name in own}
    if len(own) == len(names):
        return tfb.JointMap(joint._model_unflatten([whole[name] for name in names]))
    rest = _at_a_draw(joint, own, 1)
    places = rest._model_unflatten([place for place, name in enumerate(names) if name not in own])
    split = tfb.Restructure(
        [places, [names.index(name) for name in own]], joint._model_unflatten(list(range(len(names))))
    )
    parts = tfb.JointMap([rest.experimental_default_event_space_bijector(), list(whole.values())])
    return tfb.Chain([tfb.Invert(split), parts, split])
