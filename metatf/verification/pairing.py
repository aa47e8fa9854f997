"""Two runners, with the inputs, outputs and variables of one paired with those of the other."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from metatf.errors import TargetError
from metatf.running import ANY_ONE, runner_for
from metatf.running.base import Arrays, listed


class Result(NamedTuple):
    """One thing that both targets should give."""

    name: str
    before: np.ndarray
    after: np.ndarray | str
    """The second target's value, or why there is none."""
    rerun: Callable[[Arrays], np.ndarray]
    """Gives `before` on other inputs."""


class Pair(contextlib.ExitStack):
    """Runs two targets as they are written. The first one's names are used for both."""

    def __init__(self, before: Any, after: Any, args: Sequence[Any] = ()) -> None:
        super().__init__()
        # A function is one signature at most.
        options: Any = {
            "optimize": False,
            "signature": ANY_ONE if callable(before) or callable(after) else None,
        }
        with contextlib.ExitStack() as opened:
            self.before = opened.enter_context(runner_for(before, args, **options))
            self.after = opened.enter_context(runner_for(after, args, like=self.before, **options))
            self.notes: list[str] = []
            inputs = self._paired(self.before.inputs, self.after.inputs)
            self._sources = {theirs: ours for ours, theirs in inputs.items()}
            unfed = [name for name in self.after.inputs if name not in {**self._sources, **self.after.given}]
            if unfed:
                raise TargetError(
                    f"The second target needs {listed(unfed)}, but the first one's inputs are: "
                    f"{listed(self.before.inputs) or 'none'}. Pass a dict that feeds each by name."
                )
            self.push(opened.pop_all())
        self._outputs: dict[str, str] = {}
        self._variables = self._paired(self.before.variables, self.after.variables)

    def _paired(self, ours: Iterable[str], theirs: Iterable[str], by_origin: bool = True) -> dict[str, str]:
        """Each of our names with one of theirs: for the same thing, else the same name, else in order."""
        left, right = list(ours), dict.fromkeys(theirs)
        origins = {self.after.origins.get(name): name for name in right} if by_origin else {}
        origins.pop(None, None)
        pairs = {name: origins[key] for name in left if (key := self.before.origins.get(name)) in origins}
        taken = set(pairs.values())
        pairs |= {name: name for name in left if name not in pairs and name in right and name not in taken}
        taken = set(pairs.values())
        others = [name for name in left if name not in pairs], [name for name in right if name not in taken]
        if others[0] and len(others[0]) == len(others[1]):
            guessed = dict(zip(*others, strict=True))
            self.notes.append(f"Paired in order: {listed(f'{a} with {b}' for a, b in guessed.items())}.")
            pairs |= guessed
        return pairs

    def _feeds_after(self, feeds: Arrays) -> Arrays:
        return self.after.given | {name: feeds[source] for name, source in self._sources.items()}

    def values(self, feeds: Arrays) -> list[Result]:
        """The outputs, and the variables that either target changes."""
        old, old_updates = self.before(feeds), self.before.updates
        try:
            new, new_updates = self.after(self._feeds_after(feeds)), self.after.updates
        except TargetError as error:
            return list(self._failed(old or {"output": np.zeros(())}, error))
        self._outputs = self._paired(old, new, by_origin=False)
        added = [name for name in new if name not in self._outputs.values()] if len(new) > len(old) else []
        self.notes += [f"Only the second target has {listed(added)}."] * bool(added)
        results = [
            Result(
                name,
                value,
                new.get(self._outputs.get(name, ""), "the second target lacks it"),
                self._rerun(name),
            )
            for name, value in old.items()
        ]
        return results + list(self._updates(old_updates, new_updates))

    def _rerun(self, name: str) -> Callable[[Arrays], np.ndarray]:
        return lambda feeds: self.before(feeds)[name]

    def _updates(self, old: Arrays, new: Arrays) -> Iterator[Result]:
        theirs = dict(new)
        for name, value in old.items():
            after = theirs.pop(self._variables.get(name, name), "only the first target changes it")
            yield Result(f"variable {name}", value, after, lambda _, value=value: value)  # type: ignore[misc]
        for name, value in theirs.items():
            yield Result(
                f"variable {name}", value, "only the second target changes it", lambda _: np.zeros(())
            )

    def gradients(self, feeds: Arrays) -> list[Result]:
        """The gradients that either has, with zeros for one that is missing. Call `values` first."""
        old = self.before.gradients(feeds)
        try:
            new = self.after.gradients(self._feeds_after(feeds))
        except TargetError as error:
            return list(self._failed({"gradients": np.zeros(())}, error))
        outputs = {theirs: ours for ours, theirs in self._outputs.items()}
        sources = self._sources | {theirs: ours for ours, theirs in self._variables.items()}
        new = {(outputs[y], sources[x]): v for (y, x), v in new.items() if y in outputs and x in sources}
        # A frozen copy has no variables to differentiate by.
        kept = {*self.before.inputs, *(self.before.variables if self.after.variables else ())}
        results = []
        for key in (key for key in old | new if key[1] in kept):
            zeros = np.zeros_like(old[key] if key in old else new[key])

            def rerun(other: Arrays, key: tuple[str, str] = key, zeros: np.ndarray = zeros) -> np.ndarray:
                return self.before.gradients(other).get(key, zeros)

            name = f"gradient of {key[0]} by {key[1]}"
            results.append(Result(name, old.get(key, zeros), new.get(key, zeros), rerun))
        return results

    def _failed(self, old: Mapping[str, np.ndarray], error: Exception) -> Iterator[Result]:
        for name, value in old.items():
            yield Result(name, value, f"only the second target fails. {error}", self._rerun(name))
