"""TensorFlow Probability's modules, and a context in which ops run at once."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from metatf.extend import eager_mode


class _LazyModule:
    """A module of TensorFlow Probability, which is imported on first use because that takes seconds."""

    def __init__(self, name: str) -> None:
        self._path = f"tensorflow_probability.python.{name}"

    def __getattr__(self, name: str) -> object:
        return getattr(importlib.import_module(self._path), name)


tfd: Any = _LazyModule("distributions")
tfb: Any = _LazyModule("bijectors")
tfp_random: Any = _LazyModule("random")


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Leaves any function being traced, and a version 1 graph too, which `init_scope` alone stays in."""
    with tf.init_scope(), eager_mode():
        yield
