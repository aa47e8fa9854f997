"""The one renderer of tables, as text and as HTML. Whatever a cell holds is shown as plain text."""

from __future__ import annotations

import dataclasses
import html
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from rich.cells import cell_len

from metatf.errors import printable, printable_lines

Cell: TypeAlias = str | int | None
_Row = TypeVar("_Row")

_BAR_PIXELS = 160
_BAR_COLOURS = ("#a7b0ba", "#3b82c4")
"""For before and after. A single bar has the last."""


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows under headings. A heading that starts with `>` aligns its column to the right."""

    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    total: Sequence[Cell] = ()
    notes: Sequence[str] = ()
    """Lines to print under the table."""
    bars: Sequence[Sequence[float]] = ()
    """For each row, the lengths of its one or two bars. Only HTML shows them."""

    def __str__(self) -> str:
        rows = self._texts()
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

        def padded(text: str, width: int, heading: str) -> str:
            padding = " " * (width - cell_len(text))
            return padding + text if heading.startswith(">") else text + padding

        lines = ["  ".join(map(padded, row, widths, self.headings)).rstrip() for row in rows]
        return printable_lines([*lines, *self.notes])

    def html(self) -> str:
        longest = max(itertools.chain(*self.bars), default=0) or 1
        sides = ["right" if heading.startswith(">") else "left" for heading in self.headings]

        def line(texts: Sequence[str], bars: Sequence[float] = (), tag: str = "td") -> str:
            drawn = "".join(
                f'<div style="width:{bar / longest * _BAR_PIXELS:.1f}px;height:{12 // len(bars)}px;'
                f'background:{colour}"></div>'
                for bar, colour in zip(bars, _BAR_COLOURS[-len(bars) :], strict=False)
            )
            cells = (
                f'<{tag} style="text-align:{side};padding:2px 8px;white-space:nowrap">{content}</{tag}>'
                for content, side in zip([*map(html.escape, texts), drawn], [*sides, "left"], strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        head, *rows = self._texts()
        foot = line(rows.pop(), tag="th") if self.total else ""
        body = "".join(map(line, rows, self.bars or itertools.repeat(())))
        notes = (f'<div style="font-size:smaller">{html.escape(printable(n))}</div>' for n in self.notes)
        return (
            f'<table style="font-variant-numeric:tabular-nums"><thead>{line(head, tag="th")}</thead>'
            f"<tbody>{body}</tbody><tfoot>{foot}</tfoot></table>{''.join(notes)}"
        )

    def _texts(self) -> list[list[str]]:
        """The text of each cell, with the headings first and any total last."""
        rows = [[heading.removeprefix(">") for heading in self.headings], *self.rows, self.total]
        return [[f"{c:,}" if isinstance(c, int) else printable(c or "") for c in row] for row in rows if row]


class Tabular:
    """A base for results that print as a table, in a terminal and in a notebook."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self._table())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))  # IPython would print a subclass of `list` as a list

    def _repr_html_(self) -> str:
        return self._table().html()


class Rows(Tabular, list[_Row]):
    """A list that prints as the table that `tabulate` makes of it."""

    def __init__(self, rows: Iterable[_Row], tabulate: Callable[[Sequence[_Row]], Table]) -> None:
        super().__init__(rows)
        self._tabulate = tabulate

    def _table(self) -> Table:
        return self._tabulate(self)
