"""Paths on the local disk and on TensorFlow's other file systems, such as `gs://` and `ram://`.

A path is a string, since `pathlib` drops one slash of a URL. Every failure is an `OSError`.
"""

from __future__ import annotations

import contextlib
import errno
import filecmp
import os
import re
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterator

import tensorflow as tf

PathLike = str | os.PathLike[str]

gfile = tf.io.gfile
_URL = re.compile(r"[A-Za-z][A-Za-z0-9.+-]*://")


def is_local(path: str) -> bool:
    return not _URL.match(path)


def resolved(path: PathLike) -> str:
    """The canonical form of `path`: absolute, and with symbolic links resolved."""
    text = os.fspath(path).removeprefix("file://")
    if not text:
        raise OSError(errno.ENOENT, "The path is empty")
    if not is_local(text):
        return re.sub(r"(?<![:/])/+$", "", text)  # the slashes of a bare `ram://` stay
    scheme, is_mangled, _ = text.partition(":/")
    if is_mangled and scheme in gfile.get_registered_schemes():
        raise OSError(errno.EINVAL, f"`pathlib` has dropped a slash of {scheme}://, so pass a string")
    return os.path.realpath(text)


join = gfile.join


def parent(path: str) -> str:
    """The folder that holds `path`. That of `ram://model` is `ram://`."""
    folder = os.path.dirname(path)
    return f"{folder}//" if is_local(folder) and not is_local(path) else folder


@contextlib.contextmanager
def os_errors() -> Iterator[None]:
    """Turns the errors of TensorFlow's file systems into Python's."""
    try:
        yield
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)) from error
    except tf.errors.OpError as error:
        raise OSError(errno.EIO, error.message.strip().partition("\n")[0]) from error


def exists(path: str) -> bool:
    """Whether `path` exists. A dangling link counts."""
    return os.path.lexists(path) if is_local(path) else gfile.exists(path)


def is_real_folder(path: str) -> bool:
    """Whether `path` is a folder, and not a link to one."""
    return gfile.isdir(path) and not os.path.islink(path)


def names_in(folder: str) -> list[str]:
    return sorted(name.rstrip("/") for name in gfile.listdir(folder))


def leaves(folder: str) -> Iterator[str]:
    """The files, links and empty folders under `folder`, relative to it. Links are not followed."""
    pending = names_in(folder)
    for name in pending:
        path = join(folder, name)
        inner = names_in(path) if is_real_folder(path) else []
        pending += [f"{name}/{each}" for each in inner]
        if not inner:
            yield name


def read(path: str, size: int = -1) -> bytes:
    # A `GFile` holds two copies of what it reads, which matters for a graph with weights.
    with open(path, "rb") if is_local(path) else gfile.GFile(path, "rb") as file:
        return file.read(size)


def have_same_content(first: str, second: str) -> bool:
    if gfile.isdir(first) or gfile.isdir(second):
        return False
    if is_local(first):
        return os.path.samefile(first, second) or filecmp.cmp(first, second, shallow=False)
    return read(first) == read(second)


def copy_permissions(source: str, copy: str) -> None:
    """Give `copy` the permissions of `source`, within the umask. Its owner may always read and write."""
    if not (is_local(source) and is_local(copy) and os.path.exists(source)):
        return
    old, new = os.stat(source), os.stat(copy)
    allowed = new.st_mode | (new.st_mode & 0o444) >> 2  # what the umask allows, with execute for read
    mode = old.st_mode & allowed & 0o777
    if old.st_gid != new.st_gid:
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # another group gets only what others get
    with contextlib.suppress(OSError):  # some file systems have no permissions
        os.chmod(copy, mode | (stat.S_IRWXU if os.path.isdir(copy) else stat.S_IRUSR | stat.S_IWUSR))


def copy_file(source: str, copy: str) -> None:
    """Copy a file, and on the local disk its modification time and permissions too."""
    if is_local(source) and is_local(copy):
        shutil.copyfile(source, copy)
        copy_permissions(source, copy)
        status = os.stat(source)
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
    else:
        gfile.copy(source, copy, overwrite=True)


def copy_tree(source: str, copy: str) -> None:
    """Copy a file, or a folder with all that is in it."""
    if not gfile.isdir(source):
        return copy_file(source, copy)
    gfile.makedirs(copy)
    for name in names_in(source):
        copy_tree(join(source, name), join(copy, name))


def move(source: str, destination: str) -> None:
    """Move a file, link or folder to a `destination` that does not exist."""
    gfile.makedirs(parent(destination))
    if is_local(source):
        shutil.move(source, destination)
    else:
        gfile.rename(source, destination)


class _TemporaryPath(str):
    """A string that can be referred to weakly."""


def temporary_folder() -> str:
    """The path of a new folder, which is deleted once nothing refers to this very string."""
    folder = _TemporaryPath(os.path.realpath(tempfile.mkdtemp(prefix="metatf-")))
    weakref.finalize(folder, _delete, str(folder), os.getpid())
    return folder


def _delete(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked worker
        shutil.rmtree(folder, ignore_errors=True)
