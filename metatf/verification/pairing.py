"""Two runners, with the inputs, outputs and variables of one paired with those of the other."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from metatf._text import listed
from metatf.errors import TargetError
from metatf.graph.targets import Target
from metatf.running import ANY_ONE, Argument, Arrays, Notes, Run, Runner, runner_for

_Keys = dict[tuple[str, str], str]

_NOTHING = np.zeros(())


class Result(NamedTuple):
    """One thing that both targets should give."""

    name: str
    before: np.ndarray
    after: np.ndarray | str
    """The second target's value, or why there is none."""
    initial: np.ndarray | None = None
    """For a variable, its value at the start."""
    is_gradient: bool = False


class Pair:
    """Runs two targets. The first one's names are used for both."""

    def __init__(self, before: Runner, after: Runner, by_keyword: bool = False) -> None:
        self.before, self.after, self.by_keyword = before, after, by_keyword
        if after.sandbox is not before.sandbox:
            after.sandbox.leader = before.sandbox
        self.notes = Notes()
        keyed = self._by_key(before.input_keys, after.input_keys)
        inputs = self._paired(before.inputs, after.inputs, keyed, by_origin=not by_keyword)
        self._sources = {theirs: ours for ours, theirs in (*inputs.items(), *keyed)}
        """For each input of the second target, the input of the first whose value it takes."""
        self._merged = [theirs for ours, theirs in keyed if self._sources[theirs] != ours]
        """The second target's inputs that two signatures would feed from two different inputs."""
        if unfed := [name for name in after.generated if name not in self._sources]:
            raise TargetError(
                f"The second target needs {listed(unfed)}, but the first one's inputs are: "
                f"{listed(before.inputs) or 'none'}. Pass a dict that feeds each by name."
            )
        for theirs, ours in self._sources.items():
            self._narrow(ours, after.inputs[theirs].shape)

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

    @property
    def shares_variables(self) -> bool:
        """Whether the second target runs on the very variables of the first."""
        ours, theirs = (
            {each.origins.get(name) for name in each.variables} for each in (self.before, self.after)
        )
        return ours <= theirs

    @property
    def reorders_arguments(self) -> bool:
        """Whether two functions give the same names to other positions, so that a call by keyword differs."""
        are_functions = self.before.is_function and self.after.is_function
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
            self.notes.remarks.append(
                f"Paired in order: {listed(f'{a} with {b}' for a, b in guessed.items())}."
            )
            pairs |= guessed
        return by_key | pairs

    @functools.cached_property
    def _variables(self) -> dict[str, str]:
        ours, theirs = self.before.variables, self.after.variables
        if sorted(map(_words, ours)) == sorted(map(_words, theirs)):  # as in two instances of one model
            ours, theirs = sorted(ours, key=_words_and_numbers), sorted(theirs, key=_words_and_numbers)
        return self._paired(ours, theirs)

    @functools.cached_property
    def separate_variables(self) -> dict[str, str]:
        """The variables that have the same role in both targets, but are two different live objects."""
        return {
            ours: theirs
            for ours, theirs in self._variables.items()
            if ours in self.before.homes
            and self.before.homes[ours] is self.after.homes.get(theirs, ...)
            and self.before.origins[ours] != self.after.origins[theirs]
        }

    @functools.cached_property
    def _counterparts(self) -> dict[str, str | None]:
        """The variable whose change each of ours is compared with. Separate ones must have like names."""
        names = [*self.before.variables, *self.after.variables]
        scopes = {word for name in names for word in _words(name.rpartition("/")[0])}

        def role(name: str) -> list[str]:
            # An optimizer spells the scopes out in the names of its slots.
            return [word for word in _words(name.rpartition("/")[2]) if word not in scopes]

        unlike = [ours for ours, theirs in self.separate_variables.items() if role(ours) != role(theirs)]
        return {**self._variables, **dict.fromkeys(unlike)}

    def doubts(self, runs: Iterable[Run]) -> list[str]:
        """Why agreement in these runs of the first target may mean little."""
        written = [name for run in runs for name in run.updates]
        guessed = [name for name in written if name in self.separate_variables and self._counterparts[name]]
        if not guessed:
            return []
        return [f"Each target changes variables of its own, taken for counterparts: {listed(guessed)}."]

    def rerun(self, run: Run) -> Arrays:
        """What the first target gives on a run's feeds and overrides."""
        new = self.before.run(run.feeds, run.overrides)
        new.gradients = None if run.gradients is None else self.before.gradients(run.feeds)
        return new.results

    def run_after(self, run: Run) -> Run | str:
        """What the second target gives in place of a run of the first, or why it fails."""
        if self._merged:
            return (
                f"the second target's signatures feed {listed(self._merged)} by other keys than the first's"
            )
        feeds = self.after.given | {name: run.feeds[source] for name, source in self._sources.items()}
        try:
            new = self.after.run(feeds, {self._variables.get(n, n): v for n, v in run.overrides.items()})
            new.gradients = None if run.gradients is None else self.after.gradients(feeds)
        except TargetError as error:
            return f"only the second target fails. {error}"
        return new

    def results(self, old: Run, new: Run | str, one_sided: bool = True) -> list[Result]:
        """All that either run gave. Unless `one_sided`, a variable counts only if both changed it."""
        if isinstance(new, str):
            return [Result(name, value, new) for name, value in (old.outputs or {"output": _NOTHING}).items()]
        keyed = self._by_key(self.before.output_keys, self.after.output_keys)
        keyed += [(name, _as_exported(name)) for name in old.outputs if name not in new.outputs]
        keyed = [(ours, theirs) for ours, theirs in keyed if ours in old.outputs and theirs in new.outputs]
        names = self._paired(old.outputs, new.outputs, keyed, by_origin=False)
        if len(new.outputs) > len(old.outputs):
            added = [name for name in new.outputs if name not in names.values()]
            self.notes.remarks.append(f"Only the second target has {listed(added)}.")
        outputs = [
            Result(name, value, new.outputs[names[name]] if name in names else "the second target lacks it")
            for name, value in old.outputs.items()
        ]
        updates = [each for each in self._updates(old, new) if one_sided or not isinstance(each.after, str)]
        return [*outputs, *updates, *_effects(old, new), *self._gradients(old, new, names)]

    def _updates(self, old: Run, new: Run) -> Iterator[Result]:
        theirs = dict(new.updates)
        for name, value in old.updates.items():
            after = theirs.pop(self._counterparts.get(name, name) or "", "only the first target changes it")
            yield Result(f"variable {name}", value, after, old.initial[name])
        for name, value in theirs.items():
            yield Result(f"variable {name}", value, "only the second target changes it", new.initial[name])

    def _gradients(self, old: Run, new: Run, output_names: dict[str, str]) -> Iterator[Result]:
        """The gradients that either run has, with zeros for one that the other lacks."""
        if old.gradients is None or new.gradients is None:
            return
        outputs = {theirs: ours for ours, theirs in output_names.items()}
        sources = self._sources | {theirs: ours for ours, theirs in self._variables.items()}
        theirs = {
            (outputs[y], sources[x]): v
            for (y, x), v in new.gradients.items()
            if y in outputs and x in sources
        }
        # A frozen copy has no variables to differentiate by.
        kept = {*self.before.inputs, *(self.before.variables if self.after.variables else ())}
        for key, value in (old.gradients | theirs).items():
            if key[1] in kept:
                before, after = (each.get(key, np.zeros_like(value)) for each in (old.gradients, theirs))
                yield Result(Run.gradient_name(*key), before, after, is_gradient=True)


def _effects(old: Run, new: Run) -> Iterator[Result]:
    for name, identity in old.identities.items():
        if new.identities.get(name, identity) != identity:  # A stored target's resources have no identity.
            python = "calls another Python function, and a check runs neither"
            yield Result(
                name, _NOTHING, f"each target {python if 'PyFunc' in name else 'does this to another object'}"
            )
    for name, value in old.effects.items():
        yield Result(name, value, new.effects.get(name, "only the first target does this"))
    for name in (name for name in new.effects if name not in old.effects):
        yield Result(name, new.effects[name], "only the second target does this")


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
