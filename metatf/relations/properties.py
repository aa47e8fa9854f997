"""Goals on one tensor's properties. The tensor has to be known."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from unification import reify

from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.core import op_of
from metatf.meta.terms.dtypes import constant_value
from metatf.meta.terms.variables import is_var
from metatf.ops import numbers
from metatf.relations.goals import Goal, State, if_unified, known


def dtypeo(t: Any, dtype: Any) -> Goal:
    """The tensor `t` has this dtype."""

    def goal(state: State) -> Iterator[State]:
        found, wanted = known(t, state, "dtypeo", "tensor").dtype, reify(dtype, state)
        if found is not None:
            yield from if_unified(wanted if is_var(wanted) else tf.as_dtype(wanted), found.base_dtype, state)

    return goal


def shapeo(t: Any, dims: Any) -> Goal:
    """The tensor `t` has this static shape: a tuple, with `None` for an unknown size or rank."""

    def goal(state: State) -> Iterator[State]:
        return if_unified(dims, known(t, state, "shapeo", "tensor").shape.dims, state)

    return goal


def consto(t: Any, value: Any) -> Goal:
    """The tensor `t` is a constant with this NumPy value. A Python number or list may be of any dtype."""

    def goal(state: State) -> Iterator[State]:
        found, wanted = constant_value(known(t, state, "consto", "tensor")), reify(value, state)
        if found is None:
            return
        if is_var(wanted) or isinstance(wanted, np.ndarray):
            yield from if_unified(wanted, found, state)
        elif np.asarray(wanted).dtype.kind in "iufc":
            yield from [state] * numbers.is_number(found, np.asarray(wanted))
        elif found.dtype.kind not in "iufc":
            wanted = tf.nest.map_structure(lambda item: item.encode() if type(item) is str else item, wanted)
            yield from if_unified(wanted, found.tolist(), state)

    return goal


def attro(t: Any, key: Any, value: Any) -> Goal:
    """The op of `t` has this attr, spelt out or by default. With an unknown key, it gives each attr."""

    def goal(state: State) -> Iterator[State]:
        attr = op_of(known(t, state, "attro", "tensor")).node_def.attr
        name, wanted = reify((key, value), state)
        if not is_var(name) and name in attr:
            wanted = Attrs.of(attr.op_def, {name: wanted})[name]
        for each in attr if is_var(name) else [name] * (name in attr):
            yield from if_unified((name, wanted), (each, attr[each]), state)

    return goal


def nameo(t: Any, name: Any) -> Goal:
    """The op of `t` has this name. A known name may also be the tensor's, as `"op:0"`."""

    def goal(state: State) -> Iterator[State]:
        term = known(t, state, "nameo", "tensor")
        if term.name is not None:
            is_tensor_name = reify(name, state) == term.name
            yield from if_unified(name, term.name if is_tensor_name else op_of(term).name, state)

    return goal
