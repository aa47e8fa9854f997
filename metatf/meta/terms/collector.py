"""Keeps Python's cycle collector out of the way while many terms are made.

Terms form no cycles, so it finds nothing among them. But every few thousand of them set off a collection of
the whole heap, which with TensorFlow loaded takes longer than rewriting 10,000 nodes.
"""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

_ALLOCATIONS = 1_000_000
_LOCK = threading.Lock()
_saved: list[tuple[int, ...]] = []


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Raises the collector's threshold, until the last thread that asked for that is done."""
    with _LOCK:
        _saved.append(gc.get_threshold())
        if _saved[0][0]:
            gc.set_threshold(max(_ALLOCATIONS, _saved[0][0]))
    try:
        yield
    finally:
        with _LOCK:
            gc.set_threshold(*_saved.pop())
