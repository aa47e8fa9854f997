"""Runs a traced function eagerly, on its own variables, and puts their values back."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.targets.kinds import bodies_of
from metatf.meta.convert.writing import Names
from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.core import Op
from metatf.ops import traits
from metatf.running import arrays
from metatf.running.arrays import Argument, Arrays, Gradients, as_array
from metatf.running.base import Feeds, Runner, changed, reported
from metatf.running.outputs import changes_state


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
        self._before_steps: Arrays | None = None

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
        if any(op.type == "LookupTableFindV2" for op in self.ops):
            for handle, attr in _lookups(self.program):
                with contextlib.suppress(tf.errors.OpError):  # a table that cannot export
                    keys.append(as_array(arrays.exported_keys(handle, attr["Tin"], attr["Tout"])))
        return keys

    def close(self) -> None:
        if self._before_steps:
            self._restore(self._before_steps)
        self._before_steps = None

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

    def _snapshot(self) -> Arrays:
        variables = self._live_variables()
        return {name: as_array(variable) for name, variable in variables.items()} if self._writes else {}

    def _restore(self, saved: Arrays) -> Arrays:
        """Put back the variables that have changed, and return what they had become."""
        variables = self._live_variables()
        updates = changed({name: as_array(variables[name]) for name in saved}, saved)
        for name in updates:
            variables[name].assign(saved[name])
        return updates

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        saved = self._snapshot()
        try:
            yield
        finally:
            self.updates = self._restore(saved)
            self.initial = {name: saved[name] for name in self.updates}


class FunctionRunner(EagerRunner):
    """Runs a `ConcreteFunction`."""

    def __init__(self, concrete: _tf.ConcreteFunction, args: Sequence[Argument], optimize: bool) -> None:
        self._concrete = concrete
        graph = concrete.graph
        parameters = graph.inputs[: len(graph.inputs) - len(concrete.captured_inputs)]
        self._names = [tensor.op.name for tensor in parameters]
        specs = {t.op.name: tf.TensorSpec(t.shape, t.dtype) for t in parameters if arrays.has_value(t.dtype)}
        given = _arguments(concrete, self._names, args) if args else {}
        self._handles = {name: given.pop(name, None) for name in self._names if name not in specs}
        if missing := [name for name, handle in self._handles.items() if handle is None]:
            raise TargetError(
                f"Cannot generate a variable or dataset for {missing[0]!r}. Pass the arguments."
            )
        ops = [op for body in bodies_of(concrete) for op in body.ops]
        super().__init__(specs, given, ops, optimize)
        passed = [leaf for leaf in tf.nest.flatten(args) if isinstance(leaf, tf.Variable)]
        self._variables = self._named([*concrete.variables, *passed])
        self.origins = {name: id(variable) for name, variable in self._variables.items()}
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


def _lookups(concrete: _tf.ConcreteFunction) -> Iterator[tuple[tf.Tensor, Attrs]]:
    """Each captured table that a function or its callees read, with the attrs of the op that reads it."""
    main, *callees = bodies_of(concrete)
    functions = {body.function: body for body in callees}
    captures = zip(reversed(concrete.inputs), reversed(concrete.captured_inputs), strict=False)
    pending = [(main, {inner.op.name: outer for inner, outer in captures})]
    for body, handles in pending:
        for op in body.ops:
            if op.type == "LookupTableFindV2" and op.flat[0].op.name in handles:
                yield handles[op.flat[0].op.name], op.node_def.attr
            elif op.type in traits.CALLS and (callee := functions.get(op.node_def.attr["f"].name)):
                passed = zip(callee.inputs, (tensor.op.name for tensor in op.flat), strict=False)
                pending.append((callee, {own.name: handles[name] for own, name in passed if name in handles}))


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
