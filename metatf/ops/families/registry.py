"""The table from op types to their families, and sets of op types that follow it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any

FAMILIES: dict[str, Any] = {}
"""The class that decodes each op type. Only `Family.register` and `Family.unregister` change it."""

_revision = 0


def note_change() -> None:
    """Make every `OpTypes` find its members again."""
    global _revision
    _revision += 1


class OpTypes(Set[str]):
    """A set of op types that includes those registered later. So do the results of `|`, `&` and `-`."""

    def __init__(self, find: Callable[[], Iterable[str]]) -> None:
        self._find, self._revision = find, -1

    def _members(self) -> frozenset[str]:
        if self._revision != _revision:
            self._found, self._revision = frozenset(self._find()), _revision
        return self._found

    def __contains__(self, op_type: object) -> bool:
        return op_type in (self._found if self._revision == _revision else self._members())

    def __iter__(self) -> Iterator[str]:
        return iter(self._members())

    def __len__(self) -> int:
        return len(self._members())

    def __or__(self, other: Iterable[Any]) -> OpTypes:
        return _combined(operator.or_, self, other)

    def __and__(self, other: Iterable[Any]) -> OpTypes:
        return _combined(operator.and_, self, other)

    def __sub__(self, other: Iterable[Any]) -> OpTypes:
        return _combined(operator.sub, self, other)

    def __rsub__(self, other: Iterable[Any]) -> OpTypes:
        return _combined(operator.sub, other, self)

    __ror__, __rand__ = __or__, __and__

    def __repr__(self) -> str:
        return f"OpTypes({sorted(self)})"


def _combined(operation: Callable[..., frozenset[str]], a: Iterable[str], b: Iterable[str]) -> OpTypes:
    return OpTypes(lambda: operation(frozenset(a), frozenset(b)))
