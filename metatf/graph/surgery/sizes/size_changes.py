"""Compares a graph with its copy at other sizes: which axes changed, and which values did not."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from metatf.meta.facts import Size, Symbolic, elements_of, sizes_of
from metatf.meta.terms.core import Op, Tensor


class SizeChange(NamedTuple):
    """The size of an axis, before and after."""

    old: Size
    new: Size | None


@dataclasses.dataclass(frozen=True)
class Resized:
    """A tensor, before and after."""

    old: Tensor
    new: Tensor

    @property
    def changes(self) -> dict[int, SizeChange]:
        """By axis, each fixed size that changed or was opened, also as a factor of an open one."""
        before, after = sizes_of(self.old) or (), sizes_of(self.new)
        sizes = after if after is not None and len(after) == len(before) else [None] * len(before)
        pairs = enumerate(map(SizeChange, before, sizes))
        return {axis: change for axis, change in pairs if _differs(*change)}

    @property
    def kept_sizes(self) -> Counter[int]:
        """The fixed sizes that stayed, but for 1."""
        changes, sizes = self.changes, enumerate(sizes_of(self.old) or ())
        return Counter(
            size for axis, size in sizes if axis not in changes and isinstance(size, int) and size != 1
        )

    @property
    def has_another_rank(self) -> bool:
        before, after = sizes_of(self.old), sizes_of(self.new)
        return before is not None and after is not None and len(before) != len(after)

    @property
    def constants(self) -> list[int]:
        """The entries of a short integer tensor that do not follow the sizes."""
        pairs = zip(elements_of(self.old) or (), elements_of(self.new) or (), strict=False)
        return [old for old, new in pairs if isinstance(old, int) and old == new]


@dataclasses.dataclass(frozen=True)
class ResizedOp:
    """An op, before and after."""

    old: Op
    new: Op

    @property
    def inputs(self) -> list[Resized]:
        return list(map(Resized, self.old.flat, self.new.flat))

    @property
    def outputs(self) -> list[Resized]:
        return list(map(Resized, self.old.outputs, self.new.outputs))

    def passes_on(self, operand: Resized) -> bool:
        """Whether each changed axis of `operand` comes through, so that the op works along others."""
        wanted = counted(operand.changes.values())
        return not wanted or any(wanted <= counted(each.changes.values()) for each in self.outputs)


def counted(changes: Iterable[SizeChange]) -> Counter[tuple[int | None, int | None]]:
    """Changes in a form that can be compared. Inference does not always keep the name of an open size."""
    return Counter((_factor(old), new if isinstance(new, int) else None) for old, new in changes)


def _factor(size: Size) -> int:
    return size.coefficient if isinstance(size, Symbolic) else size


def _differs(old: Size, new: Size | None) -> bool:
    if isinstance(old, int):
        return old != new
    return isinstance(new, Symbolic) and old.coefficient != new.coefficient
