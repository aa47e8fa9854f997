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


class _Dispatcher:
    """The one op callback that TensorFlow knows of. It calls a thread's execution callbacks."""

    def __init__(self) -> None:
        self.internal: tuple[Callback, ...] = ()
        """metatf's own callbacks, which `clear_execution_callbacks` leaves alone."""
        self.added: tuple[Callback, ...] = ()

    def __call__(
        self,
        op_type: str,
        inputs: Tensors,
        attrs: Sequence[object] | None,
        outputs: Tensors | None,
        op_name: str | None = None,
        graph: tf.Graph | None = None,
    ) -> Tensors | None:
        if graph is not None:
            return outputs  # the next callback gets this, and the last one's result replaces the op's
        if _thread.is_in_callback:
            return None
        op_type = tf.compat.as_str(op_type)
        event = op_type, tuple(inputs), _plain_attrs(op_type, attrs or ()), tuple(outputs or ()), op_name
        _thread.is_in_callback = True
        try:
            for callback in (*self.internal, *self.added):
                callback(*event)
        finally:
            _thread.is_in_callback = False
        return None

    def sync(self) -> None:
        (add_op_callback if self.internal or self.added else remove_op_callback)(self)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.dispatcher = _Dispatcher()
        self.is_in_callback = False


_thread = _ThreadState()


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
    dispatcher = _thread.dispatcher
    if callback not in dispatcher.added:
        dispatcher.added += (callback,)
    dispatcher.sync()


def remove_execution_callback(callback: Callback) -> None:
    """Stop calling `callback`.

    Raises:
        TargetError: if this thread has not added it.
    """
    dispatcher = _thread.dispatcher
    if callback not in dispatcher.added:
        raise TargetError(f"{callback!r} is not one of this thread's execution callbacks.")
    dispatcher.added = tuple(other for other in dispatcher.added if other != callback)
    dispatcher.sync()


def clear_execution_callbacks() -> None:
    """Remove this thread's execution callbacks. Those of other libraries, and an open `record`, stay."""
    _thread.dispatcher.added = ()
    _thread.dispatcher.sync()


@contextlib.contextmanager
def execution_callback(callback: Callback) -> Iterator[None]:
    """A context in which `callback` is an execution callback. One that already was stays afterwards."""
    dispatcher = _thread.dispatcher
    is_new = callback not in dispatcher.added
    add_execution_callback(callback)
    try:
        yield
    finally:
        if is_new and callback in dispatcher.added:
            remove_execution_callback(callback)


@contextlib.contextmanager
def internal_callback(callback: Callback) -> Iterator[None]:
    """As `execution_callback`, for metatf's own callbacks: they fire first, and a user cannot remove them."""
    dispatcher = _thread.dispatcher
    dispatcher.internal += (callback,)
    dispatcher.sync()
    try:
        yield
    finally:
        dispatcher.internal = tuple(other for other in dispatcher.internal if other is not callback)
        dispatcher.sync()
