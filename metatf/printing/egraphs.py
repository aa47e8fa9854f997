"""Draws an e-graph from its `egraph-serialize` text: a frame for each class, around its equal forms."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection
from typing import Protocol, runtime_checkable

from metatf.printing.picture import COLOURS, Picture, blank_picture, label


@runtime_checkable
class SerializableEGraph(Protocol):
    """An `EGraph`, which is defined in a higher layer. `saturate` tells it from a Keras model."""

    def to_json(self) -> str: ...

    def saturate(self) -> object: ...


def picture_of_egraph(text: str, highlighted: Collection[str], max_nodes: int) -> Picture:
    """A picture of at most `max_nodes` forms, nearest to the results first. `highlighted` holds op types."""
    egraph = json.loads(text)
    nodes, class_data = egraph["nodes"], egraph.get("class_data", {})
    class_of = {name: node["eclass"] for name, node in nodes.items()}
    forms: dict[str, list[str]] = {}
    for name in sorted(nodes, key=lambda name: nodes[name].get("cost", 0)):
        forms.setdefault(class_of[name], []).append(name)

    # Classes take turns, so that one with many forms leaves room for its operands.
    queue = [(eclass, 0) for eclass in dict.fromkeys(egraph.get("root_eclasses") or forms)]
    reached = {eclass for eclass, _ in queue}
    shown: list[str] = []
    for eclass, position in queue:
        if len(shown) >= max_nodes:
            break
        shown.append(forms[eclass][position])
        operands = dict.fromkeys(class_of[child] for child in nodes[shown[-1]]["children"])
        queue += [(operand, 0) for operand in operands if operand not in reached]
        reached.update(operands)
        if position + 1 < len(forms[eclass]):
            queue.append((eclass, position + 1))

    left_out = f", of which {len(shown):,} are shown" if len(shown) < len(nodes) else ""
    dot = blank_picture(f"{len(forms):,} classes, {len(nodes):,} forms{left_out}", max_nodes)
    dot.attr(compound="true", ranksep="0.5")
    box_of = {name: f"n{number}" for number, name in enumerate(shown)}
    counts = Counter(class_of[name] for name in shown)
    for eclass, count in counts.items():
        hidden = len(forms[eclass]) - count
        lines = [class_data.get(eclass, {}).get("type", ""), f"{hidden:,} more" if hidden else ""]
        with dot.subgraph(name=f"cluster_{box_of[forms[eclass][0]]}") as frame:
            frame.attr(label=label("", lines), labeljust="l", style="rounded,dashed", color="#8c959f")
            for name in forms[eclass][:count]:
                op = nodes[name]["op"]
                fill = COLOURS["highlighted"][0] if op.lower() in map(str.lower, highlighted) else "white"
                frame.node(box_of[name], label(op, []), style="filled,rounded", fillcolor=fill)
    for name in shown:
        children = nodes[name]["children"]
        for position, operand in enumerate(class_of[child] for child in children):
            if operand in counts:
                first = box_of[forms[operand][0]]
                dot.edge(
                    first,
                    box_of[name],
                    ltail=None if operand == class_of[name] else f"cluster_{first}",
                    headlabel=str(position) if len(children) > 1 else None,
                )
    return Picture(dot.source)
