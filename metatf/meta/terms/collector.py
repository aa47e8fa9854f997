"""Makes Python's cycle collector run rarely while many terms are made.

Terms form no cycles, so it finds nothing among them. But every few thousand of them set off a collection of
the whole heap, which with TensorFlow loaded takes longer than rewriting 10,000 nodes.
"""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

_ALLOCATIONS = 10_000_000
_MANY_OBJECTS = 20_000
_LOCK = threading.Lock()
_saved: list[tuple[int, ...]] = []
_user_froze = False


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
            if len(_saved) == 1 and gc.get_count()[0] > _MANY_OBJECTS:
                _skip_young_collections()
            gc.set_threshold(*_saved.pop())


def _skip_young_collections() -> None:
    """Move the new objects to the oldest generation, where they would end after being searched twice."""
    global _user_froze
    # Unfreezing would undo a `gc.freeze()` of the user's. The count of frozen objects is slow to get.
    _user_froze = _user_froze or gc.get_freeze_count() > 0
    if not _user_froze:
        gc.freeze()
        gc.unfreeze()
