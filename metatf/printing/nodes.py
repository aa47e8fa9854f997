"""The nodes and edges that a picture shows, as plain data without a layout."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from metatf._text import truncated
from metatf.meta.terms import Op, loops, op_of
from metatf.ops import traits
from metatf.ops.values import Attr
from metatf.printing.tree import shown_type

_READS = ("Identity", "ReadVariableOp")


class Edge(NamedTuple):
    """An edge into a node. Its `kind` is `data`, `control`, `call` or `loop`."""

    source: OpNode
    kind: str = "data"
    output: int = 0
    mark: str | None = None


@dataclasses.dataclass(eq=False)
class OpNode:
    """One op. Its `mark` is `highlighted`, `added`, `removed` or `changed`, if anything."""

    op: Op
    function: str | None
    mark: str | None = None
    edges: list[Edge] = dataclasses.field(default_factory=list)
    notes: tuple[str, ...] = ()
    weights: list[OpNode] = dataclasses.field(default_factory=list)
    """In a folded picture, the weights that only this op reads. They share its box."""

    @property
    def title(self) -> str:
        return shown_type(self.op)

    @property
    def name(self) -> str:
        return self.op.name or ""

    @functools.cached_property
    def path(self) -> tuple[str, ...]:
        """The node's function, if it is in one, then its scopes, then the rest of its name."""
        return (*([f"function {self.function}"] if self.function else []), *self.name.split("/"))

    @property
    def is_weight(self) -> bool:
        """Whether it is a constant, a variable, or the read of one."""
        op = self.op.flat[0].op if self.op.type in _READS and self.op.flat else self.op
        if op.type in traits.INPUTS:
            return op.dtypes == (tf.resource,)
        return op.type == "Const" or op.type in traits.VARIABLES

    def detail(self) -> str:
        """A small constant's value, or else the dtype and shape of the first output."""
        outputs = self.op.outputs
        if not outputs or outputs[0].dtype is None:
            return ""
        attr, dims = self.op.node_def.attr, outputs[0].shape.dims
        if self.op.type == "Const" and dims is not None and len(dims) <= 1 and sum(dims) <= 4:
            return brief(attr.get("value"))
        shape = "" if dims is None else f"[{', '.join('?' if size is None else str(size) for size in dims)}]"
        return f"{outputs[0].dtype.name}{shape}"


def incoming_edges(op: Op, by_name: dict[str, Op]) -> Iterator[tuple[Op, str, int]]:
    """The op, kind and output behind each edge into `op`, with the cycles of version 1 loops restored."""
    for tensor in op.flat:
        source = op_of(tensor)
        if source.op_def is not loops.BACK_EDGE:
            yield source, "data", tensor.value_index
        elif source.node_def.attr["source"] in by_name:
            yield by_name[source.node_def.attr["source"]], "loop", 0
    for source in loops.without_markers(op.control_inputs):
        yield source, "control", 0


def brief(value: Attr) -> str:
    """An attr's value, on one short line."""
    if isinstance(value, np.ndarray) and value.size > 6:
        return f"{value.dtype.name}{list(value.shape)}"
    text = str(value) if isinstance(value, np.ndarray | tf.TensorShape) else repr(value)
    text = " ".join(getattr(value, "name", text).split())
    return truncated(text, 60)
