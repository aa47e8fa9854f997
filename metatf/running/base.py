"""`Runner`: what running a target looks like, whatever its kind."""

from __future__ import annotations

import abc
import contextlib
import functools
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from metatf.errors import RunError, TargetError
from metatf.meta.terms.core import Op
from metatf.running import sample_inputs

Arrays = dict[str, np.ndarray]
Gradients = dict[tuple[str, str], np.ndarray]
R = TypeVar("R", bound="Runner")


class Runner(abc.ABC):
    """A target that is ready to run. As a context manager, it is closed at the end.

    Attributes:
        inputs: The spec of each input, by name.
        given: The inputs that the caller passed. The others are generated.
        notes: Sentences on what was left out or made up.
        updates: The variables that the last call changed, with their new values. The call put them back.
        ops: The ops that may run, those in functions included.
        program: The function or graph that runs, whose node names a profile shows.
        origins: For some inputs and variables, what tells them apart in another runner better than a name.
        variables: The names of the variables that it uses.
        seeds_random_ops: Whether it has random ops that it makes draw the same in each call, by their names.
    """

    program: Any
    origins: Mapping[str, Hashable]
    variables: Sequence[str]
    seeds_random_ops = False

    def __init__(self, inputs: Mapping[str, tf.TensorSpec], given: Mapping[str, Any], ops: list[Op]) -> None:
        self.inputs = dict(inputs)
        self.given = {name: as_input(name, value, inputs[name]) for name, value in given.items()}
        self.notes: list[str] = []
        self.updates: Arrays = {}
        self.ops = ops

    @abc.abstractmethod
    def __call__(self, feeds: Mapping[str, Any] | None = None) -> Arrays:
        """The outputs by name, on `feeds` or else on its own. Variables are left as they were."""

    @abc.abstractmethod
    def step(self) -> None:
        """Run once on its own feeds, with as little else as possible. `close` puts the variables back."""

    @abc.abstractmethod
    def gradients(self, feeds: Mapping[str, Any] | None = None) -> Gradients:
        """By `(output, input or variable)`, the gradient of a fixed weighted sum of that output.

        A pair with no gradient is left out.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Free what it holds, and leave variables as it found them."""

    def __enter__(self: R) -> R:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @functools.cached_property
    def feeds(self) -> Arrays:
        """A value for each input: the given one, else a generated one."""
        return self.sample()

    def sample(self, style: str = "unit", seed: int = 0) -> Arrays:
        """The given inputs, and for the others seeded values in one of `sample_inputs.STYLES`."""
        return self._sample(self._shapes, style, seed)

    def _sample(self, shapes: sample_inputs.Shapes, style: str, seed: int) -> Arrays:
        feeds = dict(self.given)
        for name, shape in shapes.items():
            dtype, rng = self.inputs[name].dtype, generator(name, seed)
            if dtype == tf.string and (features := sample_inputs.parsed_features(self.ops)):
                feeds[name] = sample_inputs.sample_examples(features, shape, rng, style)
            else:
                feeds[name] = sample_inputs.sample(dtype, shape, rng, style)
        return {name: feeds[name] for name in self.inputs}

    @functools.cached_property
    def _shapes(self) -> sample_inputs.Shapes:
        """Shapes for the generated inputs. Where the signature leaves a choice, the first that runs."""
        specs = {name: spec for name, spec in self.inputs.items() if name not in self.given}
        if all(spec.shape.is_fully_defined() for spec in specs.values()):
            return next(sample_inputs.candidate_shapes(specs))
        widths = [len(value) for value in self.given.values() if value.ndim]
        errors = []
        for shapes in sample_inputs.candidate_shapes(
            specs, widths + sample_inputs.suggested_widths(self.ops)
        ):
            try:
                self._probe(self._sample(shapes, "unit", 0))
            except RunError as error:
                errors.append(error)
            else:
                return shapes
        wanted = ", ".join(f"{name} ({spec.dtype.name}, {spec.shape})" for name, spec in specs.items())
        raise RunError(f"{errors[0]} No generated inputs fit: pass values for {wanted}.") from errors[0]

    def _probe(self, feeds: Arrays) -> None:
        self(feeds)

    def _checked(self, feeds: Mapping[str, Any] | None) -> Arrays:
        if feeds is None:
            return self.feeds
        if set(feeds) != set(self.inputs):
            raise TargetError(f"The inputs are {list(self.inputs)}, but the feeds are for {list(feeds)}.")
        return {name: as_input(name, feeds[name], spec) for name, spec in self.inputs.items()}


def generator(name: str, seed: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def as_input(name: str, value: Any, spec: tf.TensorSpec) -> np.ndarray:
    """`value` as an array that fits `spec`. A fraction is never truncated to an integer."""
    try:
        array = as_array(value)
        converted = array.astype(spec.dtype.as_numpy_dtype, copy=False)
        if converted is not array and converted.dtype.kind in "biu" and not np.array_equal(array, converted):
            raise ValueError("the values would change")
    except (ValueError, TypeError) as error:
        raise TargetError(f"The input {name!r} takes {spec.dtype.name}: {error}.") from error
    if not spec.shape.is_compatible_with(converted.shape):
        raise TargetError(f"The input {name!r} has the shape {spec.shape}, not {converted.shape}.")
    return converted


def as_array(value: Any) -> np.ndarray:
    value = value.numpy() if hasattr(value, "numpy") else value
    return np.asarray(value, object if isinstance(value, bytes | str) else None)


def identical(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two arrays hold the same, with `nan` equal to itself."""
    if a.dtype == object or a.dtype != b.dtype or a.shape != b.shape:
        return a.dtype == b.dtype and np.array_equal(a, b)
    return a.tobytes() == b.tobytes()


def has_value(dtype: Any) -> bool:
    """Whether NumPy can hold a tensor of this dtype."""
    return dtype is None or dtype.base_dtype not in (tf.resource, tf.variant)


def is_differentiable(dtype: tf.DType) -> bool:
    return dtype.is_floating or dtype.is_complex


def weights_for(output: tf.Tensor) -> tf.Tensor:
    """Uneven weights for an output's elements. With even ones, a softmax has no gradient to compare."""
    steps = tf.cast(tf.range(tf.size(output)) * 3 % 7, tf.float32)
    return tf.cast(tf.reshape(0.5 + steps / 8, tf.shape(output)), output.dtype.base_dtype)


def named_leaves(nest: Any) -> list[tuple[str, Any]]:
    """The parts of a result, named for their place in it: `output`, `output[0]`, `output['loss']`."""
    found = []
    pending = [("output", nest)]
    while pending:
        name, item = pending.pop()
        if isinstance(item, Mapping):
            pending += [(f"{name}[{key!r}]", item[key]) for key in sorted(item, reverse=True)]
            continue
        expands = not isinstance(item, tf.Variable)
        parts = item if isinstance(item, list | tuple) else tf.nest.flatten(item, expand_composites=expands)
        if len(parts) == 1 and parts[0] is item:
            found.append((name, item))
        else:
            pending += reversed([(f"{name}[{index}]", part) for index, part in enumerate(parts)])
    return found


def listed(names: Iterable[str], limit: int = 5) -> str:
    """Some names in a sentence, cut short if they are many."""
    unique: Sequence[str] = list(dict.fromkeys(names))
    more = f" and {len(unique) - limit:,} more" if len(unique) > limit else ""
    return ", ".join(unique[:limit]) + more


@contextlib.contextmanager
def reported(doing: str, *also: type[Exception]) -> Iterator[None]:
    """Turn TensorFlow's error, with its pages of traceback, into a `RunError` of one sentence."""
    try:
        yield
    except TargetError:
        raise
    except (tf.errors.OpError, *also) as error:
        text = str(getattr(error, "message", error)).split("Original stack trace")[0]
        lines = [line for line in text.splitlines() if line.strip() and not line[0].isspace()]
        lines = [line for line in lines if not line.startswith(("Graph execution", "Detected at", "Node:"))]
        reason = " ".join(" ".join(lines or [text]).split())[:400].rstrip(".")
        node = getattr(getattr(error, "node_def", None), "name", None)
        raise RunError(f"Cannot {doing}{f' at {node!r}' if node else ''}: {reason}.") from error
