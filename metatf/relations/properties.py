"""Goals on one tensor's properties. Each waits until its tensor is known."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeGuard

import numpy as np
import tensorflow as tf
from unification import reify

from metatf.meta.facts import dims_of, problem_of
from metatf.meta.terms import Attr, Attrs, Tensor, TensorLike, Value, Var, constant_value, is_var, op_of
from metatf.ops import numbers
from metatf.ops.values import AttrList
from metatf.relations.goals import Goal, State, bindings_of, if_unified, known
from metatf.relations.waiting import WhenKnown


def well_formedo(t: TensorLike) -> Goal:
    """TensorFlow accepts the dtypes, shapes and attrs of `t` and of all that it depends on."""

    def resume(term: Value, state: State) -> Iterator[State]:
        if problem_of(term) is None:
            yield state

    return WhenKnown("well_formedo", t, (), resume)


def _has_a_type(term: Value) -> TypeGuard[Tensor]:
    return isinstance(term, Tensor) and problem_of(term) is None


def dtypeo(t: TensorLike, dtype: tf.DType | str | Var) -> Goal:
    """The tensor `t` is well formed, and has this dtype."""

    def resume(term: Value, state: State) -> Iterator[State]:
        if _has_a_type(term) and term.dtype is not None:
            wanted = dtype if is_var(dtype) else tf.as_dtype(dtype)
            yield from if_unified(wanted, term.dtype.base_dtype, state)

    return WhenKnown("dtypeo", t, (dtype,), resume)


def shapeo(t: TensorLike, dims: Sequence[int | Var | None] | tf.TensorShape | Var | None) -> Goal:
    """The tensor `t` is well formed, and has this static shape. `None` is an unknown size or rank."""

    def resume(term: Value, state: State) -> Iterator[State]:
        if _has_a_type(term):
            found = dims_of(term)
            yield from if_unified(dims, None if found is None else AttrList(found), state)

    return WhenKnown("shapeo", t, (dims,), resume)


def consto(t: TensorLike, value: TensorLike) -> Goal:
    """The tensor `t` is a constant with this NumPy value. A Python number or list may be of any dtype."""

    def resume(term: Value, state: State) -> Iterator[State]:
        found, wanted = constant_value(term), reify(value, bindings_of(state))
        if found is None:
            return
        if is_var(wanted) or isinstance(wanted, np.ndarray):
            yield from if_unified(value, found, state)
        elif np.asarray(wanted).dtype.kind in "iufc":
            if numbers.is_number(found, np.asarray(wanted)):
                # A variable that stood for the number now stands for the array, as if this goal came first.
                yield from if_unified(value, found, state) if is_var(value) else [state]
        elif found.dtype.kind not in "iufc":
            wanted = tf.nest.map_structure(lambda item: item.encode() if type(item) is str else item, wanted)
            yield from if_unified(wanted, found.tolist(), state)

    return WhenKnown("consto", t, (value,), resume)


def attro(t: TensorLike, key: str | Var, value: Attr | Var) -> Goal:
    """The op of `t` has this attr, spelt out or by default. With an unknown key, it gives each attr."""

    def resume(term: Value, state: State) -> Iterator[State]:
        attr = op_of(term).node_def.attr
        name, wanted = reify((key, value), bindings_of(state))
        if is_var(name):
            for each in attr:
                yield from if_unified((name, wanted), (each, attr[each]), state)
        elif name in attr:
            yield from if_unified(Attrs.of(attr.op_def, {name: wanted})[name], attr[name], state)

    def goal(state: State) -> Iterable[State]:
        if is_var(reify(key, bindings_of(state))):  # a goal with several answers cannot wait
            return resume(known(t, state, "attro", "tensor"), state)
        return WhenKnown("attro", t, (value,), resume)(state)

    return goal


def nameo(t: TensorLike, name: str | Var) -> Goal:
    """The op of `t` has this name. A name that is written out may also be the tensor's, as `"op:0"`."""

    def resume(term: Value, state: State) -> Iterator[State]:
        if term.name is not None:
            is_tensor_name = name == term.name
            yield from if_unified(name, term.name if is_tensor_name else op_of(term).name, state)

    return WhenKnown("nameo", t, (name,), resume)
