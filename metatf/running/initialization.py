"""`Initialization`: where a graph's variables and tables get their first values."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from metatf.errors import LoadError, TargetError
from metatf.graph import TFlowMetaGraph
from metatf.graph.program.state import Readable
from metatf.meta.terms import Op, Value, behind_identities, op_of, postorder
from metatf.running.effects import reaches_outside
from metatf.running.notes import Notes
from metatf.running.outputs import OpFinder


@dataclasses.dataclass
class Initialization:
    """How to bring a graph into the state in which it is meant to run. Ops are keyed by identity."""

    saved: dict[int, Readable] = dataclasses.field(default_factory=dict)
    """A variable's value in the checkpoint."""
    tables: dict[int, tuple[Readable, Readable]] = dataclasses.field(default_factory=dict)
    """A table's keys and values in the checkpoint."""
    initializers: dict[int, Op] = dataclasses.field(default_factory=dict)
    """The assignment that initializes a variable."""
    setup: list[Op] = dataclasses.field(default_factory=list)
    """What to run once the variables are set, such as the ops that fill tables."""
    assets: list[tuple[Value, str]] = dataclasses.field(default_factory=list)
    """The paths to feed while doing so."""

    def with_initializers(self, roots: Sequence[Value]) -> list[Op]:
        """The ops that `roots` need. An initializer comes after those of the variables that it reads."""
        ops = postorder(roots)
        seen = set(map(id, ops))
        pending = [(op, False) for op in reversed(ops)]
        visited: set[int] = set()
        while pending:
            op, is_ready = pending.pop()
            initializer = None if id(op) in self.saved else self.initializers.get(id(op))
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


def initialization_of(graph: TFlowMetaGraph, notes: Notes) -> Initialization:
    """The checkpoint's values, the initializers and the setup of a whole graph."""
    try:
        state, start = graph.state, Initialization()
    except LoadError as error:
        raise TargetError(str(error)) from error
    outside, ops = OpFinder(reaches_outside), graph.by_name
    for name, variable in state.variables.items():
        if variable.value is not None:
            start.saved[id(ops[name])] = variable.value
        for node in (f"{name}/Assign", *variable.nodes):
            op = ops.get(node)
            if op is not None and op.type in ("Assign", "AssignVariableOp") and not outside(op):
                start.initializers[id(op.flat[0].op)] = op
    for restorer in state.restorers:
        if restorer.op.type.startswith("LookupTableImport"):
            table = ops[behind_identities(restorer.op.flat[0]).op.name]
            start.tables[id(table)] = restorer.values[1], restorer.values[2]
    setup = _setup(graph)
    start.setup = [op for op in setup if not outside(op)]
    notes.skip((f"the setup {op.name}" for op in setup if outside(op)), "it writes or restores")
    start.assets = [(ops[name].output(0), file.path) for name, file in state.assets.items()]
    return start


def loader_ops(graph: TFlowMetaGraph) -> list[Op]:
    """What TensorFlow's loaders run: the op that restores the checkpoint, and the setup."""
    restore = graph.shell.saver_def.restore_op_name.split(":")[0]
    return [op_of(graph[restore]), *_setup(graph)] if restore in graph else _setup(graph)


def _setup(graph: TFlowMetaGraph) -> list[Op]:
    declared = [graph.by_name[name] for name in graph.state.initializers]
    return list(filter(None, map(op_of, [*declared, *graph.collections.get("table_initializer", ())])))
