"""What `show`, `find` and `variables` list of a model."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from metatf._tables import Table
from metatf._text import Json, counted, listed
from metatf.cli import loading
from metatf.cli.pattern_text import parse_pattern
from metatf.cli.terminal import CommandError, Terminal
from metatf.errors import printable_lines
from metatf.graph import TFlowMetaGraph, find_variables
from metatf.graph.targets import bodies_of
from metatf.meta import TFlowMetaTensorShape
from metatf.meta.terms import Dims, Op, Tensor, Value, constant_value, dims_in, loops, op_of
from metatf.ops import Attr, suggestion
from metatf.printing import TFlowPrinter, tf_dprint
from metatf.printing.nodes import brief
from metatf.printing.tree import shown_type
from metatf.rewriting import Match, find

_MOST_LISTED = 20


class _TensorInfo(NamedTuple):
    """A tensor as the commands list it."""

    name: str
    dtype: str | None = None
    shape: Dims = None

    @classmethod
    def of(cls, name: str, dtype: tf.DType | None, shape: tf.TensorShape | None) -> _TensorInfo:
        return cls(name, getattr(dtype, "name", None), dims_in(tf.TensorShape(shape)))

    @classmethod
    def of_op(cls, op: Op) -> _TensorInfo:
        return cls.of(op.name, op.outputs[0].dtype, op.outputs[0].shape.dims) if op.outputs else cls(op.name)

    @property
    def cells(self) -> tuple[str, str]:
        return (self.dtype, str(TFlowMetaTensorShape(self.shape))) if self.dtype else ("", "")


def all_ops(graph: TFlowMetaGraph) -> list[Op]:
    """The ops of the main graphs and of the functions, less the functions' arguments."""
    bodies = bodies_of(graph)
    arguments = {id(op) for body in bodies if body.has_arguments for op in body.inputs}
    return [op for body in bodies for op in loops.without_markers(body.ops) if id(op) not in arguments]


def overview(terminal: Terminal, graph: TFlowMetaGraph) -> None:
    ops, variable_count = all_ops(graph), len(find_variables(graph))
    counts = sorted(Counter(map(shown_type, ops)).items(), key=lambda item: (-item[1], item[0]))
    unknown = sorted({op.type for op in ops if not op.op_def.schema.known})
    tag_sets = [list(each.tags) for each in (graph, *(graph.bundle.others if graph.bundle else ()))]
    ends, table = interface(graph)
    data: dict[str, Json] = {
        "tags": tag_sets,
        "producer": graph.shell.graph_def.versions.producer,
        "ops": len(ops),
        "functions": sorted(graph.functions),
        "variables": variable_count,
        **ends,
        "op_counts": dict(counts),
        "unknown_ops": unknown,
    }
    sizes = {"op": len(ops), "function": len(graph.functions), "variable": variable_count}
    lines = [", ".join(counted(count, noun) for noun, count in sizes.items())]
    if any(tag_sets):
        lines.append(f"Tags: {'; '.join(','.join(tags) for tags in tag_sets)}")
    if unknown:
        lines.append(f"Not in this TensorFlow: {', '.join(unknown)}")
    terminal.finish(data, printable_lines(lines), table, Table(["op", ">count"], counts))


def interface(graph: TFlowMetaGraph) -> tuple[dict[str, Json], Table]:
    """A model's signatures, inputs and outputs. The table has the last two only if it has no signature."""
    signatures: dict[str, Json] = {}
    rows = []
    for name, signature in graph.signatures.items():
        if name.startswith("__"):  # TensorFlow's internal signatures only name initializers
            continue
        sides: dict[str, dict[str, Json]] = {"inputs": {}, "outputs": {}}
        signatures[name] = sides
        for side, infos in ("input", signature.inputs), ("output", signature.outputs):
            for key, info in sorted(infos.items()):
                dtype = tf.as_dtype(info.dtype) if info.dtype else None
                tensor = _TensorInfo.of(info.name or info.WhichOneof("encoding"), dtype, info.tensor_shape)
                sides[f"{side}s"][key] = tensor._asdict()
                rows.append((name, side, key, *tensor.cells, tensor.name))
    data: dict[str, Json] = {"signatures": signatures}
    end_rows = []
    for side, ops in ("input", graph.inputs), ("output", graph.outputs):
        ends = [(shown_type(op), _TensorInfo.of_op(op)) for op in ops]
        data[f"{side}s"] = [{"name": end.name, "type": kind} | end._asdict() for kind, end in ends]
        end_rows += [(side, end.name, kind, *end.cells) for kind, end in ends[:_MOST_LISTED]]
        if len(ends) > _MOST_LISTED:
            end_rows.append((side, f"and {len(ends) - _MOST_LISTED:,} more; see --json", "", "", ""))
    if signatures:
        return data, Table(["signature", "", "key", "dtype", "shape", "tensor"], rows)
    return data, Table(["", "node", "op", "dtype", "shape"], end_rows)


def tree(
    terminal: Terminal, graph: TFlowMetaGraph, node: str | None, function: str | None, depth: int
) -> None:
    buffer = io.StringIO()
    tf_dprint(_roots(graph, node, function), printer=TFlowPrinter(str, buffer, 0, depth))
    text = buffer.getvalue().strip("\n")
    terminal.finish({"node": node, "function": function, "tree": text.split("\n")}, text)


def _roots(graph: TFlowMetaGraph, node: str | None, function: str | None) -> list[Value]:
    """The roots of the tree: `node`, from the main graph or a function, or else all results of `function`."""
    if function is None and node is not None and node in graph:
        return [graph[node]]
    bodies = {body.function: body for body in bodies_of(graph) if body.function}
    if function is not None and function not in bodies:
        raise CommandError(f"The model has no function {function!r}.{suggestion(function, bodies)}")
    if node is None:
        return list(bodies[str(function)].outputs)
    holders = [function] if function else [f for f in bodies if node.partition(":")[0] in bodies[f].by_name]
    if len(holders) > 1:
        choices = listed(sorted(holders))
        raise CommandError(
            f"{len(holders)} functions have a node {node!r}. Pick one with --function: {choices}"
        )
    return [bodies[holders[0]].lookup(node) if holders else graph[node]]


def matches(terminal: Terminal, graph: TFlowMetaGraph, text: str) -> None:
    pattern = parse_pattern(text, loading.op_types(graph))
    terminal.doing("Searching")
    found = find(graph, pattern)
    nodes = [[str(root.name) for root in match.roots] for match in found]
    bindings = list(map(_bindings, found))
    columns: dict[str, Sequence[str | None]] = {
        "node": [", ".join(names) for names in nodes],
        "op": [shown_type(op_of(match.root)) for match in found],
        "variables": [", ".join(f"{name}={text}" for name, text in bound.items()) for bound in bindings],
        "function": [match.function for match in found],
    }
    data: list[Json] = [
        {"nodes": names, "type": op_type, "function": match.function, "variables": bound}
        for match, names, op_type, bound in zip(found, nodes, columns["op"], bindings, strict=True)
    ]
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    table = Table(list(columns), list(zip(*columns.values(), strict=True)))
    terminal.finish({"matches": data}, table, counted(len(found), "match", "es"))


def _bindings(match: Match) -> dict[str, str]:
    """What each named variable stands for: a tensor's name, or a constant's or attr's value."""

    def text(value: Value | Attr) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, Mapping):
            return f"{{{', '.join(f'{key}: {text(value[key])}' for key in value if key[0] != '_')}}}"
        if isinstance(value, Tensor | Op):
            return value.name or brief(constant_value(value))
        return brief(value)

    names = sorted(variable.token for variable in match if not variable.token.startswith("_"))
    return {name: text(match[name]) for name in names}


def variables(terminal: Terminal, graph: TFlowMetaGraph, node: str | None, trainable: bool | None) -> None:
    found = find_variables(graph, trainable)
    if node is not None:
        reached = {term.name for term in find_variables(graph[node])}
        found = [term for term in found if term.name in reached]
    flags = {name: each.trainable for name, each in graph.state.variables.items()}
    words = {True: "yes", False: "no", None: "not recorded"}
    data, rows, total = [], [], 0
    for op in (term.op for term in found):
        variable = _TensorInfo.of(op.name, op.node_def.attr.get("dtype"), op.node_def.attr.get("shape"))
        size = tf.TensorShape(variable.shape).num_elements()
        data.append(variable._asdict() | {"size": size, "trainable": flags.get(op.name)})
        rows.append((op.name, *variable.cells, size, words[flags.get(op.name)]))
        total += size or 0
    table = Table(["name", "dtype", "shape", ">size", "trainable"], rows)
    terminal.finish(
        {"variables": data}, table, f"{counted(len(rows), 'variable')}, {counted(total, 'value')}"
    )
