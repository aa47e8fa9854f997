"""`Runner`: what running a target looks like, whatever its kind."""

from __future__ import annotations

import abc
import contextlib
import functools
import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from metatf.errors import RunError, TargetError
from metatf.meta.terms.core import Op
from metatf.running import samples
from metatf.running.arrays import *  # noqa
from metatf.running.arrays import Arrays, Gradients, as_input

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
        """The given inputs, and for the others seeded values in one of `samples.STYLES`."""
        return self._sample(self._shapes, style, seed)

    def _sample(self, shapes: samples.Shapes, style: str, seed: int) -> Arrays:
        feeds = dict(self.given)
        for name, shape in shapes.items():
            dtype, rng = self.inputs[name].dtype, generator(name, seed)
            if dtype == tf.string and (features := samples.parsed_features(self.ops)):
                feeds[name] = samples.sample_examples(features, shape, rng, style)
            else:
                feeds[name] = samples.sample(dtype, shape, rng, style)
        return {name: feeds[name] for name in self.inputs}

    @functools.cached_property
    def _shapes(self) -> samples.Shapes:
        """Shapes for the generated inputs. Where the signature leaves a choice, the first that runs."""
        specs = {name: spec for name, spec in self.inputs.items() if name not in self.given}
        if all(spec.shape.is_fully_defined() for spec in specs.values()):
            return next(samples.candidate_shapes(specs))
        widths = [len(value) for value in self.given.values() if value.ndim]
        errors = []
        for shapes in samples.candidate_shapes(specs, widths + samples.suggested_widths(self.ops)):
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
