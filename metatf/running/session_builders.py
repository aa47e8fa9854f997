"""Builds the `tf.Graph` and the session in which terms run, when they are first needed."""

from __future__ import annotations

import abc
import copy
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf
import tensorflow.compat.v1 as v1
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.versions_pb2 import VersionDef

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph import TFlowMetaGraph
from metatf.meta.convert import Names
from metatf.meta.convert.building import Builder
from metatf.meta.facts import dims_of
from metatf.meta.terms import Op, Value, make_tensor, op_of
from metatf.ops import traits
from metatf.running.arrays import Arrays, Contents, as_array, has_value, sorted_by_key
from metatf.running.feeds import eager_value
from metatf.running.initialization import Initialization
from metatf.running.outputs import OpFinder
from metatf.running.runner import loading
from metatf.running.samples import Style, rng_for

Nodes = TypeVar("Nodes")

_LARGE_MODEL_BYTES, _LARGE_CONSTANT_BYTES = 2**27, 2**20


class SessionVariable:
    """The nodes that read and set one variable."""

    def __init__(self, builder: SessionBuilder, variable: Op) -> None:
        self.source = source = builder.get(make_tensor(variable, 0))
        self.value = v1.placeholder(source.op.get_attr("dtype"))
        if source.dtype == tf.resource:
            self.read = tf.raw_ops.ReadVariableOp(resource=source, dtype=self.value.dtype)
            self.assign = tf.raw_ops.AssignVariableOp(resource=source, value=self.value)
        else:
            self.read, self.assign = source, v1.assign(source, self.value, validate_shape=False).op


class SessionTable:
    """The nodes that read and set the contents of one lookup table."""

    def __init__(self, builder: SessionBuilder, table: Op) -> None:
        self._builder, handle = builder, builder.get(make_tensor(table, 0))
        keys, values = (v1.placeholder(table.node_def.attr[key]) for key in ("key_dtype", "value_dtype"))
        self._export = tf.raw_ops.LookupTableExportV2(
            table_handle=handle, Tkeys=keys.dtype, Tvalues=values.dtype
        )
        self._import = tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)

    def read(self) -> Contents:
        return sorted_by_key(*self._builder.session.run(self._export))

    def write(self, contents: Contents) -> None:
        # A dense table takes over the buffers that it is given, and then writes to them.
        feeds = {tensor: part.copy() for tensor, part in zip(self._import.inputs[1:], contents, strict=True)}
        self._builder.session.run(self._import, feeds)


class SessionBuilder(abc.ABC):
    """Makes a graph and its session, which ignores ops' devices, and uses Grappler only if `optimize`."""

    seeds_random_ops = False

    def __init__(self, optimize: bool) -> None:
        self._optimize = optimize
        self._graph: tf.Graph | None = None
        self._session: v1.Session | None = None
        self._added: dict[int, Any] = {}

    @abc.abstractmethod
    def _new_graph(self) -> tf.Graph: ...

    @abc.abstractmethod
    def _start(self, session: v1.Session) -> None:
        """Give variables and tables their first values."""

    @property
    def graph(self) -> tf.Graph:
        if self._graph is None:
            self._graph = self._new_graph()
        return self._graph

    @property
    def session(self) -> v1.Session:
        if self._session is None:
            self._session = v1.Session(graph=self.graph, config=self._config())
            try:
                self._start(self._session)
            except BaseException:
                self.close()
                raise
        return self._session

    def _config(self) -> v1.ConfigProto:
        config = v1.ConfigProto(allow_soft_placement=True)
        if not self._optimize:
            config.graph_options.rewrite_options.disable_meta_optimizer = True
            config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
            # A call that is not inlined is optimized under its own options, not the session's.
            config.graph_options.optimizer_options.do_function_inlining = True
        return config

    def get(self, value: Value) -> tf.Tensor | tf.Operation:
        """What stands for a term in the graph."""
        with loading(f"find {value.name}"):
            return self.graph.as_graph_element(value.name)

    def added(self, make: Callable[[SessionBuilder, Any], Nodes], subject: object) -> Nodes:
        """The nodes that `make` adds to the graph for a variable, table or entry. It adds them only once."""
        if id(subject) not in self._added:
            with self.graph.as_default(), self.graph.name_scope("metatf/"):
                self._added[id(subject)] = make(self, subject)
        return self._added[id(subject)]

    def assign(self, variables: dict[str, Op], values: Arrays) -> None:
        nodes = {name: self.added(SessionVariable, variables[name]) for name in values}
        # A variable may take over the buffer that it is fed, and then write to it.
        if feeds := {nodes[name].value: value.copy() for name, value in values.items()}:
            self.session.run([each.assign for each in nodes.values()], feeds)

    def restart(self) -> None:
        """End the session, so that the next run starts as the first did."""
        if self._session is not None:
            self._session.close()
        self._session = None

    def close(self) -> None:
        self.restart()
        self._graph, self._added = None, {}


class _InitializingBuilder(SessionBuilder):
    """Seeds random ops, and sets variables and tables without running the graph's saver."""

    seeds_random_ops = True

    def __init__(self, ops: list[Op], start: Initialization, optimize: bool) -> None:
        super().__init__(optimize)
        self._ops, self._initialization = ops, start

    def _seed(self, operations: Sequence[tf.Operation]) -> None:
        for op in operations:
            if op.type in traits.RANDOM and not (op.get_attr("seed") or op.get_attr("seed2")):
                _tf.set_attr(op, "seed", v1.AttrValue(i=1 + zlib.crc32(op.name.encode())))

    def _start(self, session: v1.Session) -> None:
        start, variables = self._initialization, variables_among(self._ops)
        needed = set(map(id, self._ops))
        with loading("initialize the graph"):
            for op in variables.values():  # Adding nodes after a run would copy the graph each time.
                self.added(SessionVariable, op)
            assets = {self.get(tensor): path for tensor, path in start.assets if id(op_of(tensor)) in needed}
            initializers = self._assign_variables(variables, has_assets=bool(assets))
            reads = OpFinder(lambda op_type, _: op_type in traits.VARIABLES)
            if independent := [self.get(op) for op in initializers if not reads(op.flat[1])]:
                session.run(independent, assets)
            # Initializers that read other variables run one at a time, in dependency order.
            dependent = {id(op) for op in initializers if reads(op.flat[1])}
            for op in (*(op for op in self._ops if id(op) in dependent), *start.setup):
                session.run(self.get(op), assets)
            for op in self._ops:
                if id(op) in start.tables:
                    keys, values = start.tables[id(op)]
                    self.added(SessionTable, op).write((keys.read(), values.read()))

    def _assign_variables(self, variables: dict[str, Op], has_assets: bool) -> list[Op]:
        """Set the variables whose values are known or must be made up. Return the others' initializers."""
        needs_feed = OpFinder(lambda op_type, _: op_type == "Placeholder")
        values, initializers = {}, []
        for name, op in variables.items():
            initializer = self._initialization.initializers.get(id(op))
            if id(op) in self._initialization.saved:
                values[name] = self._initialization.saved[id(op)].read()
            elif isinstance(outer := eager_value(op), tf.Variable):
                values[name] = as_array(outer)
            elif initializer is not None and (has_assets or not needs_feed(initializer)):
                initializers.append(initializer)
            else:
                access = self.added(SessionVariable, op)
                shape = tuple(abs(dim.size) for dim in access.source.op.get_attr("shape").dim)
                values[name] = Style().draw(access.value.dtype, shape, rng_for(name))
        self.assign(variables, values)
        return initializers


class CopyBuilder(_InitializingBuilder):
    """Copies just the ops that a run needs. If `lean` or not `optimize`, large weights become variables."""

    def __init__(
        self,
        ops: list[Op],
        start: Initialization,
        versions: VersionDef | None,
        optimize: bool,
        lean: bool = False,
    ) -> None:
        super().__init__(ops, start, optimize)
        self._versions = versions
        self._builder: Builder | None = None
        self._weights = large_constants(ops) if lean or not optimize else []
        self._setters: list[tuple[Op, tf.Tensor, tf.Operation]] = []

    def _new_graph(self) -> tf.Graph:
        self._builder = builder = Builder(tf.Graph(), self._versions)
        with builder.graph.as_default(), loading("run this graph"):
            for op in self._ops:
                if (stand_in := _stand_in(op)) is not None:
                    builder.made[id(op)] = [stand_in]
            for op in self._weights:
                builder.made[id(op)] = [self._in_a_variable(op)]
            builder.build(self._ops)
        self._seed([builder.get(op) for op in self._ops if op.type in traits.RANDOM])
        return builder.graph

    def _in_a_variable(self, constant: Op) -> tf.Tensor:
        dtype, shape = constant.outputs[0].dtype, dims_of(constant.outputs[0])
        name = f"metatf/weight_{len(self._setters)}"
        handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=name, name=name)
        value = v1.placeholder(dtype, name=f"{name}/value")
        setter = tf.raw_ops.AssignVariableOp(resource=handle, value=value, name=f"{name}/set")
        self._setters.append((constant, value, setter))
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype, name=constant.name)

    def _start(self, session: v1.Session) -> None:
        if self._setters:
            feeds = {value: constant.node_def.attr["value"] for constant, value, _ in self._setters}
            session.run([setter for _, _, setter in self._setters], feeds)
        super()._start(session)

    def get(self, value: Value) -> tf.Tensor | tf.Operation:
        assert self.graph is not None and self._builder is not None
        return self._builder.get(value)

    def close(self) -> None:
        super().close()
        self._builder, self._setters = None, []


def large_constants(ops: Sequence[Op]) -> list[Op]:
    """The weights of a large frozen model. A session copies a constant many times, and a variable once."""
    sizes = {
        id(op): op.outputs[0].dtype.size * math.prod(size or 0 for size in dims_of(op.outputs[0]) or ())
        for op in ops
        if op.type == "Const" and op.outputs[0].dtype.is_floating and not op.control_inputs
    }
    large = [op for op in ops if sizes.get(id(op), 0) >= _LARGE_CONSTANT_BYTES]
    return large if sum(sizes.values()) >= _LARGE_MODEL_BYTES else []


def _stand_in(op: Op) -> tf.Tensor | None:
    """What takes the place of an op that cannot be copied as it is."""
    outer = eager_value(op)
    if isinstance(outer, tf.Variable):
        shared_name = f"eager_{id(outer.handle)}"
        return tf.raw_ops.VarHandleOp(
            dtype=outer.dtype, shape=outer.shape, shared_name=shared_name, name="metatf/v"
        )
    if outer is not None:
        if not has_value(outer.dtype):
            raise TargetError("These tensors use an eager table or dataset. Pass their function.")
        return tf.constant(outer.numpy(), name="metatf/captured")
    if op.type == "Placeholder" and op.shapes == (None,) and not op.control_inputs:
        # In an old graph, a scalar placeholder takes any shape. The copy may lack the version that says so.
        return v1.placeholder(op.outputs[0].dtype, name=op.name)
    return None


class ImportBuilder(_InitializingBuilder):
    """Passes a whole stored graph through TensorFlow's importer."""

    def __init__(self, stored: GraphDef | TFlowMetaGraph, ops: list[Op], start: Initialization) -> None:
        super().__init__(ops, start, optimize=False)
        self._stored = stored

    def _new_graph(self) -> tf.Graph:
        with loading("import the graph"):
            if isinstance(self._stored, TFlowMetaGraph):
                graph = self._stored.new_graph()
            else:
                with tf.Graph().as_default() as graph:
                    # The importer fills in default attrs, so it is given a copy.
                    tf.graph_util.import_graph_def(copy.deepcopy(self._stored), name="")
        self._seed(graph.get_operations())
        return graph

    def _config(self) -> v1.ConfigProto:
        config = super()._config()
        config.graph_options.place_pruned_graph = True  # A node that does not run needs no kernel.
        return config


def variables_among(ops: Sequence[Op], taken: Sequence[str] = ()) -> dict[str, Op]:
    """The ops that stand for variables, by names that differ from each other and from `taken`."""
    names, found = Names(taken), {}
    for op in ops:
        if isinstance(outer := eager_value(op), tf.Variable):
            found[names.claim(outer.name.removesuffix(":0"))] = op
        elif op.type in traits.VARIABLES:
            found[names.claim(op.name or op.type)] = op
    return found
