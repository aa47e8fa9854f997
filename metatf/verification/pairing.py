"""Two runners, with the inputs, outputs and variables of one paired with those of the other."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from metatf.errors import TargetError
from metatf.graph.targets.types import Target
from metatf.running import ANY_ONE, Runner, runner_for
from metatf.running.arrays import Argument, Arrays, Gradients
from metatf.running.base import Run, Start
from metatf.running.functions import FunctionRunner
from metatf.running.notes import Notes, listed
from metatf.running.sandbox import ADDRESS, CALLEE

_Keys = dict[tuple[str, str], str]

_REMEMBERED_RUNS = 8


class Result(NamedTuple):
    """One thing that both targets should give."""

    name: str
    before: np.ndarray
    after: np.ndarray | str
    """The second target's value, or why there is none."""
    rerun: Callable[[Arrays], np.ndarray]
    """Gives `before` on other inputs."""
    initial: np.ndarray | None = None
    """For a variable, its value at the start."""
    position: int | None = None
    """For an output or its gradient, which of the first target's outputs it is."""
    source: str | None = None
    """For a gradient, the input or variable that it is by."""


class Pair:
    """Runs two targets. The first one's names are used for both."""

    def __init__(self, before: Runner, after: Runner, by_keyword: bool = False) -> None:
        self.before, self.after = before, after
        after.sandbox.leader = before.sandbox
        self.notes = Notes()
        keyed = self._by_key(before.input_keys, after.input_keys)
        inputs = self._paired(before.inputs, after.inputs, keyed, by_origin=not by_keyword)
        self._sources = {theirs: ours for ours, theirs in (*inputs.items(), *keyed)}
        self._merged = [theirs for ours, theirs in keyed if self._sources[theirs] != ours]
        """The second target's inputs whose keys, in several signatures, stand for two of the first's."""
        if unfed := [name for name in after.generated if name not in self._sources]:
            raise TargetError(
                f"The second target needs {listed(unfed)}, but the first one's inputs are: "
                f"{listed(before.inputs) or 'none'}. Pass a dict that feeds each by name."
            )
        for theirs, ours in self._sources.items():
            self._narrow(ours, after.inputs[theirs].shape)
        self._outputs: dict[str, str] = {}
        self._positions: dict[str, int] = {}
        self._reruns: list[Run] = []

    @classmethod
    def of(
        cls,
        before: Target,
        after: Target,
        args: Sequence[Argument] = (),
        optimize: bool = False,
        **options: Any,
    ) -> Pair:
        """Two targets, with the options of `runner_for`. A function meets one signature at most."""
        options = {"signature": ANY_ONE if callable(before) or callable(after) else None, **options}
        first = runner_for(before, args, optimize=optimize, lean=True, **options)
        return cls(first, runner_for(after, args, optimize=optimize, lean=True, like=first, **options))

    def close(self) -> None:
        self.before.close()
        self.after.close()

    @property
    def shares_variables(self) -> bool:
        """Whether the second target runs on the very variables of the first."""
        ours, theirs = (
            {each.origins.get(name) for name in each.variables} for each in (self.before, self.after)
        )
        return ours <= theirs

    @property
    def has_strangers(self) -> bool:
        """Whether each has variables of its own, which live side by side."""
        return bool(self._strangers)

    @property
    def reorders_arguments(self) -> bool:
        """Whether two functions give the same names to other positions, so that a call by keyword differs."""
        are_functions = isinstance(self.before, FunctionRunner) and isinstance(self.after, FunctionRunner)
        have_same_names = self.before.inputs.keys() == self.after.inputs.keys()
        return are_functions and have_same_names and any(a != b for a, b in self._sources.items())

    def _narrow(self, name: str, shape: tf.TensorShape) -> None:
        """Generate for an input only the shapes that both targets take."""
        spec = self.before.inputs[name]
        if name not in self.before.given and spec.shape.is_compatible_with(shape):
            both = spec.shape.merge_with(shape)
            if not spec.shape.is_subtype_of(both):
                self.before.inputs[name] = tf.TensorSpec(both, spec.dtype)
                self.notes.skip([f"other shapes of {name} than {both}"], "the second target fixes them")

    def _by_key(self, ours: _Keys, theirs: _Keys) -> list[tuple[str, str]]:
        """Our name and theirs for each key that both have. A lone signature may itself be renamed."""
        signatures = self.before.signatures, self.after.signatures
        if len(signatures[0]) == len(signatures[1]) == 1:
            theirs = {(signatures[0][0], key): name for (_, key), name in theirs.items()}
        return [(name, theirs[key]) for key, name in ours.items() if key in theirs]

    def _paired(
        self,
        ours: Iterable[str],
        theirs: Iterable[str],
        keyed: Sequence[tuple[str, str]] = (),
        by_origin: bool = True,
    ) -> dict[str, str]:
        """Each of our names with one of theirs: by key, else for the same thing, by name, or in order."""
        by_key, has_key = dict(keyed), {name for _, name in keyed}
        left = [name for name in ours if name not in by_key]
        right = dict.fromkeys(name for name in theirs if name not in has_key)
        origins = {self.after.origins.get(name): name for name in right} if by_origin else {}
        origins.pop(None, None)
        pairs = {name: origins[key] for name in left if (key := self.before.origins.get(name)) in origins}
        taken = set(pairs.values())
        pairs |= {name: name for name in left if name not in pairs and name in right and name not in taken}
        taken = set(pairs.values())
        our_rest = [name for name in left if name not in pairs]
        their_rest = [name for name in right if name not in taken]
        if our_rest and len(our_rest) == len(their_rest):
            guessed = dict(zip(our_rest, their_rest, strict=True))
            self.notes.append(f"Paired in order: {listed(f'{a} with {b}' for a, b in guessed.items())}.")
            pairs |= guessed
        return by_key | pairs

    @functools.cached_property
    def _variables(self) -> dict[str, str]:
        ours, theirs = self.before.variables, self.after.variables
        if sorted(map(_words, ours)) == sorted(map(_words, theirs)):  # as in two instances of one model
            ours, theirs = sorted(ours, key=_words_and_numbers), sorted(theirs, key=_words_and_numbers)
        return self._paired(ours, theirs)

    @functools.cached_property
    def _strangers(self) -> dict[str, str]:
        """Those of `_variables` that are two variables, and live side by side."""
        return {
            ours: theirs
            for ours, theirs in self._variables.items()
            if ours in self.before.homes
            and self.before.homes[ours] == self.after.homes.get(theirs)
            and self.before.origins[ours] != self.after.origins[theirs]
        }

    @functools.cached_property
    def _counterparts(self) -> dict[str, str | None]:
        """The variable whose change each of ours is compared with. Strangers must be named for one role."""
        names = [*self.before.variables, *self.after.variables]
        scopes = {word for name in names for word in _words(name.rpartition("/")[0])}

        def role(name: str) -> list[str]:
            # An optimizer spells the scopes out in the names of its slots.
            return [word for word in _words(name.rpartition("/")[2]) if word not in scopes]

        unlike = [ours for ours, theirs in self._strangers.items() if role(ours) != role(theirs)]
        return {**self._variables, **dict.fromkeys(unlike)}

    def doubts(self, runs: Iterable[Run]) -> list[str]:
        """Why agreement in these runs of the first target may mean little."""
        written = [name for run in runs for name in run.updates]
        guessed = [name for name in written if name in self._strangers and self._counterparts[name]]
        if not guessed:
            return []
        return [f"Each target changes variables of its own, taken for counterparts: {listed(guessed)}."]

    def _feeds_after(self, feeds: Arrays) -> Arrays:
        return self.after.given | {name: feeds[source] for name, source in self._sources.items()}

    def run_after(self, feeds: Arrays, start: Start | None = None) -> Run | str:
        """What the second target gives on the first one's inputs and state, or why it fails."""
        if self._merged:
            return (
                f"the second target's signatures feed {listed(self._merged)} by other keys than the first's"
            )
        try:
            start = {self._variables.get(name, name): value for name, value in (start or {}).items()}
            return Run.of(self.after, self._feeds_after(feeds), start)
        except TargetError as error:
            return f"only the second target fails. {error}"

    def gradients_after(self, feeds: Arrays) -> Gradients | str:
        try:
            return self.after.gradients(self._feeds_after(feeds))
        except TargetError as error:
            return f"only the second target fails. {error}"

    def values(self, old: Run, new: Run | str) -> list[Result]:
        """The outputs, the variables that either target changes, and what else either does."""
        if isinstance(new, str):
            outputs = old.outputs or {"output": np.zeros(())}
            return [Result(name, value, new, self._output(name, old)) for name, value in outputs.items()]
        keyed = self._by_key(self.before.output_keys, self.after.output_keys)
        keyed += [(name, _as_exported(name)) for name in old.outputs if name not in new.outputs]
        keyed = [(ours, theirs) for ours, theirs in keyed if ours in old.outputs and theirs in new.outputs]
        self._outputs = self._paired(old.outputs, new.outputs, keyed, by_origin=False)
        self._positions = {name: position for position, name in enumerate(old.outputs)}
        if len(new.outputs) > len(old.outputs):
            added = [name for name in new.outputs if name not in self._outputs.values()]
            self.notes.append(f"Only the second target has {listed(added)}.")
        results = []
        for name, value in old.outputs.items():
            after = (
                new.outputs[self._outputs[name]] if name in self._outputs else "the second target lacks it"
            )
            results.append(
                Result(name, value, after, self._output(name, old), position=self._positions[name])
            )
        return [*results, *self._updates(old, new), *self._effects(old, new)]

    def _effects(self, old: Run, new: Run) -> Iterator[Result]:
        for name, value in (new.effects | old.effects).items():
            after: np.ndarray | str
            if name not in old.effects or name not in new.effects:
                if name.endswith(f": {ADDRESS}"):  # A stored target's resources have none.
                    continue
                after = f"only the {'first' if name in old.effects else 'second'} target does this"
            elif name.endswith(f": {ADDRESS}") and value != new.effects[name]:
                after = "each target does this to another object"
            elif name.endswith(f": {CALLEE}") and value != new.effects[name]:
                after = "each target calls another Python function, and a check runs neither"
            else:
                after = new.effects[name]
            yield Result(name, value, after, self._effect(name, old, value))

    def _updates(self, old: Run, new: Run) -> Iterator[Result]:
        theirs = dict(new.updates)
        for name, value in old.updates.items():
            counterpart = self._counterparts.get(name, name)
            after = theirs.pop(counterpart or "", "only the first target changes it")
            initial = old.initial[name]
            yield Result(f"variable {name}", value, after, self._update(name, old, initial), initial)
        for name, value in theirs.items():
            initial = new.initial[name]
            problem = "only the second target changes it"
            yield Result(f"variable {name}", value, problem, self._update(name, old, initial), initial)

    def gradients(self, old: Gradients, new: Gradients | str) -> list[Result]:
        """The gradients that either has, with zeros for one that is missing. Call `values` first."""
        if isinstance(new, str):
            return [Result("gradients", np.zeros(()), new, lambda feeds: np.zeros(()))]
        outputs = {theirs: ours for ours, theirs in self._outputs.items()}
        sources = self._sources | {theirs: ours for ours, theirs in self._variables.items()}
        new = {(outputs[y], sources[x]): v for (y, x), v in new.items() if y in outputs and x in sources}
        # A frozen copy has no variables to differentiate by.
        kept = {*self.before.inputs, *(self.before.variables if self.after.variables else ())}
        results = []
        for key in (key for key in old | new if key[1] in kept):
            zeros = np.zeros_like(old[key] if key in old else new[key])
            name = f"gradient of {key[0]} by {key[1]}"
            values = old.get(key, zeros), new.get(key, zeros)
            position = self._positions.get(key[0])
            results.append(
                Result(name, *values, self._gradient(key, zeros), position=position, source=key[1])
            )
        return results

    def _output(self, name: str, old: Run) -> Callable[[Arrays], np.ndarray]:
        return lambda feeds: self._rerun(feeds, old.start).outputs[name]

    def _update(self, name: str, old: Run, initial: np.ndarray) -> Callable[[Arrays], np.ndarray]:
        return lambda feeds: self._rerun(feeds, old.start).updates.get(name, initial)

    def _effect(self, name: str, old: Run, value: np.ndarray) -> Callable[[Arrays], np.ndarray]:
        return lambda feeds: self._rerun(feeds, old.start).effects.get(name, value)

    def _gradient(self, key: tuple[str, str], zeros: np.ndarray) -> Callable[[Arrays], np.ndarray]:
        return lambda feeds: self.before.gradients(feeds).get(key, zeros)

    def _rerun(self, feeds: Arrays, start: Start) -> Run:
        """Each output of a run asks for the same few further runs, so the last ones are remembered."""
        for run in self._reruns:
            starts_alike = run.start is start or not (run.start or start)
            if starts_alike and all(np.array_equal(run.feeds[name], value) for name, value in feeds.items()):
                return run
        self._reruns = [*self._reruns[1 - _REMEMBERED_RUNS :], Run.of(self.before, feeds, start)]
        return self._reruns[-1]


def _as_exported(output: str) -> str:
    """The name of a function's lone or numbered result, once `add_outputs` has given it a key."""
    numbered = re.fullmatch(r"output(?:\[(\d+)\])?", output)
    return f"output['output_{numbered[1] or 0}']" if numbered else output


def _words(name: str) -> list[str]:
    """The words of a name, without the numbers that tell one instance of a model from another."""
    return re.findall(r"[^\W\d_]+", name)


def _words_and_numbers(name: str) -> tuple[list[str], list[list[int]]]:
    """Sorts `dense/kernel` before `dense_2/kernel`, and that before `dense_10/kernel`."""
    return _words(name), [list(map(int, re.findall(r"\d+", part))) for part in re.split(r"[^\W\d_]+", name)]
