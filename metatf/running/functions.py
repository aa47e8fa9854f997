"""Runs a traced function eagerly, on its own variables, and puts them and its tables back."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import tensorflow as tf

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.targets import bodies_of
from metatf.graph.targets.live_state import captures_of, handle_of
from metatf.meta.convert import Names
from metatf.meta.terms import Op
from metatf.running import arrays, resources
from metatf.running.arrays import Argument, Arrays, Gradients, as_array
from metatf.running.containment import contained
from metatf.running.effects import changes_state, refuse, unwatched_effects
from metatf.running.runner import Feeds, Run, Runner, reported
from metatf.running.sandbox import Sandbox
from metatf.running.sizes import Specs


class EagerRunner(Runner):
    """Runs something that is called with eager tensors."""

    def __init__(self, inputs: Specs, given: Feeds, ops: list[Op], optimize: bool, sandbox: Sandbox) -> None:
        if not tf.executing_eagerly():
            raise TargetError("A function can only be run in eager mode. Leave the graph's context first.")
        super().__init__(inputs, given, ops, sandbox)
        self._optimize = optimize
        self._writes = any(
            changes_state(op.type, op.node_def.attr.get) or not op.op_def.schema.known for op in ops
        )
        self._after_steps: contextlib.ExitStack | None = None
        """Undoes what `step` has changed."""
        self._handles: dict[str, tf.Tensor] = {}
        """The arguments that are resources, by name."""

    @property
    def _running(self) -> _tf.ConcreteFunction:
        """The function that is called, which may be a contained copy of `program`."""
        return self.program

    @abc.abstractmethod
    def _call(self, tensors: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """The results that have values, by name."""

    @abc.abstractmethod
    def _live_variables(self) -> dict[str, tf.Variable]: ...

    def _outputs(self, run: Run) -> Arrays:
        tensors = self._tensors(run.feeds)
        with self._restoring(run), self._options(), reported("run the function"):
            return {name: as_array(value) for name, value in self._call(tensors).items()}

    def _step(self) -> None:
        tensors = self._own_tensors
        if self._after_steps is None:
            self._after_steps = contextlib.ExitStack()
            self._after_steps.enter_context(self._restoring(Run(self.feeds)))
        with self._options(), reported("run the function"):
            self._call(tensors)

    def _gradients(self, run: Run) -> Gradients:
        tensors = self._tensors(run.feeds)
        trainable = {name: each for name, each in self._live_variables().items() if each.trainable}
        sources = {k: v for k, v in (tensors | trainable).items() if arrays.is_differentiable(v.dtype)}
        found = {}
        with (
            self._restoring(run),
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

    def variable_values(self, names: Collection[str] | None = None) -> Arrays:
        variables = self._live_variables().items()
        return {name: as_array(variable) for name, variable in variables if names is None or name in names}

    def _assign(self, values: Arrays) -> None:
        variables = self._live_variables()
        for name, value in values.items():
            variables[name].assign(value.copy())  # A variable may take over the buffer, and write to it.

    def _tables(self, only_written: bool = False) -> list[resources.LiveTable]:
        tables = {id(table.handle): table for table in self._resource_writes[0]}
        if not only_written and any(op.type == "LookupTableFindV2" for op in self.ops):
            for op, handle, _ in self._resource_uses():
                if op.type == "LookupTableFindV2" and handle is not None:
                    attr = op.node_def.attr
                    tables[id(handle)] = resources.LiveTable(handle, attr["Tin"], attr["Tout"])
        return list(tables.values())

    def close(self) -> None:
        if self._after_steps is not None:
            self._after_steps.close()
        self._after_steps = None
        self.__dict__.pop("_resource_writes", None)

    def _resource_uses(self) -> list[resources.ResourceUse]:
        handles = _of_dtype(tf.resource, self._handles | captures_of(self._running))
        return list(resources.uses_of_resources(bodies_of(self._running), handles))

    @functools.cached_property
    def _resource_writes(self) -> tuple[list[resources.LiveTable], list[str]]:
        return resources.written(self._resource_uses() if unwatched_effects(self.ops) else [])

    def _named(
        self, concrete: _tf.ConcreteFunction, passed: Iterable[tf.Variable] = ()
    ) -> dict[str, tf.Variable]:
        """A function's variables, by names that differ from each other and from the inputs'."""
        distinct = {id(variable): variable for variable in (*_in_order_of_use(concrete), *passed)}
        listed = {id(handle_of(variable)) for variable in distinct.values()}
        for handle in _of_dtype(tf.resource, captures_of(concrete)).values():
            if id(handle) not in listed and (held := _tf.variable_type(handle)) is not None:
                distinct[id(handle)] = resources.UnlistedVariable(handle, held[0])
        names = Names(self.inputs)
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


class FunctionRunner(EagerRunner):
    """Runs `copy`, which is `concrete` or an edit of it, on the inputs and variables of `concrete`."""

    is_function = True

    def __init__(
        self,
        concrete: _tf.ConcreteFunction,
        copy: _tf.ConcreteFunction,
        args: Sequence[Argument],
        optimize: bool,
        sandbox: Sandbox,
    ) -> None:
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
        live = handles | captures_of(concrete)
        self._copy = contained(copy, sandbox, _of_dtype(tf.resource, live))
        ops = [op for body in bodies_of(self._copy) for op in body.ops]
        super().__init__(specs, given, ops, optimize, sandbox)
        self._handles = handles
        if sandbox.cuts:
            refuse(self._resource_writes[1])
            if any("Dataset" in op.type or "Iterator" in op.type for op in ops):
                for dataset in _of_dtype(tf.variant, live).values():
                    refuse(resources.traces_of_reading(dataset))
        passed = [leaf for leaf in tf.nest.flatten(args) if isinstance(leaf, tf.Variable)]
        self._variables = self._named(concrete, passed)
        for name, variable in self._variables.items():
            is_unlisted = isinstance(variable, resources.UnlistedVariable)
            self.origins[name] = id(variable.handle if is_unlisted else variable)
        self.homes = dict.fromkeys(self._variables)
        takes_keywords = bool(graph.structured_input_signature and graph.structured_input_signature[1])
        if not takes_keywords:
            self.origins |= {name: ("argument", position) for position, name in enumerate(self._names)}

    @property
    def program(self) -> _tf.ConcreteFunction:
        return self._concrete

    @property
    def _running(self) -> _tf.ConcreteFunction:
        return self._copy

    def _live_variables(self) -> dict[str, tf.Variable]:
        return self._variables

    def _call(self, tensors: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        flat = [tensors[name] if name in tensors else self._handles[name] for name in self._names]
        return call_flat(self._copy, flat)


def call_flat(concrete: _tf.ConcreteFunction, arguments: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
    """The results of a call that have values, named for their place."""
    leaves = arrays.named_leaves(_tf.call_flat(concrete, arguments, concrete.captured_inputs))
    return {name: leaf for name, leaf in leaves if tf.is_tensor(leaf) and arrays.has_value(leaf.dtype)}


def _of_dtype(dtype: tf.DType, tensors: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor.dtype == dtype}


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
