"""The interface between the matcher and what it searches: a graph or an e-graph."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from metatf.graph.program import Body
from metatf.meta.terms import Op, Tensor


class Use(NamedTuple):
    """One use of an op."""

    output: int | None
    """Which output is read; `None` where the op is only waited for."""
    op: Op | None
    """The user; `None` for an output of the graph. It has its old inputs until a pass visits it."""


class Subject(Protocol):
    """A graph or an e-graph, whose nodes are terms."""

    @property
    def body(self) -> Body:
        """The graph that the terms come from."""

    @property
    def memo(self) -> dict[Hashable, Any]:
        """Where rules keep their notes."""

    def forms(self, operand: Tensor) -> Sequence[Tensor]:
        """The tensors to try where a pattern wants an op: in a graph the operand, in an e-graph its class."""

    def same(self, a: Tensor, b: Tensor) -> bool:
        """Whether two tensors are equal, so that one variable may stand for both."""

    def users(self, op: Op) -> Sequence[Use]:
        """Each use of an op."""

    def is_pure(self, op: Op) -> bool:
        """Whether an op is only a function of its operands."""

    def twin(self, tensor: Tensor) -> Tensor | None:
        """Another tensor that computes the same from the same operands, and can take its place."""
