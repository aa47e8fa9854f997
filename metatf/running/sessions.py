"""Runs tensors and whole graphs in a session of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import numpy as np
import tensorflow as tf

from metatf.errors import RunError
from metatf.meta.terms import identity_of, postorder
from metatf.ops import traits
from metatf.running.arrays import Arrays, Gradients, as_array, is_differentiable, weights_for
from metatf.running.effects import changes_state
from metatf.running.feeds import FeedPlan, eager_value
from metatf.running.outputs import Entry, OpFinder
from metatf.running.runner import LookupTable, Run, Runner, reported
from metatf.running.sandbox import Sandbox
from metatf.running.session_builders import SessionBuilder, SessionTable, SessionVariable, variables_among

Key = TypeVar("Key")


class SessionRunner(Runner):
    """Runs each entry in turn, on the session's own variables and tables."""

    def __init__(self, plan: FeedPlan, builder: SessionBuilder, sandbox: Sandbox) -> None:
        super().__init__(plan.specs, plan.given, plan.ops_with_functions(), sandbox)
        self.builder, self._entries = builder, plan.entries
        self.input_keys, self.output_keys = plan.input_keys, plan.output_keys
        self.output_names = [name for entry in self._entries for name in entry.outputs]
        ops = postorder(plan.outputs)
        self._variables = variables_among(ops, list(self.inputs))
        self.variables = list(self._variables)
        for name, op in self._variables.items():
            outer = eager_value(op)
            self.origins[name] = id(op if outer is None else outer)
            if outer is not None:
                self.homes[name] = None
            elif op.obj is not None:
                self.homes[name] = op.obj.graph
        self.origins |= {name: identity_of(t) for entry in self._entries for name, t in entry.inputs.items()}
        self.seeds_random_ops = builder.seeds_random_ops and any(op.type in traits.RANDOM for op in ops)
        self._writes = any(map(OpFinder(changes_state), plan.outputs))
        tables = [op for op in ops if op.type in traits.TABLES and op.outputs[0].dtype == tf.resource]
        self._table_ops = sorted(tables, key=lambda op: op.name or "")
        # Only a new session starts a random op's sequence again, or an iterator's.
        self._restarts = self.seeds_random_ops or any(op.type == "OneShotIterator" for op in ops)
        fed = {id(tensor.op) for entry in self._entries for tensor in entry.inputs.values()}
        optional = (op for op in postorder(plan.outputs, lambda op: id(op) in fed) if id(op) not in fed)
        self.defaults = {op.name: op for op in optional if op.type == "PlaceholderWithDefault"}

    @property
    def program(self) -> tf.Graph:
        return self.builder.graph

    def _outputs(self, run: Run) -> Arrays:
        return self._fetched(self._fetches, run)

    def _step(self) -> None:
        session = self.builder.session
        with reported("run the graph"):
            for fetches, feeds in self._steps:
                session.run(fetches, feeds)

    def _gradients(self, run: Run) -> Gradients:
        return self._fetched(functools.partial(self.builder.added, self._new_gradients), run)

    def variable_values(self, names: Collection[str] | None = None) -> Arrays:
        wanted = [name for name in self._variables if names is None or name in names]
        reads = {name: self.builder.added(SessionVariable, self._variables[name]).read for name in wanted}
        with reported("read the variables"):
            values = self.builder.session.run(reads) if reads else {}
        return {name: as_array(value).copy() for name, value in values.items()}

    def _assign(self, values: Arrays) -> None:
        self.builder.assign(self._variables, values)

    def _tables(self, only_written: bool = False) -> list[LookupTable]:
        ops = [op for op in self._table_ops if not only_written or (self._writes and "Mutable" in op.type)]
        return [self.builder.added(SessionTable, op) for op in ops]

    def close(self) -> None:
        self.builder.close()
        self.__dict__.pop("_steps", None)

    @functools.cached_property
    def _steps(self) -> list[tuple[list[tf.Tensor], dict[tf.Tensor, np.ndarray]]]:
        return [(list(self._fetches(e).values()), self._feed_dict(e, self.feeds)) for e in self._entries]

    def _fetches(self, entry: Entry) -> dict[str, tf.Tensor]:
        return {name: self.builder.get(value) for name, value in entry.outputs.items()}

    def _feed_dict(self, entry: Entry, feeds: Arrays) -> dict[tf.Tensor, np.ndarray]:
        return {self.builder.get(tensor): feeds[name] for name, tensor in entry.inputs.items()}

    def _fetched(
        self, fetches: Callable[[Entry], Mapping[Key, tf.Tensor]], run: Run
    ) -> dict[Key, np.ndarray]:
        if self._restarts:
            self.builder.restart()
        session = self.builder.session
        results: dict[Key, np.ndarray] = {}
        for entry in self._entries:
            wanted = fetches(entry)
            with (
                reported(f"run the signature {entry.name!r}" if entry.name else "run the graph", ValueError),
                self._restoring(run, f"{entry.name}/" if len(self._entries) > 1 else ""),
            ):
                values = session.run(wanted, self._feed_dict(entry, run.feeds))
                results |= {key: as_array(value).copy() for key, value in values.items() if value is not None}
        return results

    def _new_gradients(self, builder: SessionBuilder, entry: Entry) -> dict[tuple[str, str], tf.Tensor]:
        if any(op.type in traits.ENTERS for op in postorder(entry.outputs.values())):
            raise RunError("Cannot differentiate a copy of a version 1 while_loop. Compare values only.")
        sources = {name: builder.get(t) for name, t in entry.inputs.items() if is_differentiable(t.dtype)}
        variables = {name: builder.added(SessionVariable, op) for name, op in self._variables.items()}
        sources |= {name: each.source for name, each in variables.items() if each.value.dtype.is_floating}
        found = {}
        errors = (LookupError, ValueError, TypeError, AttributeError, AssertionError)
        with reported("differentiate the graph", *errors):
            for name, output in self._fetches(entry).items():
                if sources and tf.is_tensor(output) and is_differentiable(output.dtype):
                    gradients = tf.compat.v1.gradients(output, list(sources.values()), weights_for(output))
                    for source, gradient in zip(sources, gradients, strict=True):
                        if gradient is not None:
                            found[name, source] = tf.convert_to_tensor(gradient)
        return found
