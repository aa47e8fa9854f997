"""`summary`: a model's parameters, bytes and FLOPs, in all and as tables."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Sequence

import tensorflow as tf

from metatf._tables import Rows, Table, Tabular
from metatf.errors import TargetError, printable_lines
from metatf.graph.program.program import DEFAULT_SIGNATURE
from metatf.graph.targets import Target, adapter_for
from metatf.inspection.counting import CostCounter, OpRun, Weight, holds_weights
from metatf.meta.terms import dims_in, rare_collections

_SI_PREFIXES = ("", "k", "M", "G", "T", "P")


@dataclasses.dataclass
class CostRow:
    """The share of one op type or scope. A parameter counts for the first op that uses it."""

    name: str
    ops: int = 0
    parameters: int = 0
    bytes: int = 0
    flops: int = 0


def _cost_table(heading: str, rows: Sequence[CostRow]) -> Table:
    """The table of the rows that have parameters or FLOPs."""
    total = sum(row.flops for row in rows) or 1
    cells = [
        (row.name or "(top)", row.ops, row.parameters, row.bytes, row.flops, f"{row.flops / total:.1%}")
        for row in rows
        if row.flops or row.parameters
    ]
    return Table([heading, ">ops", ">parameters", ">bytes", ">FLOPs", ">share"], cells)


class Summary(Tabular):
    """What `summary` counted. It prints as a table by op type, with the totals."""

    def __init__(self, count: CostCounter) -> None:
        self._work = count.work
        rows = self.by_type()
        self.parameters = sum(row.parameters for row in rows)
        """How many numbers the variables and the constant arrays of weights hold."""
        self.bytes = sum(row.bytes for row in rows)
        """The memory that those take."""
        self.flops = sum(row.flops for row in rows)
        """The arithmetic of one run. A multiply-add counts as 2."""
        self.uncounted = dict(Counter(work.op.type for work in count.work if work.flops is None))
        """How many ops of each type `flops` leaves out, for want of a formula, a rank or a loop's length."""
        self.notes: list[str] = []
        """What the count assumed or left out, as sentences."""
        if count.has_open_sizes:
            self.notes.append("Each open size counts as 1.")
        if self.uncounted:
            listed = ", ".join(f"{number:,} {op_type}" for op_type, number in sorted(self.uncounted.items()))
            self.notes.append(f"Cannot count the FLOPs of: {listed}.")

    def by_type(self) -> Rows[CostRow]:
        """A row for each op type, the most FLOPs first. The list prints as a table."""
        return self._grouped("type", lambda work: work.op.type)

    def by_scope(self, depth: int = 1) -> Rows[CostRow]:
        """A row for each name scope, `depth` levels down. A function's scopes lie within its caller's."""
        if depth < 1:
            raise TargetError(f"by_scope takes a depth of 1 or more, not {depth}.")
        return self._grouped("scope", lambda work: "/".join(work.scope[:depth]))

    def _grouped(self, heading: str, name_of: Callable[[OpRun], str]) -> Rows[CostRow]:
        rows: dict[str, CostRow] = {}
        seen: set[Weight] = set()
        for work in self._work:
            row = rows.setdefault(name_of(work), CostRow(name_of(work)))
            row.ops += 1
            row.flops += work.flops or 0
            for weight in set(work.weights) - seen:
                row.parameters += weight.size
                row.bytes += weight.size * weight.dtype.size
            seen.update(work.weights)
        ordered = sorted(rows.values(), key=lambda row: (-row.flops, -row.parameters, row.name))
        return Rows(ordered, functools.partial(_cost_table, heading))

    def totals(self) -> str:
        """The last lines of the printed form."""
        memory, work = _with_si_prefix(self.bytes), _with_si_prefix(self.flops)
        return printable_lines([f"{self.parameters:,} parameters, {memory}B, {work}FLOPs", *self.notes])

    def _table(self) -> Table:
        return dataclasses.replace(self.by_type()._table(), notes=["", *self.totals().split("\n")])


def _with_si_prefix(figure: int) -> str:
    thousands = min((len(str(figure)) - 1) // 3, len(_SI_PREFIXES) - 1)
    return f"{figure / 1000**thousands:.4g} {_SI_PREFIXES[thousands]}"


@rare_collections()
def summary(target: Target, signature: str | None = None) -> Summary:
    """Count the parameters that one run of `target` uses, and its FLOPs. Nothing is run.

    Each open size of an input counts as 1: use `set_shapes` first for others. A conditional counts as its
    costliest branch.

    Args:
        target: Any target. Of a function with several traces, the first is counted.
        signature: Which signature of a model to count, in place of its default.
    """
    adapter = adapter_for(target)
    program = adapter.programs()[0]
    if signature is None and DEFAULT_SIGNATURE not in program.signatures:
        signature = min(program.signatures, default=None)
    key = program.signature_key(signature)
    results = program.outputs_of(program.signatures[key]) if program.signatures else adapter.results()
    return Summary(CostCounter(list(results), _captured_weights(program.main.graph)))


def _captured_weights(graph: tf.Graph | None) -> dict[str, Weight]:
    """The variables and arrays that a traced function takes from outside, by their placeholders' names."""
    variables = {id(variable.handle): variable for variable in getattr(graph, "variables", ())}
    found = {}
    for outer, inner in getattr(graph, "captures", ()):
        value = variables.get(id(outer), outer)
        if value is not outer or (holds_weights(value.dtype) and value.shape.rank):
            found[inner.op.name] = Weight(value.dtype, dims_in(value.shape))
    return found
