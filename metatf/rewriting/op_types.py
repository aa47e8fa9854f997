"""Reads the op types that a rule names: single types, and families that may grow after the rule is made."""

from __future__ import annotations

import itertools
from collections.abc import Sequence, Set
from typing import Any, TypeAlias

import tensorflow as tf

from metatf import _tf
from metatf.errors import TermError
from metatf.ops.families import Family, OpTypes
from metatf.ops.library import suggestion

WrittenTypes: TypeAlias = "str | type[Family] | Set[str] | Sequence[WrittenTypes]"
"""The name of an op type, an op family, a set of names, or a list of any of these."""


def names_op_types(written: object) -> bool:
    """Whether a rule's first argument is meant as op types, and not as a pattern."""
    if isinstance(written, list | tuple):
        return any(map(names_op_types, written))
    return isinstance(written, str | Set) or (isinstance(written, type) and issubclass(written, Family))


def op_types(written: Any) -> OpTypes:
    """The set of these types, which includes those that join one of its families later."""
    if isinstance(written, list | tuple):
        parts = list(map(op_types, written))
        return OpTypes(lambda: itertools.chain(*parts))
    if not names_op_types(written):
        raise TermError(
            f"Op types are names such as 'MatMul', op families, or lists of both, not {written!r}."
        )
    if isinstance(written, str) and _tf.registered_op_def(written) is None:
        raise TermError(f"TensorFlow has no op type {written!r}.{suggestion(written, dir(tf.raw_ops))}")
    return OpTypes(lambda: [written] if isinstance(written, str) else getattr(written, "types", written))
