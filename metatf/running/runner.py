"""`Runner`: the interface for running a target of any kind, and `Run`, what one call gives."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from metatf._text import listed
from metatf.errors import MetaReificationError, RunError, SetupError, TargetError
from metatf.meta.terms import Op
from metatf.running import bounds, sizes
from metatf.running.arrays import Arrays, Contents, Gradients, as_input, identical
from metatf.running.effects import leaves_a_trace, refuse
from metatf.running.notes import Notes
from metatf.running.samples import Style, sample_input
from metatf.running.sandbox import Sandbox

Feeds = Mapping[str, npt.ArrayLike]
Keys = dict[tuple[str, str], str]
"""By `(signature, key)`, a runner's name for an input or output."""
Overrides = Mapping[str, np.ndarray | Callable[[np.ndarray], np.ndarray]]
"""For some variables and tables, the value to start a call from, or a function of the present value."""

_ANY_INPUT = Style()


@dataclasses.dataclass(eq=False)
class Run:
    """What one call was given, and what it gave. It stays valid after its runner is closed.

    Attributes:
        overrides: What variables and tables were set to first, by their names in `updates` and `effects`.
        updates: The new value of each variable that the call changed. The variable was then put back.
        initial: The value that each of those has outside the call.
        effects: What the call left in tables, and would have written to files and queues, in named parts.
        identities: For an effect on a live object, or a call of Python, a number that tells which one.
        gradients: If asked for, those of a fixed weighted sum of each output, by `(output, source)`.
    """

    feeds: Arrays
    overrides: Overrides = dataclasses.field(default_factory=dict)
    outputs: Arrays = dataclasses.field(default_factory=dict)
    updates: Arrays = dataclasses.field(default_factory=dict)
    initial: Arrays = dataclasses.field(default_factory=dict)
    effects: Arrays = dataclasses.field(default_factory=dict)
    identities: dict[str, int] = dataclasses.field(default_factory=dict)
    gradients: Gradients | None = None

    @property
    def results(self) -> Arrays:
        """The outputs, changed variables, effects and gradients, by their names in a report."""
        variables = {f"variable {name}": value for name, value in self.updates.items()}
        gradients = {self.gradient_name(*key): value for key, value in (self.gradients or {}).items()}
        return self.outputs | variables | self.effects | gradients

    @staticmethod
    def gradient_name(output: str, source: str) -> str:
        return f"gradient of {output} by {source}"


class LookupTable(Protocol):
    def read(self) -> Contents: ...

    def write(self, contents: Contents) -> None: ...


class Runner(contextlib.AbstractContextManager["Runner"]):
    """A target that can run. It loads what it needs at the first call, and again at one after `close`.

    Attributes:
        inputs: The spec of each input, by name. A read that the sandbox cuts out is an input too.
        given: The inputs that the caller passed. The others are generated.
        ops: The ops that may run, those in functions included.
        input_keys, output_keys: The names of the inputs and outputs that signatures know by a key.
        origins: For some inputs and variables, a key that identifies them across runners.
        variables: The names of the variables that it uses. Some runners know them only after a call.
        spare_variables: The names of all the variables in its graph, used or not.
        homes: The graph that each live variable is in; `None` for an eager one.
        defaults: The inputs that are left at their default values, by name.
        is_function: Whether it calls a live function, on that function's own variables and tables.
        seeds_random_ops: Whether it seeds random ops by their names, so that each call draws the same.
        likely_shapes: Shapes to try first for the generated inputs, such as those that fitted another runner.
        is_realistic: Whether open sizes are to be as large as in use, and not as small as will do.
        copy_with: Makes another runner for the same target, given further options of `runner_for`.
    """

    is_function = seeds_random_ops = is_realistic = False
    likely_shapes: sizes.Shapes | None = None
    copy_with: Callable[..., Runner] | None = None
    _writes: bool
    """Whether a call may change a variable or a table."""

    def __init__(self, inputs: sizes.Specs, given: Feeds, ops: list[Op], sandbox: Sandbox) -> None:
        if sandbox.cuts:
            refuse(op.type for op in ops if leaves_a_trace(op.type, op.node_def.attr.get))
        self.ops, self.sandbox, self.notes = ops, sandbox, Notes()
        replaced = sandbox.replaced_in(ops)
        self.inputs = {**inputs, **{name: spec for _, specs in replaced for name, spec in specs.items()}}
        self.given = {name: as_input(name, value, inputs[name]) for name, value in given.items()}
        if kinds := listed(kind for kind, _ in replaced):
            self.notes.remarks.append(
                f"Stand-ins ran in place of {kinds}: nothing was written, and what is read was made up."
            )
        self.input_keys: Keys = {}
        self.output_keys: Keys = {}
        self.origins: dict[str, Hashable] = {}
        self.variables: Sequence[str] = ()
        self.spare_variables: Collection[str] = ()
        self.homes: dict[str, tf.Graph | None] = {}
        self.defaults: dict[str, Op] = {}

    def __call__(self, feeds: Feeds | None = None) -> Arrays:
        """The outputs of `run`, by name."""
        return self.run(feeds).outputs

    def run(self, feeds: Feeds | None = None, overrides: Overrides | None = None) -> Run:
        """One call, on `feeds` or else on its own. Variables and tables are left as they were."""
        run = Run(self._checked(feeds), overrides or {})
        with self.sandbox.running(run.feeds, self._is_as_given(run)) as (effects, identities):
            run.outputs = self._outputs(run)
        run.effects |= effects
        run.identities |= identities
        return run

    def step(self) -> None:
        """Run once on its own feeds, with as little overhead as possible. `close` puts the variables back."""
        with self.sandbox.running(self.feeds, not self.generated):
            self._step()

    def gradients(self, feeds: Feeds | None = None) -> Gradients:
        """The gradients, as in `Run`. An output that does not depend on a source has no entry for it."""
        run = Run(self._checked(feeds))
        with self.sandbox.running(run.feeds, self._is_as_given(run)):
            return self._gradients(run)

    @property
    @abc.abstractmethod
    def program(self) -> tf.Graph | tf.types.experimental.ConcreteFunction:
        """What TensorFlow runs."""

    @abc.abstractmethod
    def variable_values(self, names: Collection[str] | None = None) -> Arrays:
        """The present value of each variable, or of those among `names`."""

    def table_keys(self) -> list[np.ndarray]:
        """The keys of each lookup table that it uses, if the table can export them."""
        keys = []
        for table in self._tables():
            with contextlib.suppress(tf.errors.OpError):
                keys.append(table.read()[0])
        return keys

    @abc.abstractmethod
    def close(self) -> None:
        """Free what it holds, and leave variables as it found them."""

    @abc.abstractmethod
    def _outputs(self, run: Run) -> Arrays: ...

    @abc.abstractmethod
    def _step(self) -> None: ...

    @abc.abstractmethod
    def _gradients(self, run: Run) -> Gradients: ...

    @abc.abstractmethod
    def _assign(self, values: Arrays) -> None: ...

    @abc.abstractmethod
    def _tables(self, only_written: bool = False) -> Sequence[LookupTable]: ...

    def __exit__(self, *error: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _restoring(self, run: Run, prefix: str = "") -> Iterator[None]:
        """A context that applies the run's overrides, and ends by recording what changed and undoing it.

        `prefix` goes before the names that it records, to tell one signature's changes from another's.
        """
        overrides = {**run.overrides, **{n.removeprefix(prefix): v for n, v in run.overrides.items()}}
        first = self.variable_values(None if self._writes else overrides)
        moved = {name: overrides[name] for name in overrides.keys() & first.keys()}
        tables = {
            f"{prefix}table {n}": (t, t.read()) for n, t in enumerate(self._tables(only_written=True), 1)
        }
        try:
            with reported("set the variables", TypeError, ValueError):
                self._assign({name: v(first[name]) if callable(v) else v for name, v in moved.items()})
                for name, (table, _) in tables.items():
                    if f"{name}: keys" in run.overrides:
                        table.write((run.overrides[f"{name}: keys"], run.overrides[f"{name}: values"]))  # type: ignore[arg-type]
            yield
        finally:
            now = self.variable_values() if self._writes else {}
            changed = [name for name in now if not identical(now[name], first[name])]
            run.updates |= {prefix + name: now[name] for name in changed}
            run.initial |= {prefix + name: first[name] for name in changed}
            self._assign({name: first[name] for name in (*changed, *moved)})
            for name, (table, contents) in tables.items():
                if not all(map(identical, left := table.read(), contents)):
                    table.write(contents)
                    run.effects |= {f"{name}: keys": left[0], f"{name}: values": left[1]}
                    run.identities |= {name: hash(table)} if self.is_function else {}

    @property
    def signatures(self) -> list[str]:
        """The keys of the signatures that it runs."""
        return list(dict.fromkeys(signature for signature, _ in self.output_keys))

    @property
    def generated(self) -> dict[str, tf.TensorSpec]:
        """The inputs that were not given."""
        return {name: spec for name, spec in self.inputs.items() if name not in self.given}

    @functools.cached_property
    def size_inputs(self) -> set[str]:
        """The inputs whose values may decide how much memory a run takes, and so must stay small."""
        return bounds.inputs_that_set_sizes(self.ops, self.inputs)

    @functools.cached_property
    def feeds(self) -> Arrays:
        """A value for each input: the given one, else a generated one."""
        return self.sample()

    def sample(self, style: Style = _ANY_INPUT, seed: int = 0, shapes: sizes.Shapes | None = None) -> Arrays:
        """Seeded values for the inputs in `shapes`, by default the generated ones, and the given others."""
        feeds = dict(self.given)
        for name, shape in (self.shapes if shapes is None else shapes).items():
            feeds[name] = sample_input(name, self.inputs[name].dtype, shape, style, seed, self.ops)
        return {name: feeds[name] for name in self.inputs}

    @functools.cached_property
    def shapes(self) -> sizes.Shapes:
        """Shapes for the generated inputs. Where the signature leaves a choice, the first that runs."""
        specs = self.generated
        if all(spec.shape.is_fully_defined() for spec in specs.values()):
            return {name: tuple(spec.shape) for name, spec in specs.items()}
        errors: list[RunError] = []

        def runs(shapes: sizes.Shapes) -> bool:
            try:
                self(self.sample(shapes=shapes))
            except RunError as error:
                # No other shape helps with these, and TensorFlow is slow to report a missing kernel.
                if isinstance(error, SetupError) or "No OpKernel" in str(error):
                    raise
                errors.append(error)
                return False
            return True

        lengths = [size for value in self.given.values() for size in value.shape[:2]]
        likely = [self.likely_shapes] if self.likely_shapes and sizes.fit(self.likely_shapes, specs) else []
        for small in filter(runs, itertools.chain(likely, sizes.candidates(specs, self.ops, lengths))):
            larger = sizes.realistic(specs, small, self.ops) if self.is_realistic else ()
            return next(filter(runs, larger), small)
        wanted = ", ".join(f"{name} ({spec.dtype.name}, {spec.shape})" for name, spec in specs.items())
        raise RunError(f"{errors[0]} No generated inputs fit: pass values for {wanted}.") from errors[0]

    def other_shapes(self, shapes: sizes.Shapes, most_elements: int) -> Iterator[sizes.Shapes]:
        """Variations on the shapes of some inputs, as far as their specs allow."""
        return sizes.variations(self.inputs, shapes, self.ops, most_elements)

    def _is_as_given(self, run: Run) -> bool:
        """Whether a run is the one that the caller asked for, which the sandbox must not stop."""
        if self.generated or run.overrides or not (self.sandbox.watches or self.sandbox.is_blind):
            return False
        return all(identical(run.feeds[name], value) for name, value in self.given.items())

    def _checked(self, feeds: Feeds | None) -> Arrays:
        if feeds is None:
            return self.feeds
        if feeds.keys() != self.inputs.keys():
            raise TargetError(f"The inputs are {list(self.inputs)}, but the feeds are for {list(feeds)}.")
        return {name: as_input(name, feeds[name], spec) for name, spec in self.inputs.items()}


@contextlib.contextmanager
def reported(doing: str, *also: type[Exception], raises: type[RunError] = RunError) -> Iterator[None]:
    """Turn TensorFlow's error, with its pages of traceback, into a `RunError` of one sentence."""
    try:
        yield
    except TargetError:
        raise
    except (tf.errors.OpError, MetaReificationError, *also) as error:
        text = str(getattr(error, "message", error)).split("Original stack trace")[0]
        lines = [line for line in text.splitlines() if line.strip() and not line[0].isspace()]
        lines = [line for line in lines if not line.startswith(("Graph execution", "Detected at", "Node:"))]
        reason = " ".join(" ".join(lines or [text]).split())[:400].rstrip(".")
        node = getattr(getattr(error, "node_def", None), "name", None)
        raise raises(f"Cannot {doing}{f' at {node!r}' if node else ''}: {reason}.") from error


def loading(doing: str) -> contextlib.AbstractContextManager[None]:
    """As `reported`, for TensorFlow's importer and loaders, which raise exceptions of any type."""
    return reported(doing, Exception, raises=SetupError)
