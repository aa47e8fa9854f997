"""What the package needs of its surroundings: TensorFlow Probability, and a way to run ops at once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import ModuleType

import tensorflow as tf

from metatf._tf import eager_mode


def tfp() -> ModuleType:
    """TensorFlow Probability, which is imported on first use because that takes seconds."""
    import tensorflow_probability

    return tensorflow_probability


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Leaves any function being traced, and a version 1 graph too, which `init_scope` alone stays in."""
    with tf.init_scope(), eager_mode():
        yield
