"""The op types that a rule names: single types, and families that may grow after the rule is made."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from metatf import _tf
from metatf.errors import TermError

WrittenTypes: TypeAlias = Container[str] | Sequence[Container[str]]
"""The name of an op type, an op family or any container of names, or a list of any of these."""


def names_op_types(written: object) -> bool:
    """Whether a rule's first argument is meant as op types, and not as a pattern."""
    if isinstance(written, list | tuple):
        return any(map(names_op_types, written))
    return isinstance(written, Container) and not isinstance(written, np.ndarray)


class OpTypes(Container[str]):
    """The union of some names and families. It asks each family anew every time."""

    def __init__(self, written: WrittenTypes) -> None:
        self._groups = [
            _group(part) for part in (written if isinstance(written, list | tuple) else [written])
        ]

    def __contains__(self, op_type: object) -> bool:
        return any(op_type in group for group in self._groups)

    def __bool__(self) -> bool:
        return bool(self._groups)

    def __repr__(self) -> str:
        return ", ".join(
            ", ".join(sorted(group)) if isinstance(group, Iterable) else repr(group) for group in self._groups
        )


def _group(part: object) -> Container[str]:
    if isinstance(part, str):
        if _tf.registered_op_def(part) is None:
            raise TermError(
                f"TensorFlow has no op type {part!r}. Spell it as tf.raw_ops does, as in 'MatMul'."
            )
        return (part,)
    if not isinstance(part, Container):
        raise TermError(f"Op types are names such as 'MatMul', op families, or a list of both, not {part!r}.")
    return part  # type: ignore[return-value]
