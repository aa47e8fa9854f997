"""Execution callbacks: functions that are called after each eager op or function."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import tensorflow as tf

from metatf._tf import add_op_callback, remove_op_callback
from metatf.errors import TargetError
from metatf.meta import TFlowMetaOpDef
from metatf.meta.terms import Attr
from metatf.ops import values

Tensors = tuple[tf.Tensor, ...]
Callback = Callable[[str, Tensors, tuple[object, ...], Tensors, str | None], object]


class _ThreadState(threading.local):
    added: tuple[Callback, ...] = ()
    internal: tuple[Callback, ...] = ()
    """metatf's own callbacks, which `clear_execution_callbacks` leaves alone."""
    is_in_callback = False


_thread = _ThreadState()


def _dispatch(
    op_type: str,
    inputs: Tensors,
    attrs: Sequence[object] | None,
    outputs: Tensors | None,
    op_name: str | None = None,
    graph: tf.Graph | None = None,
) -> Tensors | None:
    """The one op callback that TensorFlow knows of. It calls this thread's execution callbacks."""
    if graph is not None:
        return outputs  # the next callback gets this, and the last one's result replaces the op's
    if _thread.is_in_callback:
        return None
    op_type = tf.compat.as_str(op_type)
    event = op_type, tuple(inputs), _plain_attrs(op_type, attrs or ()), tuple(outputs or ()), op_name
    _thread.is_in_callback = True
    try:
        for callback in (*_thread.internal, *_thread.added):
            callback(*event)
    finally:
        _thread.is_in_callback = False
    return None


def _install(added: Iterable[Callback], internal: Iterable[Callback]) -> None:
    """Set this thread's callbacks. TensorFlow calls `_dispatch` only while there are some, as it is slow."""
    _thread.added, _thread.internal = tuple(added), tuple(internal)
    (add_op_callback if _thread.added or _thread.internal else remove_op_callback)(_dispatch)


def _plain_attrs(op_type: str, attrs: Sequence[object]) -> tuple[object, ...]:
    """Each attr once, with the value that a term would have. TensorFlow's two eager paths differ on this."""
    schema = TFlowMetaOpDef(op_type).schema
    plain: dict[str, object] = {}
    for key, value in zip(attrs[::2], attrs[1::2], strict=True):
        key = tf.compat.as_str(key)
        if value is None and key in schema.defaults:
            value = schema.defaults[key]
        elif key in schema.kinds:
            with contextlib.suppress(TypeError, ValueError):  # watching must not fail an op that ran
                value = _plain(value, schema.kinds[key])
        plain.setdefault(key, value)
    return tuple(part for item in plain.items() for part in item)


def _plain(value: object, kind: str) -> Attr:
    if kind.startswith("list(") and isinstance(value, Iterable):
        return values.AttrList(_plain(item, kind[5:-1]) for item in value)
    if kind == "func" and not isinstance(value, tf.compat.v1.NameAttrList):
        value = getattr(value, "name", value)
    return bool(value) if kind == "bool" else values.coerce(value, kind, lambda value: False)


def add_execution_callback(callback: Callback) -> None:
    """Call `callback(op_type, inputs, attrs, outputs, op_name)` after each eager op or function.

    Callbacks belong to the thread that adds them, and fire in the order added. They do not fire while a
    function is traced, nor for the ops that a callback runs. Adding one twice changes nothing.

    Args:
        callback: It gets the op's type (a function's name, for a function), tuples of its input and output
            tensors, a flat tuple of alternating attr names and values, and the `name=` that the op was
            given or `None`. What it returns is ignored.
    """
    if not callable(callback):
        raise TargetError(f"An execution callback is a function, not a {type(callback).__name__}.")
    _install(_thread.added if callback in _thread.added else (*_thread.added, callback), _thread.internal)


def remove_execution_callback(callback: Callback) -> None:
    """Stop calling `callback`.

    Raises:
        TargetError: if this thread has not added it.
    """
    if callback not in _thread.added:
        raise TargetError(f"{callback!r} is not one of this thread's execution callbacks.")
    _install([other for other in _thread.added if other != callback], _thread.internal)


def clear_execution_callbacks() -> None:
    """Remove this thread's execution callbacks. Those of other libraries, and an open `record`, stay."""
    _install((), _thread.internal)


@contextlib.contextmanager
def execution_callback(callback: Callback) -> Iterator[None]:
    """A context in which `callback` is an execution callback. One that already was stays afterwards."""
    is_new = callback not in _thread.added
    add_execution_callback(callback)
    try:
        yield
    finally:
        if is_new and callback in _thread.added:
            remove_execution_callback(callback)


@contextlib.contextmanager
def internal_callback(callback: Callback) -> Iterator[None]:
    """As `execution_callback`, for metatf's own callbacks: they fire first, and a user cannot remove them."""
    _install(_thread.added, [*_thread.internal, callback])
    try:
        yield
    finally:
        _install(_thread.added, [other for other in _thread.internal if other is not callback])
