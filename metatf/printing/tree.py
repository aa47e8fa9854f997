"""`tf_dprint`: a graph as an indented tree."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TextIO

import numpy as np

from metatf.errors import MetaTFError, printable
from metatf.graph.targets import Target, adapter_for
from metatf.meta.convert import metatize
from metatf.meta.terms import LABEL, Term, is_var, loops, postorder, rare_collections
from metatf.meta.terms.core import Op, Tensor, attrs_of, make_tensor, op_of
from metatf.meta.terms.printer import attr_keyword

_INDENT = "|  "
_WIDEST_INDENT = 100
"""Deeper lines show their depth as a number, or a long chain would print in quadratic time."""


class DepthExceededException(MetaTFError):
    """A `TFlowPrinter` was asked to indent past its upper depth."""


def shown_type(op: Op) -> str:
    """An op's type, or the one that `rename_type` gave it."""
    attr = attrs_of(op)
    return str(attr[LABEL] if attr is not None and attr.has(LABEL) else op.type)


class TFlowPrinter:
    """Writes indented lines to `buffer`, those from depth `depth_lower_idx` to below `depth_upper_idx`."""

    def __init__(
        self,
        formatter: Callable[[Any], str],
        buffer: TextIO,
        depth_lower_idx: int = 0,
        depth_upper_idx: int = sys.maxsize,
    ) -> None:
        self.formatter = formatter
        self.buffer = buffer
        self.depth_lower_idx = depth_lower_idx
        self.depth_upper_idx = depth_upper_idx
        self._indents: list[str] = []
        self._printed: dict[int, object] = {}

    @contextlib.contextmanager
    def indented(self, indent: str | int = _INDENT) -> Iterator[None]:
        """One level deeper. It raises `DepthExceededException` if that is past the upper depth."""
        if len(self._indents) + 1 >= self.depth_upper_idx:
            raise DepthExceededException(f"The printer shows {self.depth_upper_idx} levels.")
        self._indents.append(" " * indent if isinstance(indent, int) else indent)
        try:
            yield
        finally:
            self._indents.pop()

    def format(self, obj: object) -> str:
        """The text of `obj`, with each line indented."""
        lower, hidden = self.depth_lower_idx, len(self._indents) - self.depth_lower_idx - _WIDEST_INDENT
        prefix = "".join(self._indents[lower : lower + _WIDEST_INDENT])
        if lower > 0:
            prefix = f"... {prefix}"
        if hidden > 0:
            prefix += f"(+{hidden}) "
        return "\n".join(prefix + printable(line, "\t") for line in self.formatter(obj).split("\n"))

    def print(self, obj: object, suffix: str = "") -> None:
        """Write `obj`, unless this level is above the lower depth."""
        if len(self._indents) >= self.depth_lower_idx:
            self.buffer.write(self.format(obj) + suffix)

    def println(self, obj: object) -> None:
        self.print(obj, "\n")

    def subgraph_add(self, obj: object) -> bool:
        """Note that the inputs of `obj` are being printed, and tell whether that is the first time."""
        key = id(op_of(obj) or obj)
        is_new = key not in self._printed
        self._printed[key] = obj
        return is_new


@rare_collections()
def tf_dprint(
    obj: Target, depth_lower: int = 0, depth_upper: int = 10, printer: TFlowPrinter | None = None
) -> None:
    """Print any target as a tree of its results, and then the functions that it calls.

    `...` stands for inputs that are already printed, or below `depth_upper`. With `depth_lower` above 0,
    the upper levels are left out. A `printer` brings its own depths and buffer.
    """
    printer = printer or TFlowPrinter(str, sys.stdout, depth_lower, depth_upper)
    if isinstance(obj, Tensor | Op) and not obj.ground:
        _print_tree([obj], printer)
        return
    adapter = adapter_for(obj)
    _print_tree(adapter.results(), printer)
    bodies = {body.function: body for body in adapter.bodies()}
    called = list(printer._printed.values())
    for value in called:
        op = op_of(value)
        for name in op.node_def.callees() if op is not None and not is_var(op.node_def) else ():
            if name in bodies:
                seen = len(printer._printed)
                printer.buffer.write(f"\nFunction {printable(name)}:\n")
                _print_tree(_distinct(bodies.pop(name).outputs), printer)
                called += list(printer._printed.values())[seen:]


def _distinct(values: Sequence[Term], by_output: bool = False) -> list[Term]:
    """One value for each op, or for each of its outputs: the first, at the position of the last."""
    keys = [(id(op_of(it) or it), by_output and getattr(it, "value_index", 0)) for it in values]
    return list(dict(zip(reversed(keys), reversed(values), strict=True)).values())[::-1]


def _print_tree(roots: Sequence[Term], printer: TFlowPrinter) -> None:
    roots = _distinct(list(map(metatize, roots)), by_output=True)
    by_name: dict[str, Op] = {}
    pending: list[Term | str | None] = [*reversed(roots)]  # `None` ends a level
    while pending:
        value = pending.pop()
        if value is None:
            printer._indents.pop()
            continue
        if isinstance(value, Tensor) and getattr(value.op, "op_def", None) is loops.BACK_EDGE:
            by_name = by_name or {op.node_def.name: op for op in postorder(roots)}
            source = by_name.get(value.op.node_def.attr["source"])
            value = value if source is None else make_tensor(source, 0)
        if type(value) is Op and len(value.dtypes or ()) == 1:
            value = make_tensor(value, 0)
        printer.println(_line(value))
        children = _children(op_of(value))
        if children:
            printer._indents.append(_INDENT)
            pending.append(None)
            is_text = isinstance(children[0], str)
            if is_text or (len(printer._indents) < printer.depth_upper_idx and printer.subgraph_add(value)):
                pending += reversed(children)
            else:
                pending.append("...")
        elif op_of(value) is not None:
            printer.subgraph_add(value)


def _line(value: Term | str) -> str:
    op = op_of(value)
    if not isinstance(value, Tensor | Op) or (op is None and type(value) is not Tensor):
        return str(value)
    name = f'"{value.name}"' if isinstance(getattr(op, "name", None), str) else str(value.name or None)
    settings = [] if op is None else _settings(op)
    if isinstance(value, Op):
        return _fields(f"Op({shown_type(value)})", name, *settings)
    dtype = getattr(value.dtype, "name", "Unknown" if value.dtype is None else value.dtype)
    op_type = value.op if op is None else shown_type(op)
    head = f"Tensor({op_type}):{value.value_index}"
    return _fields(head, f"dtype={dtype}", f"shape={value.shape}", name, *settings)


def _fields(*fields: str) -> str:
    return ",\t".join(map(printable, fields))


def _settings(op: Op) -> list[str]:
    """The op's settings, less its dtypes and functions, which are shown elsewhere."""
    attr = attrs_of(op)
    if attr is None or not op.flat or attr.schema.may_call:
        return []
    return [
        attr_keyword(key, attr[key])
        for key in attr.settings()
        if "type" not in attr.schema.kinds.get(key, "")
    ]


def _children(op: Op | None) -> Sequence[Term | str]:
    """The inputs of an op, the value of a constant, or what a `NoOp` groups."""
    if op is None:
        return []
    if op.type != "Const":
        return list(op.flat) or ([] if op.dtypes != () else loops.without_markers(op.control_inputs))
    attr = getattr(op.node_def, "attr", op.node_def)
    value = attr.get("value") if isinstance(attr, Mapping) else attr
    return [
        np.array2string(value, threshold=20, floatmode="unique")
        if isinstance(value, np.ndarray)
        else str(value)
    ]
