"""Tells whether two `PyFunc` ops call the same Python function, without running either."""

from __future__ import annotations

import contextlib
import functools
import inspect

from metatf import _tf

_DEPTH = 3


def fingerprint(token: str) -> int:
    """A number that is the same for ops that call the same code on the same objects."""
    function = _tf.python_function(token)
    return hash(token) if function is None else _of(function, _DEPTH)


def _of(value: object, depth: int) -> int:
    if inspect.isfunction(value) and depth:
        # Go by the code and what it holds: each trace makes an inner function, and AutoGraph's scopes, anew.
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        held = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in (cell for name, cell in cells if not name.startswith(("fscope", "lscope"))):
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                held.append(cell.cell_contents)
        return hash((value.__code__, *(_of(each, depth - 1) for each in held)))
    if isinstance(value, functools.partial) and depth:
        held = [value.func, *value.args, *value.keywords, *value.keywords.values()]
        return hash(tuple(_of(each, depth - 1) for each in held))
    if isinstance(value, int | float):  # -1 and -2 have one hash.
        return hash(repr(value))
    try:
        return hash(value)
    except TypeError:
        return id(value)
