"""Runs tensors and whole graphs in a session of their own, on a copy of the ops that they need."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from metatf import _tf
from metatf.errors import MetaReificationError, RunError, TargetError
from metatf.graph.targets.function_defs import StoredFunction
from metatf.meta.convert.building import Builder, is_external
from metatf.meta.convert.functions import definitions_for
from metatf.meta.convert.writing import Names
from metatf.meta.terms.core import Op, make_tensor
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits
from metatf.running import base
from metatf.running.base import Arrays, Gradients, Runner
from metatf.running.feeds import Feeding, eager_value
from metatf.running.outputs import Entry, Search, changes_state, refuse_unknown_ops
from metatf.running.samples import sample
from metatf.running.state import Start

v1 = tf.compat.v1


@dataclasses.dataclass(frozen=True)
class _Variable:
    """What stands for a variable in the copy."""

    source: tf.Tensor
    read: tf.Tensor
    value: tf.Tensor
    assign: tf.Operation


def session_config(optimize: bool) -> Any:
    """Options under which a graph runs on any machine, and as it is written unless `optimize`."""
    config = v1.ConfigProto(allow_soft_placement=True)
    if not optimize:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
        # A call that is not inlined is optimized under its own options, not the session's.
        config.graph_options.optimizer_options.do_function_inlining = True
    return config


class SessionRunner(Runner):
    """Runs each entry in turn. Nothing of the original is touched, so there is nothing to put back."""

    def __init__(self, feeding: Feeding, start: Start, versions: Any, optimize: bool) -> None:
        self._entries = feeding.entries
        self.output_names = [name for entry in self._entries for name in entry.outputs]
        outputs = [value for entry in self._entries for value in entry.outputs.values()]
        refuse_unknown_ops(outputs + start.setup)
        fed = [tensor for entry in self._entries for tensor in entry.inputs.values()]
        ops = _with_initializers([*outputs, *fed, *start.setup], start)
        super().__init__(feeding.specs, feeding.given, ops + _called_ops(ops))
        self._writes = any(map(Search(changes_state), outputs))
        self.program = self.graph = tf.Graph()
        self._builder = Builder(self.graph, versions)
        self._first: Arrays = {}
        self._gradients: dict[int, dict[tuple[str, str], tf.Tensor]] = {}
        known = {id(op): base.as_array(v) for op in ops if isinstance(v := eager_value(op), tf.Variable)}
        known |= {key: values[0] for key, values in start.saved.items()}
        with self.graph.as_default():
            self._build(ops)
            names = Names(self.inputs)
            variables = {names.claim(_name_of(op)): op for op in ops if self._is_variable(op, known)}
            self._variables = {name: self._access(op) for name, op in variables.items()}
        self.variables = list(variables)
        self.origins: dict[str, Any] = {
            name: id(op.source[-1] if is_external(op) else op) for name, op in variables.items()
        }
        self.origins |= {
            name: (id(t.op), t.value_index) for e in self._entries for name, t in e.inputs.items()
        }
        self.seeds_random_ops = any(op.type in traits.RANDOM for op in postorder(outputs))
        self._config = session_config(optimize)
        self._initializer = functools.partial(self._initialize, variables, known, start, ops)
        unsaved = base.listed(name for name, op in variables.items() if id(op) not in known)
        self.notes += [f"With no saved values, these start from initial or random ones: {unsaved}."] * bool(
            unsaved
        )
        self._open()

    def _open(self) -> None:
        self.session = v1.Session(graph=self.graph, config=self._config)
        self._has_drawn = False
        try:
            with base.reported("initialize the graph"):
                self._initializer()
        except BaseException:
            self.close()
            raise

    def __call__(self, feeds: Mapping[str, Any] | None = None) -> Arrays:
        return self._run(self._fetches, self._checked(feeds))

    def step(self) -> None:
        with base.reported("run the graph"):
            for fetches, feeds in self._steps:
                self.session.run(fetches, feeds)

    def gradients(self, feeds: Mapping[str, Any] | None = None) -> Gradients:
        return self._run(self._gradient_fetches, self._checked(feeds))

    def close(self) -> None:
        self.session.close()

    def _build(self, ops: list[Op]) -> None:
        for op in ops:
            outer = eager_value(op)
            if isinstance(outer, tf.Variable):
                handle = tf.raw_ops.VarHandleOp(
                    dtype=outer.dtype,
                    shape=outer.shape,
                    shared_name=f"eager_{id(outer.handle)}",
                    name="metatf/v",
                )
                self._builder.made[id(op)] = [handle]
            elif outer is not None:
                if not base.has_value(outer.dtype):
                    raise TargetError("These tensors use an eager table or dataset. Pass their function.")
                self._builder.made[id(op)] = [tf.constant(outer.numpy(), name="metatf/captured")]
            elif op.type == "Placeholder" and op.shapes == (None,) and not op.control_inputs:
                # An old producer's scalar, which means any shape, even where its version is lost.
                self._builder.made[id(op)] = [v1.placeholder(op.dtypes[0], name=op.name)]  # type: ignore[index]
        try:
            self._builder.build(ops)
        except MetaReificationError as error:
            raise TargetError(f"Cannot run this graph. {error}") from error
        for op in ops:
            if op.type in traits.RANDOM and not (op.node_def.attr["seed"] or op.node_def.attr["seed2"]):
                operation = self._builder.get(op)
                _tf.set_attr(operation, "seed", v1.AttrValue(i=1 + zlib.crc32(operation.name.encode())))

    @staticmethod
    def _is_variable(op: Op, known: Mapping[int, Any]) -> bool:
        return op.type in traits.VARIABLES or (op.type == "Placeholder" and id(op) in known)

    def _access(self, op: Op) -> _Variable:
        source = self._builder.get(make_tensor(op, 0))
        dtype = source.op.get_attr("dtype")
        with self.graph.name_scope("metatf/"):
            value = v1.placeholder(dtype)
            if source.dtype != tf.resource:
                return _Variable(source, source, value, v1.assign(source, value, validate_shape=False).op)
            read = tf.raw_ops.ReadVariableOp(resource=source, dtype=dtype)
            return _Variable(source, read, value, tf.raw_ops.AssignVariableOp(resource=source, value=value))

    def _initialize(
        self, variables: Mapping[str, Op], known: Mapping[int, np.ndarray], start: Start, ops: list[Op]
    ) -> None:
        values = {name: known[id(op)] for name, op in variables.items() if id(op) in known}
        unsaved = {name: op for name, op in variables.items() if id(op) not in known}
        reads = Search(lambda op_type, _: op_type in traits.VARIABLES)
        needs_feed = Search(lambda op_type, _: op_type == "Placeholder")
        assets = {self._builder.get(t): path for t, path in start.assets if id(t.op) in self._builder.made}
        first: list[Op] = []
        later: list[Op] = []
        for name, op in unsaved.items():
            initializer = start.initializers.get(id(op))
            if initializer is None or (needs_feed(initializer) and not assets):
                dims = self._variables[name].source.op.get_attr("shape").dim
                shape, dtype = tuple(abs(dim.size) for dim in dims), self._variables[name].value.dtype
                values[name] = sample(dtype, shape, base.generator(name))
            else:
                (later if reads(initializer.flat[1]) else first).append(initializer)
        self._assign(values)
        position = {id(op): index for index, op in enumerate(ops)}
        # Those that read other variables go one at a time, in the order of their dependencies.
        for group in (first, *([op] for op in sorted(later, key=lambda op: position[id(op)]))):
            if group:
                self.session.run(list(map(self._builder.get, group)), assets)
        for op in start.setup:
            self.session.run(self._builder.get(op), assets)
        for op in ops:
            if len(start.saved.get(id(op), ())) == 2:
                with self.graph.as_default():
                    table, (keys, entries) = self._builder.get(make_tensor(op, 0)), start.saved[id(op)]
                    fill = tf.raw_ops.LookupTableImportV2(table_handle=table, keys=keys, values=entries)
                self.session.run(fill)
        self._first = self._read() if self._writes else {}

    def _read(self) -> Arrays:
        values = self.session.run({name: v.read for name, v in self._variables.items()})
        return {name: base.as_array(value).copy() for name, value in values.items()}

    def _assign(self, values: Arrays) -> None:
        if values:
            # A variable may take over the buffer that it is fed, and then write to it.
            feeds = {self._variables[name].value: value.copy() for name, value in values.items()}
            self.session.run([self._variables[name].assign for name in values], feeds)

    def _fetches(self, entry: Entry) -> dict[str, Any]:
        return {name: self._builder.get(value) for name, value in entry.outputs.items()}

    def _feed_dict(self, entry: Entry, feeds: Arrays) -> dict[tf.Tensor, np.ndarray]:
        return {self._builder.get(tensor): feeds[name] for name, tensor in entry.inputs.items()}

    def _run(self, fetches: Callable[[Entry], Mapping[Any, Any]], feeds: Arrays) -> dict[Any, np.ndarray]:
        if self._has_drawn:  # only a new session starts a random op's sequence again
            self.close()
            self._open()
        results: dict[Any, np.ndarray] = {}
        self.updates, self._has_drawn = {}, self.seeds_random_ops
        for entry in self._entries:
            wanted = fetches(entry)
            try:
                with base.reported(f"run the signature {entry.name!r}" if entry.name else "run the graph"):
                    values = self.session.run(wanted, self._feed_dict(entry, feeds))
                results |= {key: base.as_array(v).copy() for key, v in values.items() if v is not None}
            finally:
                self._put_back(f"{entry.name}/" if len(self._entries) > 1 else "")
        return results

    def _put_back(self, prefix: str) -> None:
        now = self._read() if self._first else {}
        changed = [name for name, value in now.items() if not base.identical(value, self._first[name])]
        self.updates |= {prefix + name: now[name] for name in changed}
        self._assign({name: self._first[name] for name in changed})

    @functools.cached_property
    def _steps(self) -> list[tuple[Any, Any]]:
        return [(list(self._fetches(e).values()), self._feed_dict(e, self.feeds)) for e in self._entries]

    def _gradient_fetches(self, entry: Entry) -> dict[tuple[str, str], tf.Tensor]:
        if id(entry) in self._gradients:
            return self._gradients[id(entry)]
        inputs = {name: self._builder.get(tensor) for name, tensor in entry.inputs.items()}
        sources = {name: tensor for name, tensor in inputs.items() if base.is_differentiable(tensor.dtype)}
        sources |= {name: v.source for name, v in self._variables.items() if v.value.dtype.is_floating}
        if any(op.type in traits.ENTERS for op in postorder(entry.outputs.values())):
            raise RunError("Cannot differentiate a copy of a version 1 while_loop. Compare values only.")
        found = {}
        errors = (LookupError, ValueError, TypeError, AttributeError, AssertionError)
        with self.graph.as_default(), base.reported("differentiate the graph", *errors):
            for name, output in self._fetches(entry).items():
                if sources and tf.is_tensor(output) and base.is_differentiable(output.dtype):
                    gradients = v1.gradients(output, list(sources.values()), base.weights_for(output))
                    for source, gradient in zip(sources, gradients, strict=True):
                        if gradient is not None:
                            found[name, source] = tf.convert_to_tensor(gradient)
        self._gradients[id(entry)] = found
        return found


def _with_initializers(roots: Sequence[Any], start: Start) -> list[Op]:
    """The ops that `roots` need. Each variable's initializer comes after those of the variables it reads."""
    ops = postorder(roots)
    seen = set(map(id, ops))
    pending = [(op, False) for op in reversed(ops)]
    visited: set[int] = set()
    while pending:
        op, is_ready = pending.pop()
        initializer = None if id(op) in start.saved else start.initializers.get(id(op))
        if initializer is None:
            continue
        if is_ready:
            new = postorder([initializer], lambda op: id(op) in seen)
            seen.update(map(id, new))
            ops += new
        elif id(op) not in visited:
            visited.add(id(op))
            pending += [(op, True), *((dep, False) for dep in postorder([initializer.flat[1]]))]
    return ops


def _called_ops(ops: list[Op]) -> list[Op]:
    """The ops in the functions that `ops` call."""
    library = definitions_for(ops, {})
    bodies = [StoredFunction(function, library, ()).body for function in library.values()]
    return [op for body in bodies if body is not None for op in body.ops]


def _name_of(op: Op) -> str:
    outer = eager_value(op)
    return outer.name.removesuffix(":0") if isinstance(outer, tf.Variable) else op.name or op.type
