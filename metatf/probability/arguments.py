"""A model's state as the user sees it, named and structured, and as the flat list of parts used inside."""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, Union, cast

import numpy as np
import tensorflow as tf

from metatf.errors import TargetError
from metatf.probability.analysis import models
from metatf.probability.analysis.elements import with_static_shapes
from metatf.probability.runtime import tfd

Part: TypeAlias = tf.Tensor | tf.TensorSpec | np.ndarray | float
State = Union[Part, Sequence["State"], Mapping[str, "State"]]  # noqa: UP007 (it refers to itself)
LogProb = Union[Callable[..., tf.Tensor], "tfd.JointDistribution"]
Outline = Union[int, Sequence["Outline"], Mapping[str, "Outline"]]  # noqa: UP007
"""A structure with the position of each part in that part's place."""
NOT_CHOSEN = "it was not chosen"
_Key = TypeVar("_Key", bound=str | int)


class ModelArguments:
    """The arguments of a model. Each tensor in them is a part, with a position, a name and an example."""

    def __init__(self, model: LogProb, examples: Sequence[State]) -> None:
        is_joint = hasattr(model, "experimental_pin") and hasattr(model, "_flat_resolve_names")
        joint: tfd.JointDistribution = model if is_joint else None
        if joint is not None:
            names = joint._flat_resolve_names()  # TFP has no public way to the names of a sequential model
            arguments = _by_name(examples or [_example_of(joint)], names)
        elif not callable(model):
            hint = " Pass its `log_prob` method." if hasattr(model, "log_prob") else ""
            raise TargetError(f"A log-probability is a function, not a {type(model).__name__}.{hint}")
        elif not examples:
            raise TargetError("Pass an example of each argument after the function, as in `(f, mu, tau)`.")
        else:
            arguments = dict(zip(_argument_names(model, len(examples)), examples, strict=True))
        parts: list[tuple[list[str], State]] = []
        self.outlines = {name: _outline(argument, [name], parts) for name, argument in arguments.items()}
        last = collections.Counter(path[-1] for path, _ in parts)
        short = [p[-1] if last[p[-1]] == 1 and p[-1].isidentifier() else ".".join(p) for p, _ in parts]
        self.names, self.examples = tuple(short), tuple(_example(".".join(p), part) for p, part in parts)
        self.specs = [tf.TensorSpec(example.shape, example.dtype) for example in self.examples]
        self.joint, self.function = joint, model if joint is None else joint.unnormalized_log_prob

    @functools.cached_property
    def model(self) -> models.Model:
        """The trace at the examples' shapes, with one chain for an unknown number of them."""
        for name, spec in zip(self.names, self.specs, strict=True):
            if spec.shape.rank is None or None in spec.shape[1:].as_list():
                raise TargetError(f"{name!r} has the shape {spec.shape}. Only its first size may be unknown.")
        shapes = ([1 if size is None else size for size in spec.shape] for spec in self.specs)
        return self.trace(list(map(tf.TensorSpec, shapes, (spec.dtype for spec in self.specs))))

    def trace(self, specs: Sequence[tf.TensorSpec]) -> models.Model:
        def log_prob(*parts: tf.Tensor) -> tf.Tensor:
            # A `tf.function` of its own applies AutoGraph to the user's code, and not to this package's.
            function, arguments = tf.function(self.function), self._arguments(dict(enumerate(parts)))
            return function(*arguments.values()) if self.joint is None else function(**arguments)

        labels = [name if re.fullmatch("[A-Za-z][A-Za-z0-9_.]*", name) else "argument" for name in self.names]
        named = [tf.TensorSpec(s.shape, s.dtype, label) for s, label in zip(specs, labels, strict=True)]
        model = dataclasses.replace(models.trace(log_prob, named), names=self.names, examples=self.examples)
        return with_static_shapes(model)

    def position(self, argument: int | str) -> int:
        if argument in self.names:
            return self.names.index(argument)
        if hasattr(argument, "__index__") and -len(self.names) <= operator.index(argument) < len(self.names):
            return operator.index(argument) % len(self.names)
        raise TargetError(f"The model has no argument {argument!r}. It has {', '.join(self.names)}.")

    def positions(self, arguments: Iterable[int | str] | int | str | None) -> list[int]:
        """The positions of the arguments that the user chose; all of them for `None`."""
        chosen = range(len(self.names)) if arguments is None else arguments
        return sorted(set(map(self.position, [chosen] if isinstance(chosen, str | int) else chosen)))

    def reasons(self, skipped: Mapping[int, str], positions: Iterable[int]) -> str:
        """For a message, why each of some arguments was skipped."""
        return " ".join(f"{self.names[p]!r}: {skipped.get(p, NOT_CHOSEN)}." for p in positions)

    def structured(self, parts: Mapping[int, Part]) -> State:
        """Some parts in the model's own structure: a list of arguments, or a joint distribution's draw."""
        arguments = self._arguments(parts)
        return list(arguments.values()) if self.joint is None else _like(self.joint.dtype, arguments)

    def parts(
        self, kept: Sequence[int], given: Sequence[State], named: Mapping[str, State]
    ) -> list[tf.Tensor]:
        """The tensors at the positions `kept`, from the arguments of a call."""
        outlines = self._arguments({position: position for position in kept})
        if self.joint is not None and given and not named:
            arguments = _by_name(given, list(outlines))
        else:
            arguments = dict(zip(outlines, given, strict=False)) | dict(named)
        count = len(given) + len(named)
        if arguments.keys() != outlines.keys() or (self.joint is None and count != len(outlines)):
            raise _wrong_count(list(outlines), count)
        found: dict[int, State] = {}
        for name, outline in outlines.items():
            _collect(cast(Outline, outline), arguments[name], name, found)
        return [self._tensor(position, found[position]) for position in kept]

    def _arguments(self, parts: Mapping[int, Part]) -> dict[str, State]:
        return cast(dict[str, State], _filled(dict(self.outlines), parts) or {})

    def _tensor(self, position: int, part: State) -> tf.Tensor:
        name, dtype = self.names[position], self.examples[position].dtype
        tensor = tf.convert_to_tensor(part, dtype_hint=dtype)
        if tensor.dtype != dtype:
            raise TargetError(f"{name!r} is {tensor.dtype.name}, but its example was {dtype.name}.")
        if tensor.shape.rank is None:
            raise TargetError(f"The rank of {name!r} is unknown. Give it one with `tf.ensure_shape`.")
        return tensor


def draw_from(joint: tfd.JointDistribution, seed: int) -> State:
    """A draw of the variables that are not pinned."""
    sample = getattr(joint, "sample_unpinned", None) or joint.sample
    return sample(seed=tf.constant([0, seed]))


def _example_of(joint: tfd.JointDistribution) -> State:
    """A draw; or only its shapes, if a vague prior gives a value that the rest of the model rejects."""
    try:
        return draw_from(joint, 0)
    except tf.errors.InvalidArgumentError:
        draw = tf.function(lambda: draw_from(joint, 0), autograph=False).get_concrete_function()
        return tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), draw.structured_outputs)


def _by_name(given: Sequence[State], names: Sequence[str]) -> dict[str, State]:
    """The parts of a joint distribution's state, which come one by one or in one structure."""
    if len(given) == 1 and isinstance(given[0], Mapping) and set(given[0]) == set(names):
        return {name: given[0][name] for name in names}
    if len(given) == 1 and isinstance(given[0], list | tuple) and (len(names) > 1 or _is_structure(given[0])):
        given = given[0]
    if len(given) != len(names):
        raise _wrong_count(names, len(given))
    return dict(zip(names, given, strict=True))


def _wrong_count(names: Sequence[str], count: int) -> TargetError:
    return TargetError(
        f"A state has {len(names)} parts ({', '.join(names)}), not {count}. Pass a list of them as `*state`."
    )


def _is_structure(state: State) -> bool:
    """Whether it has entries, rather than being one part. A list of plain numbers is a part."""
    if isinstance(state, Mapping) or hasattr(state, "_fields"):
        return bool(state)
    return isinstance(state, list | tuple) and not all(map(np.isscalar, tf.nest.flatten(state)))


def _entries(structure: Any) -> list[tuple[str | int, Any]]:
    if isinstance(structure, Mapping):
        return list(structure.items())
    return list(zip(getattr(structure, "_fields", range(len(structure))), structure, strict=True))


def _like(structure: State, entries: Mapping[_Key, State]) -> State:
    """A structure of the same kind, perhaps with fewer entries."""
    kind: type = type(structure)
    if isinstance(structure, Mapping):
        return kind(entries)
    if hasattr(structure, "_fields") and tuple(entries) != structure._fields:
        kind = _named_tuple(kind.__name__, tuple(entries))
    return kind(*entries.values()) if hasattr(structure, "_fields") else kind(entries.values())


_named_tuple = functools.cache(collections.namedtuple)


def _outline(state: State, path: list[str], parts: list[tuple[list[str], State]]) -> Outline:
    if not _is_structure(state):
        parts.append((path, state))
        return len(parts) - 1
    entries = {key: _outline(entry, [*path, str(key)], parts) for key, entry in _entries(state)}
    return cast(Outline, _like(state, entries))


def _filled(outline: Outline, parts: Mapping[int, Part]) -> State | None:
    """An outline with parts in their places, less the places that have none."""
    if isinstance(outline, int):
        return parts.get(outline)
    entries = {key: _filled(entry, parts) for key, entry in _entries(outline)}
    kept = {key: entry for key, entry in entries.items() if entry is not None}
    return _like(outline, kept) if kept else None


def _collect(outline: Outline, state: State, name: str, found: dict[int, State]) -> None:
    if isinstance(outline, int):
        found[outline] = state
        return
    if isinstance(outline, Mapping) and isinstance(state, Mapping) and set(state) == set(outline):
        pairs = [(outline[key], state[key]) for key in outline]
    elif isinstance(outline, Sequence) and isinstance(state, Sequence) and len(state) == len(outline):
        pairs = list(zip(outline, state, strict=True))
    else:
        wanted = ", ".join(str(key) for key, _ in _entries(outline))
        raise TargetError(f"{name!r} has to be a {type(outline).__name__} with the entries {wanted}.")
    for inner, entry in pairs:
        _collect(inner, entry, name, found)


def _example(name: str, part: State) -> tf.Tensor | tf.TensorSpec:
    try:
        return part if isinstance(part, tf.TensorSpec) else tf.convert_to_tensor(part)
    except (TypeError, ValueError, tf.errors.InvalidArgumentError) as error:
        raise TargetError(f"The example of {name!r}, a {type(part).__name__}, is not a tensor.") from error


def _argument_names(log_prob: Callable[..., tf.Tensor], count: int) -> list[str]:
    try:
        signature = inspect.signature(log_prob)
    except ValueError:
        return [f"args_{position}" for position in range(count)]
    try:
        signature.bind(*range(count))
    except TypeError as error:
        raise TargetError(f"The log-probability does not take {count} example arguments: {error}.") from error
    names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [names[i] if i < len(names) else f"args_{i}" for i in range(count)]
