"""What a stored model holds beside its graph: a checkpoint, assets and further meta graphs.

These stay in their files until they are needed, so each remembers enough to tell that its file has changed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np
import tensorflow as tf

from metatf import _tf
from metatf.errors import LoadError

CHECKPOINT_PREFIX = "variables/variables"
CHECKPOINT_FILE = re.compile(rf"{CHECKPOINT_PREFIX}(\.index|\.data-\d+-of-\d+)?")
CHECKPOINT_INDEX = f"{CHECKPOINT_PREFIX}.index"
KERAS_METADATA = "keras_metadata.pb"

_SMALL_FILE_BYTES = 2**20

Graph = TypeVar("Graph")


@dataclasses.dataclass(frozen=True)
class SourceFile:
    """A file, as it was when a model was loaded."""

    path: str
    size: int
    version: int
    """A small file's checksum, or a large one's modification time.

    Some file systems keep no times. A checkpoint's index is small, and has a checksum of every weight.
    """
    folder: str | None = dataclasses.field(default=None, compare=False)
    """The model's folder. A temporary one lasts as long as something refers to it."""

    @classmethod
    def at(cls, path: str | os.PathLike[str], folder: str | None = None) -> SourceFile:
        path = os.fspath(path)
        status = tf.io.gfile.stat(path)
        if status.length <= _SMALL_FILE_BYTES:
            with tf.io.gfile.GFile(path, "rb") as file:
                return cls(path, status.length, zlib.crc32(file.read()), folder)
        modified = os.stat(path).st_mtime_ns if os.path.exists(path) else status.mtime_nsec
        return cls(path, status.length, modified, folder)

    def has_changed(self) -> bool:
        return not tf.io.gfile.exists(self.path) or SourceFile.at(self.path) != self

    def check(self) -> None:
        """Raise `LoadError` unless the file is as it was."""
        if self.has_changed():
            raise LoadError(f"{self.path} has changed or gone since the model was loaded. Load it again.")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The files of a checkpoint, whose paths all start with `prefix`."""

    prefix: str
    files: tuple[SourceFile, ...]

    def tensors(self) -> dict[str, StoredTensor]:
        with self.reading():
            # `tf.train.load_checkpoint` first asks if the prefix is a folder, and `ram://` says that it is.
            reader = tf.compat.v1.train.NewCheckpointReader(self.prefix)
        dtypes, shapes = reader.get_variable_to_dtype_map(), reader.get_variable_to_shape_map()
        return {key: StoredTensor(self, key, dtypes[key], shape=tuple(shapes[key])) for key in sorted(dtypes)}

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Raises `LoadError` if the files have changed, or cannot be read."""
        for file in self.files:
            file.check()
        try:
            yield
        except (tf.errors.OpError, ValueError, RuntimeError) as error:
            folder = os.path.dirname(self.prefix)
            reason = re.sub(r"\{\{.*?\}\} ", "", str(getattr(error, "message", error))).partition("\n")[0]
            raise LoadError(f"Cannot read the variables in {folder}: {reason}") from error


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """An entry of a checkpoint, which is read when asked."""

    checkpoint: Checkpoint = dataclasses.field(repr=False)
    key: str
    dtype: tf.DType
    slice: str = ""
    """The part to read, as a saver writes it: `10 2 0,5:-` is the first five rows of ten."""
    shape: tuple[int, ...] | None = None
    """The shape of the whole entry."""

    def tensor(self) -> tf.Tensor:
        """The value, as an eager tensor."""
        with self.checkpoint.reading(), _tf.eager_mode(), tf.device("CPU:0"):
            entry = {"tensor_names": [self.key], "shape_and_slices": [self.slice], "dtypes": [self.dtype]}
            return tf.raw_ops.RestoreV2(prefix=self.checkpoint.prefix, **entry)[0]

    def read(self) -> np.ndarray:
        """The value, as a read-only array. Strings are `bytes` in an array of objects."""
        tensor = self.tensor()
        if self.dtype == tf.string:
            array = np.array(tensor.numpy(), object)
        else:  # An array of the tensor shares its memory, where `numpy()` would copy it.
            array = np.asarray(tensor if tensor.shape.rank else tensor.numpy())
        array.flags.writeable = False
        return array


@dataclasses.dataclass(frozen=True)
class Bundle(Generic[Graph]):
    """What a SavedModel holds beside one meta graph."""

    folder: str | None = None
    """The SavedModel that it was loaded from, if any."""
    files: Mapping[str, SourceFile] = dataclasses.field(default_factory=dict)
    """What to copy, such as variables and assets, by its name in the model's folder."""
    schema_version: int = 1
    position: int = 0
    others: tuple[Graph, ...] = ()
    """The other meta graphs, with this one belonging at `position` among them."""
    edits_others: bool = True
    """Whether edits apply to the other meta graphs too."""
    checkpoint: Mapping[str, np.ndarray | StoredTensor] | None = None
    """The entries of a checkpoint to write, in place of one among `files`."""
    notes: tuple[str, ...] = ()
    """The warnings to give when the model is saved."""
    warmup: Sequence[bytes] | None = None
    """The warm-up requests to write, if an edit has changed those of the model's file."""
    sources: tuple[str, ...] = ()
    """The folders of the other SavedModels that `compose` has made this one from."""

    def checkpoint_files(self) -> dict[str, SourceFile]:
        return {name: file for name, file in self.files.items() if CHECKPOINT_FILE.fullmatch(name)}

    def without(self, *names: str) -> Bundle[Graph]:
        """The bundle without these files."""
        files = {name: file for name, file in self.files.items() if name not in names}
        return dataclasses.replace(self, files=files)

    def with_checkpoint(self, entries: Mapping[str, np.ndarray | StoredTensor]) -> Bundle[Graph]:
        return dataclasses.replace(self.without(*self.checkpoint_files()), checkpoint=entries)

    def stored_tensors(self) -> dict[str, np.ndarray | StoredTensor]:
        """Every entry of the checkpoint, by key."""
        if self.checkpoint is not None:
            return dict(self.checkpoint)
        files = self.checkpoint_files()
        index = files.get(CHECKPOINT_INDEX) or files.get(CHECKPOINT_PREFIX)
        if index is None:
            return {}
        return dict(Checkpoint(index.path.removesuffix(".index"), tuple(files.values())).tensors())
