"""The table from op types to their families, and sets of op types that follow it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any

FAMILIES: dict[str, Any] = {}
"""The class that decodes each op type. Only `Family.register` and `Family.unregister` change it."""


@functools.lru_cache(maxsize=4096)
def _members(find: Callable[[], Iterable[str]]) -> frozenset[str]:
    return frozenset(find())


forget_members = _members.cache_clear
"""Makes every `OpTypes` find its members again."""


class OpTypes(Set[str]):
    """A set of op types that includes those registered later. So do the results of `|`, `&` and `-`."""

    def __init__(self, find: Callable[[], Iterable[str]]) -> None:
        self._find = find

    def __contains__(self, op_type: object) -> bool:
        return op_type in _members(self._find)

    def __iter__(self) -> Iterator[str]:
        return iter(_members(self._find))

    def __len__(self) -> int:
        return len(_members(self._find))

    def __or__(self, other: Iterable[Any]) -> OpTypes:
        return _combined(operator.or_, self, other)

    def __and__(self, other: Iterable[Any]) -> OpTypes:
        return _combined(operator.and_, self, other)

    def __sub__(self, other: Iterable[Any]) -> OpTypes:
        return _combined(operator.sub, self, other)

    def __rsub__(self, other: Iterable[Any]) -> OpTypes:
        return _combined(operator.sub, other, self)

    __ror__, __rand__ = __or__, __and__

    def __reduce__(self) -> tuple[Any, ...]:
        return frozenset, (tuple(self),)  # `_find` is a closure, so a pickle holds the present members

    def __repr__(self) -> str:
        return f"OpTypes({sorted(self)})"


def _combined(operation: Callable[..., frozenset[str]], a: Iterable[str], b: Iterable[str]) -> OpTypes:
    return OpTypes(lambda: operation(frozenset(a), frozenset(b)))
