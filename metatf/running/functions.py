"""Runs a traced function eagerly, on its own variables, and puts them and its tables back."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.targets.kinds import bodies_of
from metatf.meta.convert.writing import Names
from metatf.meta.terms.core import Op
from metatf.running import arrays, resources
from metatf.running.arrays import Argument, Arrays, Gradients, as_array
from metatf.running.base import EAGER, Feeds, Runner, changed, reported
from metatf.running.outputs import changes_state, unwatched_effects


class _Snapshot(NamedTuple):
    variables: Arrays
    tables: dict[resources.Table, resources.Contents]


class EagerRunner(Runner):
    """Runs something that is called with eager tensors."""

    def __init__(
        self, inputs: Mapping[str, tf.TensorSpec], given: Feeds, ops: list[Op], optimize: bool
    ) -> None:
        if not tf.executing_eagerly():
            raise TargetError("A function can only be run in eager mode. Leave the graph's context first.")
        super().__init__(inputs, given, ops)
        self._optimize = optimize
        self._writes = any(
            changes_state(op.type, op.node_def.attr.get) or not op.op_def.schema.known for op in ops
        )
        self._has_other_effects = bool(unwatched_effects(ops))
        self._before_steps: _Snapshot | None = None
        self._uses: list[resources.Use] | None = None
        self._written: tuple[list[resources.Table], list[str]] | None = None
        self._handles: dict[str, tf.Tensor] = {}
        """The arguments that are resources, by name."""

    @abc.abstractmethod
    def _call(self, tensors: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """The results that have values, by name."""

    @abc.abstractmethod
    def _live_variables(self) -> dict[str, tf.Variable]: ...

    def __call__(self, feeds: Feeds | None = None) -> Arrays:
        tensors = self._tensors(self._checked(feeds))
        with self._restoring(), self._options(), reported("run the function"):
            return {name: as_array(value) for name, value in self._call(tensors).items()}

    def step(self) -> None:
        tensors = self._own_tensors
        if self._before_steps is None:
            self._before_steps = self._snapshot()
        with self._options(), reported("run the function"):
            self._call(tensors)

    def gradients(self, feeds: Feeds | None = None) -> Gradients:
        tensors = self._tensors(self._checked(feeds))
        trainable = {
            name: variable for name, variable in self._live_variables().items() if variable.trainable
        }
        sources = {k: v for k, v in (tensors | trainable).items() if arrays.is_differentiable(v.dtype)}
        found = {}
        with (
            self._restoring(),
            self._options(),
            reported("differentiate the function", LookupError, ValueError),
        ):
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(sources)
                outputs = self._call(tensors)
            for name, output in outputs.items():
                if arrays.is_differentiable(output.dtype):
                    for source, value in tape.gradient(output, sources, arrays.weights_for(output)).items():
                        if value is not None:
                            found[name, source] = as_array(tf.convert_to_tensor(value))
        return found

    def table_keys(self) -> list[np.ndarray]:
        keys = []
        for use in self._resource_uses() if any(op.type == "LookupTableFindV2" for op in self.ops) else ():
            if use.op.type == "LookupTableFindV2" and use.handle is not None:
                attr = use.op.node_def.attr
                with contextlib.suppress(tf.errors.OpError):  # a table that cannot export
                    keys.append(as_array(arrays.exported_keys(use.handle, attr["Tin"], attr["Tout"])))
        return keys

    def lasting_effects(self) -> list[str]:
        return self._writes_to_resources()[1]

    def close(self) -> None:
        if self._before_steps:
            self._restore(self._before_steps)
        self._before_steps = self._uses = self._written = None

    def _resource_uses(self) -> list[resources.Use]:
        if self._uses is None:
            concrete = self.program
            captures = zip(reversed(concrete.inputs), reversed(concrete.captured_inputs), strict=False)
            handles = self._handles | {inner.op.name: outer for inner, outer in captures}
            handles = {name: handle for name, handle in handles.items() if handle.dtype == tf.resource}
            self._uses = list(resources.uses_of_resources(bodies_of(concrete), handles))
        return self._uses

    def _writes_to_resources(self) -> tuple[list[resources.Table], list[str]]:
        if self._written is None:
            self._written = resources.written(self._resource_uses() if self._has_other_effects else [])
        return self._written

    def _named(self, variables: Iterable[tf.Variable]) -> dict[str, tf.Variable]:
        names, distinct = Names(self.inputs), {id(variable): variable for variable in variables}
        named = {names.claim(variable.name.removesuffix(":0")): variable for variable in distinct.values()}
        self.variables = list(named)
        return named

    @functools.cached_property
    def _own_tensors(self) -> dict[str, tf.Tensor]:
        return self._tensors(self.feeds)

    def _tensors(self, feeds: Arrays) -> dict[str, tf.Tensor]:
        return {name: tf.constant(value, self.inputs[name].dtype) for name, value in feeds.items()}

    def _options(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._optimize else without_grappler()

    def _snapshot(self) -> _Snapshot:
        variables, (tables, _) = self._live_variables(), self._writes_to_resources()
        values = {name: as_array(variable) for name, variable in variables.items()} if self._writes else {}
        return _Snapshot(values, {table: table.read() for table in tables})

    def _restore(self, snapshot: _Snapshot) -> Arrays:
        """Put back the tables and variables that have changed, and return what the variables had become."""
        for table, contents in snapshot.tables.items():
            table.restore(contents)
        variables, saved = self._live_variables(), snapshot.variables
        updates = changed({name: as_array(variables[name]) for name in saved}, saved)
        for name in updates:
            variables[name].assign(saved[name])
        return updates

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        saved = self._snapshot()
        try:
            with reported("set the variables", TypeError, ValueError):
                for name in self.start.keys() & saved.variables.keys():
                    self._live_variables()[name].assign(self.start[name].copy())
            yield
        finally:
            self.updates = self._restore(saved)
            self.initial = {name: saved.variables[name] for name in self.updates}


class FunctionRunner(EagerRunner):
    """Runs a `ConcreteFunction`."""

    def __init__(self, concrete: _tf.ConcreteFunction, args: Sequence[Argument], optimize: bool) -> None:
        self._concrete = concrete
        graph = concrete.graph
        parameters = graph.inputs[: len(graph.inputs) - len(concrete.captured_inputs)]
        self._names = [tensor.op.name for tensor in parameters]
        specs = {t.op.name: tf.TensorSpec(t.shape, t.dtype) for t in parameters if arrays.has_value(t.dtype)}
        given = _arguments(concrete, self._names, args) if args else {}
        handles = {name: given.pop(name, None) for name in self._names if name not in specs}
        if missing := [name for name, handle in handles.items() if handle is None]:
            raise TargetError(
                f"Cannot generate a variable or dataset for {missing[0]!r}. Pass the arguments."
            )
        ops = [op for body in bodies_of(concrete) for op in body.ops]
        super().__init__(specs, given, ops, optimize)
        self._handles = handles
        passed = [leaf for leaf in tf.nest.flatten(args) if isinstance(leaf, tf.Variable)]
        self._variables = self._named([*_in_order_of_use(concrete), *passed])
        self.origins = {name: id(variable) for name, variable in self._variables.items()}
        self.homes = dict.fromkeys(self._variables, EAGER)
        takes_keywords = bool(graph.structured_input_signature and graph.structured_input_signature[1])
        if not takes_keywords:
            self.origins |= {name: ("argument", position) for position, name in enumerate(self._names)}

    @property
    def program(self) -> _tf.ConcreteFunction:
        return self._concrete

    def _live_variables(self) -> dict[str, tf.Variable]:
        return self._variables

    def _call(self, tensors: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        flat = [tensors[name] if name in tensors else self._handles[name] for name in self._names]
        return call_flat(self._concrete, flat)


def call_flat(concrete: _tf.ConcreteFunction, arguments: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
    """The results of a call that have values, named for their place."""
    leaves = arrays.named_leaves(_tf.call_flat(concrete, arguments, concrete.captured_inputs))
    return {name: leaf for name, leaf in leaves if tf.is_tensor(leaf) and arrays.has_value(leaf.dtype)}


def _in_order_of_use(concrete: _tf.ConcreteFunction) -> list[tf.Variable]:
    """A function's variables. TensorFlow lists them in an order that differs between two instances."""
    positions = {id(handle): position for position, handle in enumerate(concrete.captured_inputs)}
    return sorted(concrete.variables, key=lambda v: positions.get(id(v.handle), len(positions)))


def _arguments(
    concrete: _tf.ConcreteFunction, names: list[str], args: Sequence[Argument]
) -> dict[str, tf.Tensor]:
    """The flat arguments of a call, by name. One dict may also name them itself."""
    if len(args) == 1 and isinstance(args[0], Mapping) and set(args[0]) <= set(names):
        return dict(args[0])
    try:
        return dict(zip(names, _tf.flat_arguments(concrete, tuple(args), {}), strict=True))
    except (TypeError, ValueError) as error:
        # A frozen or loaded function takes its tensors flat, whatever structure it was traced with.
        flat = args if len(args) == len(names) else tf.nest.flatten(args, expand_composites=True)
        if len(flat) == len(names):
            return dict(zip(names, flat, strict=True))
        raise TargetError(f"The function takes {names}, and these arguments do not fit: {error}") from error


@contextlib.contextmanager
def without_grappler() -> Iterator[None]:
    """A context in which functions that are called eagerly run as they are written."""
    was = tf.config.optimizer.get_experimental_options().get("disable_meta_optimizer", False)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": was})
