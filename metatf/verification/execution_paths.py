"""What `verify` runs: each trace, signature and saved function, in each way that TensorFlow would run it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from metatf._text import listed
from metatf.errors import TargetError
from metatf.graph import TFlowMetaGraph
from metatf.graph.targets import Adapter, Target, adapter_for
from metatf.meta.terms import Op, constant_value
from metatf.running import ANY_ONE, Argument, Loader, Notes, SavedModelFolder, own_signatures, runner_for
from metatf.verification import changes, values
from metatf.verification.comparison import Comparison, failure, unchecked
from metatf.verification.pairing import Pair
from metatf.verification.traces import in_training, traces_for_both, traces_of


class Task(NamedTuple):
    """One thing to run in both targets."""

    pair: Pair
    name: str
    """What a report calls it, if it is skipped."""
    prefix: str = ""
    """What a report puts before the names of its outputs."""
    is_extra: bool = False
    """Whether it is beside the model's main work, as a saved function is."""
    is_needed: bool = True
    """Whether the targets cannot be said to agree unless it is compared."""


class ExecutionPath(NamedTuple):
    """Tasks that are loaded together, and the name of TensorFlow's loader that runs them, if any."""

    tasks: list[Task]
    loader: str = ""


class Planner(contextlib.ExitStack):
    """Finds the ways to run two targets. Closing it removes the models that it saved for the loaders.

    Attributes:
        optimize: Whether the paths that it gives next use Grappler.
        problems: What is wrong without a run, such as a lost signature, by name.
    """

    def __init__(
        self, before: Target, after: Target, args: Sequence[Argument], notes: Notes, **options: Any
    ) -> None:
        """`options` are for `runner_for`."""
        super().__init__()
        self._targets, self._args, self._notes, self._options = (before, after), args, notes, options
        self._before, self._after = adapters = adapter_for(before), adapter_for(after)
        self._models = [each.stored if each.stored and each.stored.bundle else None for each in adapters]
        self._folders: dict[int, SavedModelFolder] = {}
        self.optimize = False
        self.problems: dict[str, Comparison] = {}

    def through_tensorflow(self) -> Iterator[ExecutionPath]:
        """Through the loaders for a SavedModel, and through the importer for another stored graph."""
        if all(self._models):
            yield from self._of_saved_models()
        elif any(self._models):
            yield from self._of_one_saved_model(is_first=self._models[0] is not None)
        else:
            tasks = self.as_copies(imports=True)
            yield ExecutionPath(tasks)
            yield ExecutionPath([_by_keyword(task) for task in tasks if task.pair.reorders_arguments])
            yield from self._with_defaults_fed(tasks[0].pair)
            yield ExecutionPath(self._in_training(tasks[0].pair))
        stored = self._before.stored
        if not (self._are_whole_graphs and stored and own_signatures(stored)):
            return
        if steps := changes.changed_steps(stored, self._after.meta_graph()):
            name = f"what no signature gives ({listed(steps, 3)})"
            pair = self._pairing(self._args, steps=steps)
            yield ExecutionPath(self._extra(name, "outside the signatures: ", pair))

    @property
    def has_fallback(self) -> bool:
        """Whether a copy of the first target's nodes may run, even though TensorFlow refuses the whole."""
        stored = self._before.stored
        if stored and stored.shell.object_graph_def.nodes and not own_signatures(stored):
            return False  # Only its functions compute anything.
        return any(self._models) or bool(stored and stored.shell.collection_def)

    def as_copies(self, imports: bool = False) -> list[Task]:
        """Copies of just the ops that run, with their random ops seeded; or whole graphs, if it `imports`."""
        tasks = self._traces(imports)
        main = tasks[0].pair.before
        if not (self._are_whole_graphs and main.notes.skipped):
            return tasks
        # Add what the main run leaves out: signatures whose inputs are not all fed, or else changed steps.
        before = self._before.meta_graph()
        if main.signatures:
            keys = own_signatures(before)
            rest = {f"the signature {key}": self._pairing((), signature=key) for key in keys}
        else:
            steps = changes.changed_steps(before, self._after.meta_graph())
            rest = {step: self._pairing(self._args, steps=[step]) for step in steps}
        for name, pair in rest.items():
            if main.notes.skipped.pop(name, None) is not None:
                tasks += self._extra(name, f"{name}: ", pair)
        return tasks

    @property
    def _are_whole_graphs(self) -> bool:
        return self._before.is_whole_graph and self._after.is_whole_graph

    def _pairing(self, args: Sequence[Argument], trace: Target = None, **options: Any) -> Callable[[], Pair]:
        """A function that pairs the targets, or one `trace` of the first with the second."""
        before, after = self._targets if trace is None else (trace, self._targets[1])
        return lambda: Pair.of(before, after, args, self.optimize, **options, **self._options)

    def _folder(self, side: int) -> SavedModelFolder:
        if side not in self._folders and (model := self._models[side]) is not None:
            self._folders[side] = self.enter_context(SavedModelFolder(model))
        return self._folders[side]

    def _extra(self, name: str, prefix: str, pair: Callable[[], Pair], is_needed: bool = True) -> list[Task]:
        """A task beside the main work; or none, with a note, if its pair cannot be made."""
        try:
            return [Task(pair(), name, prefix, True, is_needed)]
        except TargetError as error:
            self._leave_out(name, str(error), is_needed)
            return []

    def _leave_out(self, name: str, reason: str, is_needed: bool) -> None:
        self._notes.skip([name], reason)
        if is_needed:
            self.problems[name] = unchecked(name, reason)

    def _lacks(self, name: str) -> None:
        self.problems[name] = failure(name, "the second target lacks it")

    def _traces(self, imports: bool) -> list[Task]:
        traces = [] if self._args else traces_for_both(self._before, self._after)
        if len(traces) < 2:
            pair = self._pairing(self._args, imports=imports)()
            if self._args:
                self._skip_other_traces(self._before, pair, "the arguments do not fit them")
            return [Task(pair, "the graph")]
        tasks: list[Task] = []
        errors, after = [], self._targets[1]
        for number, trace in enumerate(traces, 1):
            name = f"trace {number}"
            is_matched = self._after.function is after or (not tasks and _fits(trace, after))
            try:
                if not is_matched:
                    raise TargetError("the second target has one graph")
                tasks.append(Task(self._pairing((), trace, imports=imports)(), name, f"{name}: "))
            except TargetError as error:
                errors.append(error)
                self._leave_out(name, str(error), is_needed=is_matched)
        if not tasks:
            raise errors[0]
        return tasks

    def _skip_other_traces(self, function: Adapter, pair: Pair, reason: str) -> None:
        traces = enumerate(traces_of(function), 1)
        self._notes.skip((f"trace {n}" for n, trace in traces if trace is not pair.before.program), reason)

    def _with_defaults_fed(self, main: Pair) -> Iterator[ExecutionPath]:
        """The graph again for each input that has a default, such as a flag for training, with that fed."""

        def pair(name: str) -> Pair:
            if name not in main.after.defaults:
                raise TargetError("the second target has no such input")
            value = _other_than_default(main.before.defaults[name])
            return self._pairing([dict(*self._args) | {name: value}])()

        for name in main.before.defaults:
            make = functools.partial(pair, name)
            yield ExecutionPath(self._extra(f"other values of {name}", f"with {name} fed: ", make, False))

    def _in_training(self, main: Pair) -> list[Task]:
        """Two Keras models again, with `training=True`."""
        models = self._before.keras_model, self._after.keras_model

        def pair() -> Pair:
            before, after = map(in_training, models, (main.before, main.after))
            trained = Pair.of(before, after, self._args, self.optimize, fixed_draws=True)
            if not trained.shares_variables:
                raise TargetError("each model has weights and random seeds of its own")
            return trained

        tasks = [] if None in models else self._extra("training=True", "in training: ", pair, is_needed=False)
        return [task._replace(is_needed=True) for task in tasks]

    def _of_saved_models(self) -> Iterator[ExecutionPath]:
        before, after = self._folder(0).model, self._folder(1).model
        yield from self._through_loaders(before, after, "")
        assert before.bundle is not None and after.bundle is not None
        theirs = {graph.tags: graph for graph in after.bundle.others}
        for position, old in enumerate(before.bundle.others if before.bundle.edits_others else ()):
            tags = ",".join(old.tags)
            if old.tags not in theirs:
                self._lacks(f"the meta graph {tags}")
            elif own_signatures(old):
                yield from self._through_loaders(old, theirs[old.tags], f"[{tags}] ")
            else:
                yield ExecutionPath(self._without_signatures(position, tags))

    def _through_loaders(
        self, old: TFlowMetaGraph, new: TFlowMetaGraph, prefix: str
    ) -> Iterator[ExecutionPath]:
        ours = self._folder(0).loaders(old, self.optimize, [old, new])
        for first, second in zip(ours, self._folder(1).loaders(new, self.optimize, [old, new]), strict=True):
            signatures = self._signatures(first, second, prefix) if own_signatures(old) else ()
            yield ExecutionPath([*signatures, *self._functions(first, second, prefix)], first.name)
            if not (own_signatures(old) or self.optimize):
                self._only_load(first, second)

    def _without_signatures(self, position: int, tags: str) -> list[Task]:
        """A further meta graph that gives a loader nothing to run, such as one for training, as a copy."""
        # Take the models as they were given. Those in the folders call the folders' own sandboxes.
        ours, theirs = (model.bundle.others for model in self._models)  # type: ignore[union-attr]
        old = ours[position]
        new = next(graph for graph in theirs if graph.tags == old.tags)
        planner = Planner(old, new, (), self._notes)
        planner.optimize, planner.problems = self.optimize, self.problems
        try:
            tasks = [] if list(old.ops) == list(new.ops) else planner.as_copies()
        except TargetError as error:
            self._leave_out(f"the meta graph {tags}", str(error), is_needed=True)
            return []
        return [Task(task.pair, f"[{tags}] {task.name}", f"[{tags}] {task.prefix}", True) for task in tasks]

    def _only_load(self, first: Loader, second: Loader) -> None:
        """A model without signatures gives a loader nothing to run, but it must still load."""
        name = f"loading {first.name}"
        for loader in first, second:
            try:
                with contextlib.closing(loader):
                    loader.load()
            except TargetError as error:
                if loader is second:
                    self.problems[name] = failure(name, f"only the second target fails. {error}")
                else:
                    self._notes.skip([name], f"the first target fails ({str(error).rstrip('.')})")
                return

    def _signatures(self, first: Loader, second: Loader, prefix: str) -> Iterator[Task]:
        ours, theirs = first.runners(self._args, is_strict=not prefix), own_signatures(second.stored).keys()
        is_one_renamed = len(ours) == len(theirs) == 1 and theirs.isdisjoint(first.stored.signatures)
        for key, runner in ours.items():
            name, their_key = f"the signature {prefix}{key}", next(iter(theirs)) if is_one_renamed else key
            if their_key in theirs:
                other = second.runner(self._args if runner.given else (), their_key)
                yield Task(Pair(runner, other), name, prefix, is_extra=bool(prefix))
            else:
                self._lacks(name)

    def _functions(self, first: Loader, second: Loader, prefix: str) -> Iterator[Task]:
        if first.name != second.name:
            return  # One model is so large that only a copy of its main graph runs.
        before, after, theirs = first.stored, second.stored, second.functions()
        by_signature = {(each.path, each.signature): each for each in theirs.values()}
        for label, ours in first.functions().items():
            name = f"the function {prefix}{label}"
            other = by_signature.get((ours.path, ours.signature))
            if other is None and changes.is_lost_to_freezing(before, after, ours.name):
                self._notes.skip([name], "the second target is frozen, and cannot train")
            elif (other := other or theirs.get(label)) is None:
                self._lacks(name)
            else:
                by_name = changes.have_same_draws(before, after, ours.name, other.name)
                yield from self._extra(
                    name,
                    f"{prefix}{label}: ",
                    lambda: Pair(ours.runner(self._args, by_name), other.runner((), by_name)),  # noqa: B023
                    is_needed=not changes.is_same_function(before, after, ours.name, other.name),
                )

    def _of_one_saved_model(self, is_first: bool) -> Iterator[ExecutionPath]:
        """One signature, against a target of another kind."""
        model, other = (self._before, self._after) if is_first else (self._after, self._before)
        count = len(own_signatures(model.meta_graph()))
        if not count or (is_first and not other.is_function and count > 1):
            self._notes.skip(["TensorFlow's loaders"], "no one signature stands for the other target")
            return
        folder, target = self._folder(0 if is_first else 1), self._targets[1 if is_first else 0]
        args = () if other.is_function and not is_first else self._args
        runner_of_other = functools.partial(
            runner_for, target, self._args, optimize=self.optimize, signature=ANY_ONE, imports=True, lean=True
        )
        for loader in folder.loaders(folder.model, self.optimize, [folder.model]):
            runner = None if is_first else runner_of_other()
            loaded = loader.runner(args, ANY_ONE, is_strict=is_first, like=runner)
            self._notes.include(loaded.notes)
            pair = Pair(runner, loaded) if runner else Pair(loaded, runner_of_other(like=loaded))
            yield ExecutionPath([Task(pair, f"the signature {loaded.signatures[0]}")], loader.name)
        if not is_first:
            self._skip_other_traces(other, pair, "only one signature ran")


def _by_keyword(task: Task) -> Task:
    pair = Pair(task.pair.before, task.pair.after, by_keyword=True)
    return Task(pair, f"{task.name} by keyword", f"{task.prefix}by keyword: ", is_extra=True)


def _fits(trace: tf.types.experimental.ConcreteFunction, other: Target) -> bool:
    """Whether a trace can be compared with a target that has a single graph."""
    ours, theirs = (list(runner_for(each, signature=ANY_ONE).inputs.values()) for each in (trace, other))
    return len(ours) != len(theirs) or all(map(tf.TensorSpec.is_compatible_with, ours, theirs))


def _other_than_default(op: Op) -> np.ndarray:
    """A value for a `PlaceholderWithDefault`, in the shape of its default."""
    default = op.flat[0]
    if default.dtype.is_bool and (value := constant_value(default)) is not None:
        return np.asarray(~value)
    if default.dtype == tf.string or default.shape.dims is None or None in default.shape.dims:
        raise TargetError("no value could be generated for it")
    style = "centered" if default.dtype.is_integer else "unit"
    return values.draw(default.dtype.base_dtype, default.shape.dims, style, np.random.default_rng(0))
