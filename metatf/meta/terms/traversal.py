"""Walks terms without recursion: the one traversal, and the comparison and hashing of terms."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from unification import Var

from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op, Tensor, Value, op_of
from metatf.meta.terms.symbol import remember
from metatf.meta.terms.variables import is_var

T = TypeVar("T")


def postorder(roots: Iterable[Value | Var], stop: Callable[[Op], bool] | None = None) -> list[Op]:
    """Each op that `roots` depend on, once, inputs first. It leaves out and does not enter `stop` ops."""
    order: list[Op] = []
    seen: set[int] = set()
    path: list[Op] = []
    pending: list[Iterator[Op]] = []
    remaining: Iterator[Op] = (op for op in map(op_of, roots) if op is not None)
    while True:
        for op in remaining:
            key = id(op)
            if key not in seen:
                seen.add(key)
                if stop is None or not stop(op):
                    path.append(op)
                    pending.append(remaining)
                    remaining = iter(op.deps)
                    break
        else:
            if not path:
                return order
            order.append(path.pop())
            remaining = pending.pop()


def reachable(
    starts: Iterable[T], successors: Callable[[T], Iterable[T]], key: Callable[[T], Hashable] = id
) -> Iterator[T]:
    """`starts` and all that `successors` leads to, nearest first, once for each `key`. It is lazy."""
    pending, seen = list(starts), set()
    for item in pending:
        if key(item) not in seen:
            seen.add(key(item))
            yield item
            pending += successors(item)


def behind_identities(tensor: Tensor, types: Container[str] = ("Identity",)) -> Tensor:
    """The tensor at the start of a chain of ops of these types, which pass their inputs on unchanged."""
    while tensor.op.type in types:
        tensor = tensor.op.flat[tensor.value_index]
    return tensor


@rare_collections()
def hash_of(root: Op) -> int:
    """The hash of an op's structure. Each op keeps its own, so that inputs are hashed once."""
    for op in postorder([root], lambda op: op._hash is not None):
        remember(op, "_hash", hash((op.node_def, op.flat, op.control_inputs)))
    assert root._hash is not None
    return root._hash


def pair_of(a: Op, b: Op) -> int:
    """A key for a pair of ops. It is a number, since tuples would make work for the cycle collector."""
    return id(a) << 64 | id(b)


def equal(left: Value, right: Value) -> bool:
    """Whether two terms have the same structure, names included. It visits each pair of ops once."""
    seen: set[int] = set()
    pending: list[tuple[Any, Any]] = [(left, right)]
    while pending:
        a, b = pending.pop()
        if a is b:
            continue
        if type(a) is Tensor and type(b) is Tensor:
            if a.value_index != b.value_index or (a.given_dtype is not b.given_dtype and a.dtype != b.dtype):
                return False
            pending.append((a.op, b.op))
        elif type(a) is Op and type(b) is Op:
            if pair_of(a, b) in seen:
                continue
            seen.add(pair_of(a, b))
            if (a.op_def, a.node_def, len(a.flat)) != (b.op_def, b.node_def, len(b.flat)):
                return False
            if len(a.control_inputs) != len(b.control_inputs):
                return False
            pending += zip((*a.flat, *a.control_inputs), (*b.flat, *b.control_inputs), strict=True)
        elif not (is_var(a) and a == b):
            return False
    return True
