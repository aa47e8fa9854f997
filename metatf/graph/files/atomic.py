"""Puts a file or folder in place in one step, so that a failure or a kill leaves the old one whole."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

_CURRENT_FOLDER = -100
_EXCHANGE = 2


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to make a file or folder at, which takes the place of `path` if all goes well."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".metatf-", dir=path.parent))
    try:
        new = staging / "new"
        yield new
        if new.is_dir() and path.is_dir():
            _exchange(new, path)
        else:
            os.replace(new, path)
    finally:
        if path.exists() or not (staging / "old").exists():
            shutil.rmtree(staging, ignore_errors=True)


def write_chunks(path: Path, chunks: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())


def _exchange(new: Path, old: Path) -> None:
    libc = None if sys.platform == "win32" else ctypes.CDLL(None)
    a, b = os.fsencode(new), os.fsencode(old)
    if hasattr(libc, "renameat2") and libc.renameat2(_CURRENT_FOLDER, a, _CURRENT_FOLDER, b, _EXCHANGE) == 0:  # type: ignore[union-attr]
        return
    if hasattr(libc, "renamex_np") and libc.renamex_np(a, b, _EXCHANGE) == 0:  # type: ignore[union-attr]
        return
    # This system cannot swap two folders. A kill between these steps leaves the old one, whole, beside `new`.
    aside = new.with_name("old")
    os.rename(old, aside)
    try:
        os.rename(new, old)
    except OSError:
        os.rename(aside, old)
        raise
