"""Runs a traced function eagerly, on its own variables, and puts their values back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.targets.adapters import ConcreteAdapter
from metatf.meta.convert.writing import Names
from metatf.running import base
from metatf.running.base import Arrays, Gradients, Runner


class FunctionRunner(Runner):
    """Runs a `ConcreteFunction`."""

    def __init__(self, concrete: _tf.ConcreteFunction, args: Sequence[Any], optimize: bool) -> None:
        if not tf.executing_eagerly():
            raise TargetError("A function can only be run in eager mode. Leave the graph's context first.")
        self.program = self.concrete = concrete
        self._optimize = optimize
        graph = concrete.graph
        parameters = graph.inputs[: len(graph.inputs) - len(concrete.captured_inputs)]
        self._names = [tensor.op.name for tensor in parameters]
        specs = {t.op.name: tf.TensorSpec(t.shape, t.dtype) for t in parameters if base.has_value(t.dtype)}
        given = _arguments(concrete, self._names, args) if args else {}
        self._handles = {name: given.pop(name, None) for name in self._names if name not in specs}
        missing = [name for name, handle in self._handles.items() if handle is None]
        if missing:
            raise TargetError(
                f"Cannot generate a variable or dataset for {missing[0]!r}. Pass the arguments."
            )
        ops = [op for body in ConcreteAdapter(concrete).bodies() for op in body.ops]
        super().__init__(specs, given, ops)
        passed = [leaf for leaf in tf.nest.flatten(args) if isinstance(leaf, tf.Variable)]
        variables, names = {id(v): v for v in (*concrete.variables, *passed)}, Names(specs)
        self._variables = {names.claim(v.name.removesuffix(":0")): v for v in variables.values()}
        self.variables = list(self._variables)
        self.origins = {name: id(variable) for name, variable in self._variables.items()}
        if not (graph.structured_input_signature or ((), {}))[1]:
            self.origins |= {name: ("argument", position) for position, name in enumerate(self._names)}
        self._writes = any(op.op_def.schema.has_effect for op in ops)
        self._before_steps: Arrays | None = None

    def __call__(self, feeds: Mapping[str, Any] | None = None) -> Arrays:
        tensors = self._tensors(self._checked(feeds))
        with self._restoring(), self._options(), base.reported("run the function"):
            return {name: base.as_array(value) for name, value in self._call(tensors).items()}

    def step(self) -> None:
        arguments = self._own_arguments
        if self._before_steps is None:
            self._before_steps = self._snapshot()
        with self._options(), base.reported("run the function"):
            _tf.call_flat(self.concrete, arguments, self.concrete.captured_inputs)

    def gradients(self, feeds: Mapping[str, Any] | None = None) -> Gradients:
        tensors = self._tensors(self._checked(feeds))
        trainable = {name: v for name, v in self._variables.items() if v.trainable}
        sources = {k: v for k, v in (tensors | trainable).items() if base.is_differentiable(v.dtype)}
        found = {}
        with self._restoring(), self._options(), base.reported("differentiate the function", LookupError):
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(sources)
                outputs = self._call(tensors)
            for name, output in outputs.items():
                if base.is_differentiable(output.dtype):
                    for source, value in tape.gradient(output, sources, base.weights_for(output)).items():
                        if value is not None:
                            found[name, source] = base.as_array(tf.convert_to_tensor(value))
        return found

    def close(self) -> None:
        self._restore(self._before_steps or {})
        self._before_steps = None

    @functools.cached_property
    def _own_arguments(self) -> list[Any]:
        return self._flat(self._tensors(self.feeds))

    def _tensors(self, feeds: Arrays) -> dict[str, tf.Tensor]:
        return {name: tf.constant(value, self.inputs[name].dtype) for name, value in feeds.items()}

    def _flat(self, tensors: Mapping[str, tf.Tensor]) -> list[Any]:
        return [tensors[name] if name in tensors else self._handles[name] for name in self._names]

    def _call(self, tensors: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        results = _tf.call_flat(self.concrete, self._flat(tensors), self.concrete.captured_inputs)
        leaves = base.named_leaves(results)
        return {name: leaf for name, leaf in leaves if tf.is_tensor(leaf) and base.has_value(leaf.dtype)}

    def _options(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._optimize else without_grappler()

    def _snapshot(self) -> Arrays:
        return {name: base.as_array(v) for name, v in self._variables.items()} if self._writes else {}

    def _restore(self, saved: Arrays) -> Arrays:
        """Put back the variables that have changed, and return what they had become."""
        now = {name: base.as_array(self._variables[name]) for name in saved}
        changed = {name: value for name, value in now.items() if not base.identical(value, saved[name])}
        for name in changed:
            self._variables[name].assign(saved[name])
        return changed

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        saved = self._snapshot()
        try:
            yield
        finally:
            self.updates = self._restore(saved)


def _arguments(concrete: _tf.ConcreteFunction, names: list[str], args: Sequence[Any]) -> dict[str, Any]:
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
