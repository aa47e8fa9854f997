"""`Picture`: boxes and edges as DOT, and the `dot` program that lays them out."""

from __future__ import annotations

import html
import os
from collections import Counter
from collections.abc import Sequence

import graphviz

from metatf.errors import SaveError, TargetError, printable
from metatf.graph.files.atomic import replacing
from metatf.ops import traits
from metatf.ops.families import Contraction, Convolution, Family, ShapeReader, TransposedConvolution
from metatf.printing.folding import Box, common_prefix, fold
from metatf.printing.nodes import OpNode

MAX_NODES = 40
"""How many boxes a picture has at most, unless its caller says otherwise."""

_RENDERED = (".svg", ".png", ".pdf")
_SOURCE = (".dot", ".gv")
_NO_DOT = (
    "Graphviz's `dot` program is not installed. Install it with `apt install graphviz`, "
    "`brew install graphviz` or `conda install graphviz`, or save the picture as .dot."
)
_FONT = "Helvetica"
COLOURS = {
    "highlighted": ("#ffe27a", "#a37b00"),
    "added": ("#d3f2d9", "#1a7f37"),
    "removed": ("#ffdcd9", "#cf222e"),
    "changed": ("#ffe9b8", "#a36500"),
}
_EDGE_STYLES = {"data": "solid", "loop": "solid", "control": "dashed", "call": "dotted"}
_HEAVY = Contraction.types | Convolution.types | TransposedConvolution.types
_TRIVIAL = Family.where(keeps_order=True) | ShapeReader.types | {"Cast", "Const", "NoOp", "Placeholder"}
_LONGEST_LINE = 60
_DEEPEST_SCOPE = 8
"""Scopes nest no deeper than this in a picture. The rest of a name goes in its box."""


class Picture:
    """A drawing of a graph. A notebook shows it inline."""

    def __init__(self, source: str) -> None:
        self.source = source
        """The picture in the DOT language."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture as `.svg`, `.png` or `.pdf`, which need the `dot` program, or as `.dot`.

        Raises:
            SaveError: with the path and the cause. What was there is unchanged.
        """
        path = os.fspath(path)
        ending = os.path.splitext(path)[1].lower()
        try:
            if ending not in _RENDERED + _SOURCE:
                raise SaveError(f"the ending is not {', '.join(_RENDERED + _SOURCE)}.")
            data = self.source.encode() if ending in _SOURCE else self._rendered(ending[1:])
            with replacing(path) as new:
                new.write_bytes(data)
        except (OSError, SaveError) as error:
            raise SaveError(f"Cannot save to {path}: {getattr(error, 'strerror', None) or error}") from error

    def _rendered(self, file_format: str) -> bytes:
        try:
            return graphviz.Source(self.source).pipe(format=file_format, quiet=True)
        except graphviz.ExecutableNotFound as error:
            raise SaveError(_NO_DOT) from error
        except graphviz.CalledProcessError as error:
            reason = " ".join((error.stderr or b"").decode(errors="replace").split())[:200]
            raise SaveError(f"`dot` failed ({reason}). Draw fewer nodes.") from error

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        try:
            return {"image/svg+xml": self._rendered("svg").decode()}
        except SaveError as error:
            return {"text/plain": f"{error}\n\n{self.source}"}


def picture_of(nodes: Sequence[OpNode], max_nodes: int, caption: str = "") -> Picture:
    """The picture of `nodes`, which come inputs first."""
    dot = blank_picture(caption, max_nodes)
    boxes = fold(nodes, max_nodes)
    _add_boxes(dot, list(enumerate(boxes)), 0)
    _add_edges(dot, boxes)
    return Picture(dot.source)


def blank_picture(caption: str, max_nodes: int) -> graphviz.Digraph:
    if max_nodes < 1:
        raise TargetError(f"A picture needs room for one node at least, not max_nodes={max_nodes}.")
    dot = graphviz.Digraph(
        graph_attr={"fontname": _FONT, "fontsize": "11", "ranksep": "0.3", "newrank": "true"},
        node_attr={"fontname": _FONT, "fontsize": "11", "shape": "box", "margin": "0.12,0.04"},
        edge_attr={"fontname": _FONT, "fontsize": "9", "arrowsize": "0.7", "color": "#57606a"},
    )
    dot.attr(label=label(caption, []) if caption else "", labelloc="t")
    return dot


def _add_boxes(dot: graphviz.Digraph, boxes: list[tuple[int, Box]], depth: int, level: int = 0) -> None:
    """Add boxes whose first `depth` scopes are already drawn, with a frame around those that share more."""
    frames: dict[str | int, list[tuple[int, Box]]] = {}
    for number, box in boxes:
        is_deeper = len(box.scope) > depth and level < _DEEPEST_SCOPE
        frames.setdefault(box.scope[depth] if is_deeper else number, []).append((number, box))
    for members in frames.values():
        number, box = members[0]
        if len(members) == 1:
            dot.node(f"n{number}", **_box_attributes(box, depth))
            continue
        shared = common_prefix([box.scope for _, box in members])
        with dot.subgraph(name=f"cluster_{number}_{level}") as frame:
            title = _escaped("/".join(shared[depth:]))
            frame.attr(label=f"<{title}>", labeljust="l", style="rounded", color="#afb8c1")
            _add_boxes(frame, members, len(shared), level + 1)


def _box_attributes(box: Box, depth: int) -> dict[str, str]:
    """A box's attributes in DOT."""
    main_nodes, nodes = box.main_nodes, box.nodes
    names = ["/".join((*box.scope[depth:], name)) for name in box.names()]
    marks = Counter(node.mark for node in nodes if node.mark)
    if len(main_nodes) == 1:
        (node,) = main_nodes
        text = label(node.title, ["" if names[0] == node.title else names[0], node.detail(), *node.notes])
        fill = "#ddecff" if node.op.type in traits.INPUTS and not node.is_weight else "white"
        look = {"style": "filled,rounded,dashed" if node.mark == "removed" else "filled,rounded"}
    else:
        counted = Counter(node.title for node in main_nodes)
        types = sorted(counted, key=lambda name: (_importance(name), -counted[name]))
        contents = ", ".join(f"{counted[name]} {name}" for name in types[:4]) + (", ..." if types[4:] else "")
        counts = ", ".join([f"{len(nodes):,} ops", *(f"{count:,} {mark}" for mark, count in marks.items())])
        last = f"to {names[1]}" if len(names) > 1 and names[1] else ""
        text = label(names[0] or "ops", [last, counts, contents, main_nodes[-1].detail()])
        fill, look = "#eef1f4", {"style": "filled", "shape": "box3d", "margin": "0.14,0.09"}
    line = "#57606a"
    if marks:
        fill, line = COLOURS["changed" if len(marks) > 1 else next(iter(marks))]
    return look | {"label": text, "fillcolor": fill, "color": line}


def _importance(op_type: str) -> int:
    """The rank of an op type in a folded box: products first, and copies, casts and constants last."""
    return 0 if op_type in _HEAVY else 2 if op_type in _TRIVIAL else 1


def _add_edges(dot: graphviz.Digraph, boxes: list[Box]) -> None:
    number_of = {node: number for number, box in enumerate(boxes) for node in box.nodes}
    alone = {main_nodes[0] for box in boxes if len(main_nodes := box.main_nodes) == 1}
    edges: dict[tuple[int, int, str, int, str | None], None] = {}
    for node, target in number_of.items():
        for source, kind, output, mark in node.edges:
            # A traced model orders each variable read by a control edge, which would bury a folded picture.
            is_clutter = kind == "control" and not mark and not (source in alone and node in alone)
            if number_of[source] != target and not is_clutter:
                edges[number_of[source], target, kind, output if source in alone else 0, mark] = None
    for start, end, kind, output, mark in sorted(edges, key=lambda edge: edge[:2]):
        dot.edge(
            f"n{start}",
            f"n{end}",
            label=f" :{output}" if output else None,
            style=_EDGE_STYLES[kind],
            color=mark and COLOURS[mark][1],
            constraint="false" if kind == "loop" else None,
        )


def label(title: str, lines: list[str]) -> str:
    """A title in bold over some small lines, as DOT's HTML."""
    cells = [f'<FONT POINT-SIZE="9">{_escaped(line)}</FONT>' for line in lines if line]
    if title or not cells:
        cells.insert(0, f"<B>{_escaped(title)}</B>")
    rows = "".join(f"<TR><TD>{cell}</TD></TR>" for cell in cells)
    return f'<<TABLE BORDER="0" CELLPADDING="1" CELLSPACING="0">{rows}</TABLE>>'


def _escaped(text: str) -> str:
    """`text` for an HTML label. Backslashes are doubled, since `dot` expands escapes there too."""
    text = printable(text)
    if len(text) > _LONGEST_LINE:
        text = f"{text[: _LONGEST_LINE // 3]}...{text[-_LONGEST_LINE * 2 // 3 :]}"
    return html.escape(text).replace("\\", "\\\\") or " "
