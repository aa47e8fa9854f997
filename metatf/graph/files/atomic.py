"""Puts a new file or folder in the place of an old one, so that a failure or an interrupt loses nothing."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from metatf.graph.files import paths
from metatf.graph.files.paths import gfile, join

_PREFIX = ".metatf-"
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextlib.contextmanager
def replacing(path: paths.PathLike, obsolete: Sequence[str] = (), last: str = "") -> Iterator[Path]:
    """Gives a local path to make a file or folder at, which takes the place of `path` if all goes well.

    Args:
        path: where it belongs, on any of TensorFlow's file systems. A symbolic link is written through.
        obsolete: what to remove from an old folder, first to last. All else in it stays.
        last: the file that tells readers that a folder is complete.

    Raises:
        OSError: and `path` is as it was.
    """
    with paths.os_errors():
        path = paths.resolved(path)
        if paths.is_local(path):
            _check_writable(path, obsolete)
            with _staging(_staging_parent(path)) as staging:
                yield Path(staging, "new")
                _put_on_disk(staging, path, obsolete, last)
        else:
            with tempfile.TemporaryDirectory() as local:
                yield (new := Path(local, "new"))
                is_bucket = new.is_dir() and paths.parent(path).endswith("://")  # nothing can lie beside it
                with _staging(path if is_bucket else paths.parent(path)) as staging:
                    paths.copy_tree(str(new), join(staging, "new"))
                    _put(staging, path, obsolete, last)


def write_chunks(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    with path.open("wb") as file:
        file.writelines(chunks)


def _check_writable(path: str, obsolete: Sequence[str]) -> None:
    """Refuse a write-protected or special file. Renaming would replace it without any error."""
    if os.path.lexists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise OSError(errno.EINVAL, "it is not a regular file. Choose another path.")
    for old in (path, *(join(path, name) for name in obsolete)):
        if os.path.exists(old) and not os.path.islink(old) and not os.access(old, os.W_OK):
            raise OSError(errno.EACCES, f"{old} is write-protected. Allow writing, or choose another path.")


def _staging_parent(path: str) -> str:
    """An existing folder to stage in, from which one rename reaches `path` or what is in it."""
    parent = next(parent for parent in Path(path).parents if parent.exists())
    if os.path.isdir(path) and (os.path.ismount(path) or not os.access(parent, os.W_OK)):
        return path
    return str(parent)


@contextlib.contextmanager
def _staging(parent: str) -> Iterator[str]:
    """A private folder, for the `new` file or folder and for the `old` files on their way out."""
    staging = join(parent, _PREFIX + uuid.uuid4().hex[:12])
    try:
        if paths.is_local(staging):
            os.mkdir(staging, 0o700)
        else:
            gfile.makedirs(staging)
        yield staging
    except BaseException:
        if not paths.exists(join(staging, "old")):  # old files that could not be put back must stay
            _remove(staging)
        raise
    _remove(staging)


def _remove(folder: str) -> None:
    if paths.is_local(folder):
        shutil.rmtree(folder, ignore_errors=True)
    elif gfile.exists(folder):
        gfile.rmtree(folder)


def _put_on_disk(staging: str, path: str, obsolete: Sequence[str], last: str) -> None:
    new = Path(staging, "new")
    if os.path.exists(path):
        for each in (*new.rglob("*"), new):
            _prepare_to_replace(each, Path(path, each.relative_to(new)))
    if not (_can_swap_whole(path, obsolete) and _exchange(str(new), path)):
        _put(staging, path, obsolete, last)


def _prepare_to_replace(new: Path, old: Path) -> None:
    """Flush `new` to the disk, and give it the owner and permissions of `old`."""
    if new.is_file():
        with new.open("r+b") as file:
            os.fsync(file.fileno())
    if old.exists() and old.is_dir() == new.is_dir():
        status, written = old.stat(), new.stat()
        if sys.platform != "win32":
            for owner in (-1, status.st_uid):  # Only root can give a file away, but others can set its group.
                with contextlib.suppress(OSError):
                    os.chown(new, owner, status.st_gid)
        shutil.copystat(old, new)
        os.utime(new, ns=(written.st_atime_ns, written.st_mtime_ns))


def _can_swap_whole(path: str, obsolete: Sequence[str]) -> bool:
    """Whether `path` is a folder that holds only what is obsolete, and that this process is not in."""
    if not obsolete or Path.cwd().is_relative_to(path):
        return False
    return all(name in obsolete for name in paths.leaves(path))


def _exchange(new: str, old: str) -> bool:
    """Swap two folders in one step, and tell whether this system can."""
    if sys.platform == "win32":
        return False
    libc, first, second = ctypes.CDLL(None), os.fsencode(new), os.fsencode(old)
    if hasattr(libc, "renameat2"):
        return libc.renameat2(_AT_FDCWD, first, _AT_FDCWD, second, _RENAME_EXCHANGE) == 0
    return hasattr(libc, "renamex_np") and libc.renamex_np(first, second, _RENAME_EXCHANGE) == 0


def _put(staging: str, path: str, obsolete: Sequence[str], last: str) -> None:
    """Put the new file or folder in place by renaming. An old folder changes file by file."""
    new, aside = join(staging, "new"), join(staging, "old")
    if gfile.isdir(path) and not gfile.isdir(new):
        raise OSError(errno.EISDIR, "a folder is in the way. Choose another path.")
    # Only the local disk moves a folder in one step.
    if not gfile.isdir(new) or (paths.is_local(path) and not paths.exists(path)):
        gfile.makedirs(paths.parent(path))
        gfile.rename(new, path, overwrite=True)
        return
    incoming = sorted(_incoming(new, path, obsolete), key=lambda name: name == last)
    moves = [(join(path, name), join(aside, name)) for name in obsolete]
    moves += [(join(new, name), join(path, name)) for name in incoming]
    begun = []
    try:
        for source, destination in moves:
            begun.append((source, destination))
            paths.move(source, destination)
    except BaseException:
        for source, destination in reversed(begun):
            if not paths.exists(source):
                paths.move(destination, source)
        _remove(aside)
        raise


def _incoming(new: str, folder: str, obsolete: Sequence[str]) -> Iterator[str]:
    """What to move from `new` into `folder` once the obsolete files have gone. Nothing is overwritten."""
    pending = paths.names_in(new)
    for name in pending:
        ours, theirs = join(new, name), join(folder, name)
        is_free = name in obsolete or not paths.exists(theirs)
        if is_free and (paths.is_local(theirs) or not gfile.isdir(ours)):
            yield name
        elif gfile.isdir(ours) and (is_free or gfile.isdir(theirs)):
            pending += [f"{name}/{inner}" for inner in paths.names_in(ours)]
        elif not paths.have_same_content(ours, theirs):
            raise OSError(errno.EEXIST, f"{theirs} would be overwritten. Remove it, or choose another path.")
