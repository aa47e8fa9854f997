"""What `verify` runs: each trace, signature and saved function, in each way that TensorFlow would run it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from metatf.errors import TargetError
from metatf.extend import (
    ANY_ONE,
    Argument,
    Folder,
    Notes,
    PythonLoader,
    Runner,
    SavedFunctionRunner,
    SessionLoader,
    Target,
    feeding_of_graph,
    feeds_in,
    in_training,
    is_keras_model,
    own_signatures,
    reaches_outside,
    refuse_to_guess_paths,
    runner_for,
    samples,
    traces_for_both,
    traces_of,
)
from metatf.graph import TFlowMetaGraph
from metatf.verification.pairing import Pair

Loader = SessionLoader | PythonLoader

_MOST_DEFAULTS = 4


@dataclasses.dataclass(frozen=True)
class Part:
    """One thing to run in both targets."""

    pair: Pair
    name: str
    """What a report calls it, should it be skipped."""
    prefix: str = ""
    """What a report puts before the names of its outputs."""
    is_extra: bool = False
    """Whether it is beside the model's main work, as a saved function is."""


@dataclasses.dataclass(frozen=True)
class Route:
    """Parts that are loaded together."""

    parts: list[Part]
    how: str = ""
    is_loader: bool = False
    """Whether it is one of TensorFlow's loaders, which seed no random op."""


class Routes(contextlib.ExitStack):
    """The ways to run two targets. Closing it removes what was saved for them."""

    def __init__(self, before: Target, after: Target, args: Sequence[Argument], notes: Notes) -> None:
        super().__init__()
        self._before, self._after, self._args, self._notes = before, after, args, notes
        self.problems: dict[str, str] = {}
        """The differences that show without running, such as a lost signature, by what they concern."""

    def through_tensorflow(self) -> Iterator[Route]:
        """Through the loaders for a SavedModel, and through the importer for another stored graph."""
        before, after = _saved_model(self._before), _saved_model(self._after)
        if before is not None and after is not None:
            yield from self._of_saved_models(before, after)
        elif before is not None:
            yield from self._of_one_saved_model(before, self._after, is_first=True)
        elif after is not None:
            yield from self._of_one_saved_model(after, self._before, is_first=False)
        else:
            parts = self._traces(imports=True)
            yield Route(parts)
            yield Route([_by_keyword(part) for part in parts if part.pair.reorders_arguments])
            yield from self._with_defaults_fed(parts[0].pair)
            yield from self._in_training(parts[0].pair)

    @property
    def has_fallback(self) -> bool:
        """Whether TensorFlow may refuse the first target for something beside its nodes."""
        shell = self._before.shell if isinstance(self._before, TFlowMetaGraph) else self._before
        if isinstance(shell, tf.compat.v1.MetaGraphDef) and _has_only_functions(shell):
            return False
        has_collections = isinstance(shell, tf.compat.v1.MetaGraphDef) and bool(shell.collection_def)
        return has_collections or any(_saved_model(t) is not None for t in (self._before, self._after))

    def as_copies(self) -> Route:
        """A copy of just the ops that run, with its random ops seeded."""
        return Route(self._traces(imports=False))

    def _traces(self, imports: bool) -> list[Part]:
        before, after = self._before, self._after
        if self._args:
            pair = Pair.of(before, after, self._args, imports)
            self._skip_other_traces(before, pair.before, "the arguments are not for them")
            return [Part(pair, "the graph")]
        traces = traces_for_both(before, after)
        if len(traces) < 2:
            return [Part(Pair.of(before, after, (), imports), "the graph")]
        parts: list[Part] = []
        errors = []
        has_one_graph = not isinstance(after, tf.types.experimental.PolymorphicFunction)
        for number, trace in enumerate(traces, 1):
            name = f"trace {number}"
            try:
                if has_one_graph and (parts or not _fits(trace, after)):
                    raise TargetError("the second target has one graph")
                parts.append(Part(Pair.of(trace, after, (), imports), name, f"{name}: "))
            except TargetError as error:
                errors.append(error)
                self._notes.skip([name], str(error))
        if not parts:
            raise errors[0]
        return parts

    def _skip_other_traces(self, function: Target, runner: Runner, reason: str) -> None:
        traces = enumerate(traces_of(function), 1)
        self._notes.skip((f"trace {n}" for n, trace in traces if trace is not runner.program), reason)

    def _with_defaults_fed(self, pair: Pair) -> Iterator[Route]:
        """The graph again for each input that has a default, such as a flag for training, fed."""
        for position, (name, op) in enumerate(pair.before.defaults.items()):
            label = f"other values of {name}"
            try:
                if name not in pair.after.defaults:
                    raise TargetError("the second target has no such input")
                if position >= _MOST_DEFAULTS:
                    raise TargetError("too many inputs have defaults")
                feeds = {**feeds_in(self._args), name: samples.other_than_default(op)}
                fed = Pair.of(self._before, self._after, [feeds])
            except TargetError as error:
                self._notes.skip([label], str(error))
            else:
                yield Route([Part(fed, label, f"with {name} fed: ", is_extra=True)])

    def _in_training(self, pair: Pair) -> Iterator[Route]:
        """Two Keras models again, with `training=True`."""
        if not (is_keras_model(self._before) and is_keras_model(self._after)):
            return
        try:
            trained = Pair.of(
                in_training(self._before, pair.before), in_training(self._after, pair.after), self._args
            )
            if not trained.shares_variables:
                raise TargetError("each model has weights and random seeds of its own")
        except TargetError as error:
            self._notes.skip(["training=True"], str(error))
        else:
            yield Route([Part(trained, "training=True", "in training: ", is_extra=True)])

    def _of_saved_models(self, before: TFlowMetaGraph, after: TFlowMetaGraph) -> Iterator[Route]:
        assert before.bundle is not None and after.bundle is not None
        folders = [self.enter_context(Folder(model)) for model in (before, after)]
        graphs = [(before, after, "")]
        theirs = {graph.tags: graph for graph in after.bundle.others}
        for graph in before.bundle.others if before.bundle.edits_others else ():
            tags = ",".join(graph.tags)
            if graph.tags in theirs and own_signatures(graph) and not self._args:
                graphs.append((graph, theirs[graph.tags], f"[{tags}] "))
            else:
                self._notes.skip([f"the meta graph {tags}"], "it has no signature to compare on these inputs")
        for old, new, prefix in graphs:
            for kind in (SessionLoader, PythonLoader):
                first, second = kind(folders[0], old), kind(folders[1], new)
                parts = list(self._signatures(first, second, prefix)) if own_signatures(old) else []
                if isinstance(first, PythonLoader) and isinstance(second, PythonLoader):
                    parts += self._functions(first, second, prefix)
                yield Route(parts, kind.name, is_loader=True)
                if not own_signatures(old):
                    self._only_load(first, second)

    def _only_load(self, first: Loader, second: Loader) -> None:
        """A model without signatures gives a loader nothing to run, but it must still load."""
        with contextlib.closing(first):
            try:
                first.load()
            except TargetError as error:
                self._notes.skip(
                    [f"loading {first.name}"], f"the first target fails ({str(error).rstrip('.')})"
                )
                return
        with contextlib.closing(second):
            try:
                second.load()
            except TargetError as error:
                self.problems[f"loading {second.name}"] = f"only the second target fails. {error}"

    def _signatures(self, first: Loader, second: Loader, prefix: str) -> Iterator[Part]:
        try:
            ours = feeding_of_graph(first.stored, self._args, self._notes, None, is_strict=True).by_entry()
        except TargetError as error:
            if not prefix:
                raise
            self._notes.skip([f"the meta graph {prefix.strip()}"], str(error))
            return
        theirs = feeding_of_graph(second.stored, self._args, Notes(), None, is_strict=False).by_entry()
        for key in ours.keys() & own_signatures(second.stored).keys() - theirs.keys():
            with contextlib.suppress(TargetError):  # The feeds fit another, but callers go by the key.
                theirs[key] = feeding_of_graph(second.stored, self._args, Notes(), key, is_strict=False)
        is_one_renamed = len(ours) == len(theirs) == 1 and theirs.keys().isdisjoint(first.stored.signatures)
        renamed = dict(zip(ours, theirs, strict=True)) if is_one_renamed else {}
        for key, feeding in ours.items():
            name = f"the signature {prefix}{key}"
            if renamed.get(key, key) not in theirs:
                self.problems[name] = "the second target lacks it"
                continue
            runner = first.runner(feeding)
            refuse_to_guess_paths(runner)
            yield Part(Pair(runner, second.runner(theirs[renamed.get(key, key)])), name, prefix, bool(prefix))

    def _functions(self, first: PythonLoader, second: PythonLoader, prefix: str) -> Iterator[Part]:
        theirs = second.functions()
        feeds = feeds_in(self._args)
        for label, function in first.functions().items():
            name = f"the function {prefix}{label}"
            given = {key: feeds[key] for key in function.specs or () if key in feeds}
            try:
                if label not in theirs:
                    raise TargetError("the second target lacks it")
                if feeds and len(given) < len(function.specs or ()):
                    raise TargetError("the feeds are not for it")
                if any(
                    reaches_outside(op.type, op.node_def.attr.get)
                    for op in (*function.ops, *theirs[label].ops)
                ):
                    raise TargetError("it saves, restores or reaches outside the graph")
                pair = Pair(
                    SavedFunctionRunner(first, function, given),
                    SavedFunctionRunner(second, theirs[label], {}),
                )
            except TargetError as error:
                self._notes.skip([name], str(error))
            else:
                yield Part(pair, name, f"{prefix}{label}: ", is_extra=True)

    def _of_one_saved_model(self, model: TFlowMetaGraph, other: Target, is_first: bool) -> Iterator[Route]:
        """One signature, against a target of another kind."""
        if not own_signatures(model) or (is_first and not callable(other) and len(own_signatures(model)) > 1):
            self._notes.skip(["TensorFlow's loaders"], "no one signature stands for the other target")
            return
        folder = self.enter_context(Folder(model))
        model_args = self._args if is_first or not callable(other) else ()
        runner_of_other = functools.partial(
            runner_for, other, self._args, optimize=False, signature=ANY_ONE, imports=True
        )
        for kind in (SessionLoader, PythonLoader):
            runner = None if is_first else runner_of_other()
            feeding = feeding_of_graph(
                model, model_args, self._notes, ANY_ONE, is_strict=is_first, like=runner
            )
            loaded = kind(folder, model).runner(feeding)
            runner = runner or runner_of_other(like=loaded)
            pair = Pair(loaded, runner) if is_first else Pair(runner, loaded)
            refuse_to_guess_paths(pair.before)
            yield Route([Part(pair, f"the signature {feeding.entries[0].name}")], kind.name, is_loader=True)
        if not is_first:
            self._skip_other_traces(other, pair.before, "only one signature ran")


def _by_keyword(part: Part) -> Part:
    pair = Pair(part.pair.before, part.pair.after, by_keyword=True)
    return Part(pair, f"{part.name} by keyword", f"{part.prefix}by keyword: ", is_extra=True)


def _has_only_functions(shell: tf.compat.v1.MetaGraphDef) -> bool:
    """Whether it is an object saved without signatures, whose main graph computes nothing."""
    return bool(shell.object_graph_def.nodes) and all(key.startswith("__") for key in shell.signature_def)


def _saved_model(target: Target) -> TFlowMetaGraph | None:
    return target if isinstance(target, TFlowMetaGraph) and target.bundle is not None else None


def _fits(trace: tf.types.experimental.ConcreteFunction, other: Target) -> bool:
    """Whether a trace can be compared with a target that has a single graph."""
    ours, theirs = (list(runner_for(each, signature=ANY_ONE).inputs.values()) for each in (trace, other))
    return len(ours) != len(theirs) or all(map(tf.TensorSpec.is_compatible_with, ours, theirs))
