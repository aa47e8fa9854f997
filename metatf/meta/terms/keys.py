"""The two senses in which terms are the same: one node of a graph, or one pure value."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from metatf.meta.terms.core import Op, Tensor, Value

Identity = tuple[int, int | None]
"""An op's `id`, with an output's index or `None` for the op itself. It holds while the op is alive."""


def identity_of(value: Value) -> Identity:
    """A key for one tensor or op. Two nodes that are equal in structure have different keys."""
    return (id(value.op), value.value_index) if isinstance(value, Tensor) else (id(value), None)


def is_same(a: Value, b: Value) -> bool:
    """Whether two terms are one tensor or one op. `==` would compare all that they depend on."""
    return a is b or identity_of(a) == identity_of(b)


def value_key(op: Op, key_of: Callable[[Tensor], Hashable] = identity_of) -> Hashable:
    """A key that two pure ops share if they compute one value, whatever their names and devices.

    `key_of` says which operands are the same. Their order counts, and so do control inputs. The caller must
    check that the op is pure.
    """
    controls = frozenset(map(id, op.control_inputs))
    return op.type, op.node_def.attr.essential(), tuple(map(key_of, op.flat)), controls
