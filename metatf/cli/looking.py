"""The commands that only read: `show`, `find`, `variables`, `draw` and `diff`."""

from __future__ import annotations

import io
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from metatf.cli import sources
from metatf.cli.pattern_text import parse_pattern
from metatf.cli.terminal import CommandError, Session, Table
from metatf.graph import TFlowMetaGraph, find_variables
from metatf.graph.surgery.queries import trainable_flags
from metatf.graph.targets.kinds import adapter_for
from metatf.meta import TFlowMetaTensorShape
from metatf.meta.terms import loops
from metatf.meta.terms.core import Op, Value, op_of
from metatf.ops.library import suggestion
from metatf.printing import TFlowPrinter, diff, draw, tf_dprint
from metatf.printing.sketch import brief
from metatf.printing.text import shown_type
from metatf.rewriting import Match, find

_MOST_LISTED = 20


def all_ops(graph: TFlowMetaGraph) -> list[Op]:
    """The ops of the main graphs and of the functions, less the functions' arguments."""
    bodies = adapter_for(graph).bodies()
    arguments = {id(op) for body in bodies if body.has_arguments for op in body.inputs}
    return [op for body in bodies for op in loops.real(body.ops) if id(op) not in arguments]


def counted(count: int, noun: str, ending: str = "s") -> str:
    return f"{count:,} {noun}{ending * (count != 1)}"


def summary(session: Session, graph: TFlowMetaGraph) -> None:
    ops = all_ops(graph)
    counts = sorted(Counter(map(shown_type, ops)).items(), key=lambda item: (-item[1], item[0]))
    signatures = {
        key: {"inputs": _infos(signature.inputs), "outputs": _infos(signature.outputs)}
        for key, signature in graph.signatures.items()
        if not key.startswith("__")  # TensorFlow's own, which only name the ops that initialise
    }
    ends = {"inputs": list(map(_end, graph.inputs)), "outputs": list(map(_end, graph.outputs))}
    tag_sets = [list(each.tags) for each in (graph, *(graph.bundle.others if graph.bundle else ()))]
    data = {
        "tags": tag_sets,
        "producer": graph.shell.graph_def.versions.producer,
        "ops": len(ops),
        "functions": sorted(graph.functions),
        "variables": len(find_variables(graph)),
        "signatures": signatures,
        **ends,
        "op_counts": dict(counts),
        "unknown_ops": sorted({op.type for op in ops if not op.op_def.schema.known}),
    }
    sizes = {"op": len(ops), "function": len(graph.functions), "variable": data["variables"]}
    lines = [", ".join(counted(count, noun) for noun, count in sizes.items())]
    lines += [f"Tags: {'; '.join(','.join(tags) for tags in tag_sets)}"] * any(tag_sets)
    lines += [f"Not in this TensorFlow: {', '.join(data['unknown_ops'])}"] * bool(data["unknown_ops"])
    table = _signature_table(signatures) if signatures else _ends_table(ends)
    session.show(data, "\n".join(lines), table, Table(["op", ">count"], counts))


def _infos(infos: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {
        key: {
            "name": info.name or info.WhichOneof("encoding"),
            "dtype": tf.as_dtype(info.dtype).name if info.dtype else None,
            "shape": TFlowMetaTensorShape(tf.TensorShape(info.tensor_shape)).dims,
        }
        for key, info in sorted(infos.items())
    }


def _end(op: Op) -> dict[str, Any]:
    tensor = op.outputs[0] if op.outputs else None
    dtype = getattr(getattr(tensor, "dtype", None), "name", None)
    return {"name": op.name, "type": shown_type(op), "dtype": dtype, "shape": tensor and tensor.shape.dims}


def _typed(tensor: Mapping[str, Any]) -> tuple[str, str]:
    return (tensor["dtype"], str(TFlowMetaTensorShape(tensor["shape"]))) if tensor["dtype"] else ("", "")


def _signature_table(signatures: Mapping[str, Any]) -> Table:
    rows = [
        (name, side[:-1], key, *_typed(tensor), tensor["name"])
        for name, signature in signatures.items()
        for side, tensors in signature.items()
        for key, tensor in tensors.items()
    ]
    return Table(["signature", "", "key", "dtype", "shape", "tensor"], rows)


def _ends_table(ends: Mapping[str, list[dict[str, Any]]]) -> Table:
    rows = []
    for side, nodes in ends.items():
        rows += [(side[:-1], node["name"], node["type"], *_typed(node)) for node in nodes[:_MOST_LISTED]]
        if len(nodes) > _MOST_LISTED:
            rows.append((side[:-1], f"and {len(nodes) - _MOST_LISTED:,} more; see --json", "", "", ""))
    return Table(["", "node", "op", "dtype", "shape"], rows)


def tree(session: Session, graph: TFlowMetaGraph, node: str | None, function: str | None, depth: int) -> None:
    buffer = io.StringIO()
    tf_dprint(_roots(graph, node, function), printer=TFlowPrinter(str, buffer, 0, depth))
    text = buffer.getvalue().strip("\n")
    session.show({"node": node, "function": function, "tree": text.split("\n")}, text)


def _roots(graph: TFlowMetaGraph, node: str | None, function: str | None) -> list[Value]:
    """A node of the main graph; else of the given function, or of the only function that has one so named."""
    if function is None and node is not None and node in graph:
        return [graph[node]]
    bodies = {body.function: body for body in adapter_for(graph).bodies() if body.function}
    if function is not None and function not in bodies:
        raise CommandError(f"The model has no function {function!r}.{suggestion(function, bodies)}")
    if node is None:
        return list(bodies[str(function)].outputs)
    holders = [function] if function else [f for f in bodies if node.partition(":")[0] in bodies[f].by_name]
    if len(holders) > 1:
        listed = ", ".join(sorted(holders)[:5]) + ", ..." * (len(holders) > 5)
        raise CommandError(
            f"{len(holders)} functions have a node {node!r}. Pick one with --function: {listed}"
        )
    return [bodies[holders[0]].lookup(node) if holders else graph[node]]


def matches(session: Session, graph: TFlowMetaGraph, text: str) -> None:
    pattern = parse_pattern(text, sources.op_types(graph))
    session.doing("Searching")
    found = list(map(_match, find(graph, pattern)))
    columns = {
        "node": [", ".join(match["nodes"]) for match in found],
        "op": [match["type"] for match in found],
        "variables": [", ".join(f"{k}={v}" for k, v in match["variables"].items()) for match in found],
        "function": [match["function"] or "" for match in found],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    table = Table(list(columns), list(zip(*columns.values(), strict=True)))
    session.show({"matches": found}, table, counted(len(found), "match", "es"))


def _match(match: Match) -> dict[str, Any]:
    named = [variable for variable in match if not str(variable.token).startswith("_")]
    return {
        "nodes": [root.name for root in match.roots],
        "type": shown_type(op_of(match.root)),
        "function": match.function,
        "variables": {v.token: _bound(match, v) for v in sorted(named, key=lambda v: v.token)},
    }


def _bound(match: Match, variable: Any) -> str:
    """A tensor's name, or a constant's or attr's value."""

    def text(value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, Mapping):
            return f"{{{', '.join(f'{key}: {text(value[key])}' for key in value if key[0] != '_')}}}"
        return str(value.name) if op_of(value) is not None else brief(value)

    return text(match[variable])


def variables(session: Session, graph: TFlowMetaGraph, node: str | None, trainable: bool | None) -> None:
    found = find_variables(graph, trainable)
    if node is not None:
        reached = {term.name for term in find_variables(graph[node])}
        found = [term for term in found if term.name in reached]
    flags = trainable_flags(graph)
    listed = [_variable(term.op, flags) for term in found]
    words = {True: "yes", False: "no", None: "not recorded"}
    rows = [
        (v["name"], *_typed(v), "" if v["size"] is None else v["size"], words[v["trainable"]]) for v in listed
    ]
    total = f"{counted(len(listed), 'variable')}, {counted(sum(v['size'] or 0 for v in listed), 'value')}"
    session.show({"variables": listed}, Table(["name", "dtype", "shape", ">size", "trainable"], rows), total)


def _variable(op: Op, flags: Mapping[str, bool]) -> dict[str, Any]:
    attr = op.node_def.attr
    dims = TFlowMetaTensorShape(attr.get("shape")).dims
    return {
        "name": op.name,
        "dtype": getattr(attr.get("dtype"), "name", None),
        "shape": dims,
        "size": None if dims is None or None in dims else math.prod(dims),
        "trainable": flags.get(op.name),
    }


def picture(
    session: Session,
    graph: TFlowMetaGraph,
    node: str | None,
    highlights: Sequence[str],
    max_nodes: int,
    output: str | None,
) -> None:
    target = graph if node is None else graph[node]
    names = {name for body in adapter_for(target).bodies() for name in body.by_name}
    types = sources.op_types(graph)
    marked: list[Any] = []
    for text in highlights:
        scope = text.rstrip("/") + "/"
        is_name = text.partition(":")[0] in names or any(name.startswith(scope) for name in names)
        # An op type goes before the one node that TensorFlow named after it.
        found = [text] if is_name and text not in types else find(target, parse_pattern(text, types))
        if not found:
            session.warn(f"Nothing matches {text!r}.")
        marked += found
    session.doing("Drawing")
    drawn = draw(target, marked, max_nodes=max_nodes)
    if output is None:
        session.show({"source": drawn.source}, drawn.source.rstrip())
    else:
        drawn.save(output)
        session.show({"output": output}, f"Wrote {output}")


def differences(
    session: Session, before: TFlowMetaGraph, after: TFlowMetaGraph, max_nodes: int, output: str | None
) -> None:
    session.doing("Comparing")
    found = diff(before, after, max_nodes=max_nodes)
    data: dict[str, Any] = {
        kind: [
            {"name": c.op.name, "type": shown_type(c.op), "function": c.function, "details": c.details}
            for c in getattr(found, kind)
        ]
        for kind in ("added", "removed", "changed")
    }
    if output is not None:
        found.save(output)
    session.show(data | {"output": output}, str(found), f"Wrote {output}" if output else "")
