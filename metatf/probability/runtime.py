"""TensorFlow Probability's modules."""

from __future__ import annotations

import importlib
from typing import Any


class _LazyModule:
    """A module of TensorFlow Probability, which is imported on first use because that takes seconds."""

    def __init__(self, name: str) -> None:
        self._path = f"tensorflow_probability.python.{name}"

    def __getattr__(self, name: str) -> object:
        return getattr(importlib.import_module(self._path), name)


tfd: Any = _LazyModule("distributions")
tfb: Any = _LazyModule("bijectors")
tfp_random: Any = _LazyModule("random")
