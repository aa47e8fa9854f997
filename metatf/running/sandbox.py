"""`Sandbox`: takes the place of the world outside a graph, so that a run leaves no trace and comes to an end.

`containment.py` puts `PyFunc` ops in a copy of the graph, and those call the methods here.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from metatf.errors import RunError, RunLimitError
from metatf.meta.terms import Op
from metatf.running.arrays import Arrays, as_array
from metatf.running.effects import STAND_INS

_STEPS, _ELEMENTS = "steps of a loop", "elements"
_FIRST_LIMITS = {_STEPS: 10_000, _ELEMENTS: 2**25}
_LATER_LIMITS = {_STEPS: 1_000, _ELEMENTS: 2**25}
"""A later run may also take `_MARGIN` times what the first one took."""
_MARGIN = 10


@dataclasses.dataclass
class _Usage:
    feeds: Arrays
    allowed: dict[str, float] | None
    used: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    """The steps and elements so far, and how often each effect has happened."""
    effects: Arrays = dataclasses.field(default_factory=dict)
    identities: dict[str, int] = dataclasses.field(default_factory=dict)
    excess: str | None = None
    """The limit that it went over."""


class Sandbox:
    """Records what a run would write, makes up what it would read, and stops it if it takes too much.

    Attributes:
        cuts: Whether effects on the outside are cut out.
        bounds: Whether loops and sizes are watched.
        watches: Whether the graph has a loop or a size that is watched.
        is_blind: Whether XLA compiles one that should be watched, so that only given inputs may run.
        leader: The sandbox of the target that this one's is compared with. This one allows twice as much.
    """

    def __init__(self, cuts: bool = True, bounds: bool = True) -> None:
        self.cuts, self.bounds = cuts, bounds
        self.watches = self.is_blind = False
        self.leader: Sandbox | None = None
        self._replaced: dict[str, tuple[str, dict[str, tf.TensorSpec]]] = {}
        self._scratch: tf.Graph | None = None
        self._run: _Usage | None = None
        self._first: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def token_for(
        self,
        callback: Callable[..., object],
        replaces: str = "",
        inputs: dict[str, tf.TensorSpec] | None = None,
    ) -> str:
        """The attr with which a `PyFunc` op calls `callback`.

        `replaces` is the type of the op whose place it takes, if any, and `inputs` are what that would give.
        """
        self._scratch = self._scratch or tf.Graph()  # It keeps the callbacks alive.
        with self._scratch.as_default():
            token = tf.numpy_function(callback, [], tf.bool).op.get_attr("token").decode()
        STAND_INS[token] = self
        if replaces:
            self._replaced[token] = replaces, inputs or {}
        return token

    def replaced_in(self, ops: Iterable[Op]) -> list[tuple[str, dict[str, tf.TensorSpec]]]:
        """The type of each op that was cut out of `ops`, with the inputs that are fed for its results."""
        tokens = [op.node_def.attr["token"] for op in ops if op.type == "PyFunc"]
        return [self._replaced[token] for token in tokens if token in self._replaced]

    @contextlib.contextmanager
    def running(self, feeds: Arrays, are_given: bool) -> Iterator[tuple[Arrays, dict[str, int]]]:
        """The context of one run. It gives the `effects` and `identities` of a `Run`, as they happen."""
        if self.is_blind and not are_given:
            raise RunError("XLA compiles a loop or a size that inputs decide, so none are made up for it.")
        run = self._run = _Usage(feeds, None if are_given and self.leader is None else self._allowed())
        try:
            yield run.effects, run.identities
        except RunError:
            if run.excess is None:
                raise
        finally:
            self._run = None
        if run.excess is not None:
            raise RunLimitError(f"It was stopped at over {run.excess}.")
        if (run.used[_STEPS] or run.used[_ELEMENTS]) and (not self._first or run.allowed is None):
            self._first |= run.used

    def _allowed(self) -> dict[str, float]:
        limits = _LATER_LIMITS if self._first else _FIRST_LIMITS
        theirs = {} if self.leader is None else self.leader._allowed()
        return {
            what: max(limit, _MARGIN * self._first[what], 2 * theirs.get(what, 0))
            for what, limit in limits.items()
        }

    def use(self, steps: int, elements: float, are_kept: bool = False) -> None:
        """Count what an op is about to take. Elements that `are_kept` from step to step do not add up."""
        if (run := self._run) is None:
            return
        with self._lock:
            run.used[_STEPS] += steps
            so_far, elements = run.used[_ELEMENTS], int(min(np.nan_to_num(elements), 2**62))
            run.used[_ELEMENTS] = max(so_far, elements) if are_kept else so_far + max(elements, 0)
        for what, most in (run.allowed or {}).items():
            if run.used[what] > most:
                run.excess = f"{most:,.0f} {what}"
                raise StopIteration  # TensorFlow logs any other exception, with its traceback.

    def record(
        self, label: str, parts: Arrays, identity: int | None, reads: Sequence[str]
    ) -> list[np.ndarray]:
        """Record an effect on the object `identity`, and give the inputs that it `reads`."""
        if (run := self._run) is None:
            return []
        with self._lock:
            run.used[label] += 1
            name = label if run.used[label] == 1 else f"{label} ({run.used[label]})"
            parts = {"happens": np.True_, **parts}  # type: ignore[dict-item]
            run.effects |= {f"{name}: {key}": as_array(value).copy() for key, value in parts.items()}
            run.identities |= {} if identity is None else {name: identity}
        return [run.feeds[name].copy() for name in reads]
