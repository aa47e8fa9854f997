"""What `verify` runs: each trace, signature and saved function, in each way that TensorFlow would run it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from metatf.errors import TargetError
from metatf.graph import TFlowMetaGraph
from metatf.graph.targets.keras_inputs import is_keras_model
from metatf.graph.targets.kinds import meta_graph_of
from metatf.graph.targets.types import Target
from metatf.meta.terms.core import op_of
from metatf.running import ANY_ONE, Runner, runner_for, samples
from metatf.running.arrays import Argument
from metatf.running.feeds import feeds_in
from metatf.running.notes import Notes, listed
from metatf.running.outputs import own_signatures
from metatf.running.runners import feeding_of_graph
from metatf.running.saved_models import Folder, LeanLoader, PythonLoader, SavedFunctionRunner, SessionLoader
from metatf.running.traces import in_training, traces_for_both, traces_of
from metatf.verification import changes
from metatf.verification.comparison import Comparison, failure, unchecked
from metatf.verification.draws import with_fixed_draws
from metatf.verification.pairing import Pair
from metatf.verification.parts import Part, Route

Loader = SessionLoader | PythonLoader

_WHOLE_GRAPHS = (TFlowMetaGraph, tf.Graph, tf.compat.v1.GraphDef, tf.compat.v1.MetaGraphDef)


class Routes(contextlib.ExitStack):
    """The ways to run two targets. Closing it removes what was saved for them."""

    def __init__(self, before: Target, after: Target, args: Sequence[Argument], notes: Notes) -> None:
        super().__init__()
        self._before, self._after, self._args, self._notes = before, after, args, notes
        self.problems: dict[str, Comparison] = {}
        """What shows without running, such as a lost signature, by what it concerns."""
        self._folders: dict[int, Folder] = {}

    def through_tensorflow(self, optimize: bool) -> Iterator[Route]:
        """Through the loaders for a SavedModel, and through the importer for another stored graph."""
        before, after = _saved_model(self._before), _saved_model(self._after)
        if before is not None and after is not None:
            yield from self._of_saved_models(self._folder(before, 0), self._folder(after, 1), optimize)
            yield from self._without_signatures(before, after, optimize)
        elif before is not None:
            yield from self._of_one_saved_model(before, self._after, True, optimize)
        elif after is not None:
            yield from self._of_one_saved_model(after, self._before, False, optimize)
        else:
            parts = self._parts(imports=True, optimize=optimize)
            yield Route(parts, optimize)
            yield Route([_by_keyword(part) for part in parts if part.pair.reorders_arguments], optimize)
            yield from self._with_defaults_fed(parts[0].pair, optimize)
            yield from self._in_training(parts[0].pair, optimize)
        if all(isinstance(target, _WHOLE_GRAPHS) for target in (self._before, self._after)):
            yield from self._beside_signatures(optimize)

    def _folder(self, model: TFlowMetaGraph, position: int) -> Folder:
        if position not in self._folders:
            self._folders[position] = self.enter_context(Folder(model))
        return self._folders[position]

    def _differ(self, name: str, problem: str) -> None:
        self.problems[name] = failure(name, problem)

    def _leave_out(self, name: str, error: TargetError | str, is_needed: bool) -> None:
        self._notes.skip([name], str(error))
        if is_needed:
            self.problems[name] = unchecked(name, str(error))

    @property
    def has_fallback(self) -> bool:
        """Whether TensorFlow may refuse the first target for something beside its nodes."""
        shell = self._before.shell if isinstance(self._before, TFlowMetaGraph) else self._before
        if isinstance(shell, tf.compat.v1.MetaGraphDef) and _has_only_functions(shell):
            return False
        has_collections = isinstance(shell, tf.compat.v1.MetaGraphDef) and bool(shell.collection_def)
        return has_collections or any(_saved_model(t) is not None for t in (self._before, self._after))

    def as_copies(self, optimize: bool) -> Route:
        """A copy of just the ops that run, with its random ops seeded."""
        return Route(self._parts(imports=False, optimize=optimize), optimize)

    def _parts(self, imports: bool, optimize: bool) -> list[Part]:
        parts = self._traces(imports, optimize)
        if all(isinstance(target, _WHOLE_GRAPHS) for target in (self._before, self._after)):
            parts += self._rest_of_graph(parts[0].pair.before, optimize)
        return parts

    def _rest_of_graph(self, main: Runner, optimize: bool) -> Iterator[Part]:
        """What the main run leaves out: signatures that the feeds are not for, and changed steps."""
        if not main.notes.skipped:
            return
        before, after = meta_graph_of(self._before), meta_graph_of(self._after)
        rest: dict[str, tuple[Sequence[Argument], dict[str, Any]]]
        if main.signatures:
            keys = [key for key in own_signatures(before) if f"the signature {key}" in main.notes.skipped]
            rest = {f"the signature {key}": ((), {"signature": key}) for key in keys}
        else:
            keys = changes.changed_steps(before, after, main.notes.skipped)
            rest = {key: (self._args, {"steps": [key]}) for key in keys}
        main.notes.withdraw(rest)
        for name, (args, options) in rest.items():
            try:
                pair = Pair.of(before, after, args, optimize, **options)
                if "steps" in options and any(t.dtype == tf.variant for t in op_of(before[name]).flat):
                    raise TargetError("it takes a dataset")
            except TargetError as error:
                self._leave_out(name, error, is_needed=True)
            else:
                yield Part(pair, name, f"{name}: ", is_extra=True)

    def _beside_signatures(self, optimize: bool) -> Iterator[Route]:
        """The changed results of a graph that none of its signatures gives, such as a training step."""
        if not isinstance(self._before, TFlowMetaGraph | tf.compat.v1.MetaGraphDef):
            return
        before, after = meta_graph_of(self._before), meta_graph_of(self._after)
        if steps := changes.changed_beside_signatures(before, after):
            name = f"what no signature gives ({listed(steps, 3)})"
            feeds = dict(feeds_in(self._args))
            inputs = [item for each in own_signatures(before).values() for item in each.inputs.items()]
            feeds |= {info.name: feeds[key] for key, info in inputs if key in feeds and info.name}
            try:
                pair = Pair.of(before, after, [feeds], optimize, steps=steps)
            except TargetError as error:
                self._leave_out(name, error, is_needed=True)
            else:
                yield Route([Part(pair, name, "outside the signatures: ", is_extra=True)], optimize)

    def _traces(self, imports: bool, optimize: bool) -> list[Part]:
        before, after = self._before, self._after
        pair_of = functools.partial(Pair.of, optimize=optimize, imports=imports)
        if self._args:
            pair = pair_of(before, after, self._args)
            self._skip_other_traces(before, pair.before, "the arguments are not for them")
            return [Part(pair, "the graph")]
        traces = traces_for_both(before, after)
        if len(traces) < 2:
            return [Part(pair_of(before, after), "the graph")]
        parts: list[Part] = []
        errors = []
        has_one_graph = not isinstance(after, tf.types.experimental.PolymorphicFunction)
        for number, trace in enumerate(traces, 1):
            name = f"trace {number}"
            is_matched = not has_one_graph or (not parts and _fits(trace, after))
            try:
                if not is_matched:
                    raise TargetError("the second target has one graph")
                parts.append(Part(pair_of(trace, after), name, f"{name}: "))
            except TargetError as error:
                errors.append(error)
                self._leave_out(name, error, is_needed=is_matched)
        if not parts:
            raise errors[0]
        return parts

    def _skip_other_traces(self, function: Target, runner: Runner, reason: str) -> None:
        traces = enumerate(traces_of(function), 1)
        self._notes.skip((f"trace {n}" for n, trace in traces if trace is not runner.program), reason)

    def _with_defaults_fed(self, pair: Pair, optimize: bool) -> Iterator[Route]:
        """The graph again for each input that has a default, such as a flag for training, fed."""
        for name, op in pair.before.defaults.items():
            label = f"other values of {name}"
            try:
                if name not in pair.after.defaults:
                    raise TargetError("the second target has no such input")
                feeds = {**feeds_in(self._args), name: samples.other_than_default(op)}
                fed = Pair.of(self._before, self._after, [feeds], optimize)
            except TargetError as error:
                self._notes.skip([label], str(error))
            else:
                yield Route(
                    [Part(fed, label, f"with {name} fed: ", is_extra=True, is_needed=False)], optimize
                )

    def _in_training(self, pair: Pair, optimize: bool) -> Iterator[Route]:
        """Two Keras models again, with `training=True`."""
        if not (is_keras_model(self._before) and is_keras_model(self._after)):
            return
        try:
            before, after = in_training(self._before, pair.before), in_training(self._after, pair.after)
            trained = Pair.of(with_fixed_draws(before), with_fixed_draws(after), self._args, optimize)
            if not trained.shares_variables:
                raise TargetError("each model has weights and random seeds of its own")
        except TargetError as error:
            self._notes.skip(["training=True"], str(error))
        else:
            yield Route([Part(trained, "training=True", "in training: ", is_extra=True)], optimize)

    def _of_saved_models(self, ours: Folder, theirs: Folder, optimize: bool) -> Iterator[Route]:
        for old, new, prefix in self._meta_graphs(ours.model, theirs.model):
            kinds: list[type[Loader]] = [SessionLoader, PythonLoader]
            is_lean = [optimize and LeanLoader.suits(graph) for graph in (old, new)]
            if any(is_lean):
                kinds = [PythonLoader if old.shell.object_graph_def.nodes else SessionLoader]
            for kind in kinds:
                first = (LeanLoader if is_lean[0] else kind)(ours, old, optimize)
                second = (LeanLoader if is_lean[1] else kind)(theirs, new, optimize)
                parts = list(self._signatures(first, second, prefix)) if own_signatures(old) else []
                if isinstance(first, PythonLoader) and isinstance(second, PythonLoader):
                    parts += self._functions(first, second, prefix)
                yield Route(parts, optimize, first.name)
                if not (own_signatures(old) or optimize):
                    self._only_load(first, second)

    def _meta_graphs(
        self, before: TFlowMetaGraph, after: TFlowMetaGraph
    ) -> Iterator[tuple[TFlowMetaGraph, TFlowMetaGraph, str]]:
        """Each meta graph in both models, with what a report puts before its outputs."""
        assert before.bundle is not None and after.bundle is not None
        yield before, after, ""
        theirs = {graph.tags: graph for graph in after.bundle.others}
        for graph in before.bundle.others if before.bundle.edits_others else ():
            tags = ",".join(graph.tags)
            name = f"the meta graph {tags}"
            if graph.tags not in theirs:
                self._differ(name, "the second target lacks it")
            elif own_signatures(graph):
                yield graph, theirs[graph.tags], f"[{tags}] "

    def _without_signatures(
        self, before: TFlowMetaGraph, after: TFlowMetaGraph, optimize: bool
    ) -> Iterator[Route]:
        """The further meta graphs that give a loader nothing to run, such as one for training, as copies."""
        assert before.bundle is not None and after.bundle is not None
        theirs = {graph.tags: graph for graph in after.bundle.others}
        for old in before.bundle.others if before.bundle.edits_others else ():
            if (new := theirs.get(old.tags)) is None or own_signatures(old) or list(old.ops) == list(new.ops):
                continue
            tags, routes = ",".join(old.tags), Routes(old, new, (), self._notes)
            try:
                parts = routes.as_copies(optimize).parts
            except TargetError as error:
                self._leave_out(f"the meta graph {tags}", error, is_needed=True)
            else:
                self.problems |= routes.problems
                yield Route(
                    [Part(p.pair, f"[{tags}] {p.name}", f"[{tags}] {p.prefix}", True) for p in parts],
                    optimize,
                )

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
                self._differ(f"loading {second.name}", f"only the second target fails. {error}")

    def _signatures(self, first: Loader, second: Loader, prefix: str) -> Iterator[Part]:
        """Every signature: on the feeds if they are for it, and else on generated inputs."""
        fed = feeding_of_graph(first.stored, self._args, Notes(), None, is_strict=not prefix).by_entry()
        ours = feeding_of_graph(first.stored, (), Notes(), None, is_strict=False).by_entry() | fed
        theirs = own_signatures(second.stored).keys()
        is_one_renamed = len(ours) == len(theirs) == 1 and theirs.isdisjoint(first.stored.signatures)
        for key, feeding in ours.items():
            name = f"the signature {prefix}{key}"
            their_key = next(iter(theirs)) if is_one_renamed else key
            if their_key not in theirs:
                self._differ(name, "the second target lacks it")
                continue
            args = self._args if key in fed else ()
            other = feeding_of_graph(second.stored, args, Notes(), their_key, is_strict=False)
            yield Part(Pair(first.runner(feeding), second.runner(other)), name, prefix, bool(prefix))

    def _functions(self, first: PythonLoader, second: PythonLoader, prefix: str) -> Iterator[Part]:
        """Every saved function: on the feeds if they are for it, and else on generated inputs."""
        before, after, theirs = first.stored, second.stored, second.functions()
        by_signature = {(each.path, each.signature): each for each in theirs.values()}
        feeds = feeds_in(self._args)
        for label, function in first.functions().items():
            name = f"the function {prefix}{label}"
            other = by_signature.get((function.path, function.signature))
            if other is None and changes.is_lost_to_freezing(before, after, function.name):
                self._notes.skip([name], "the second target is frozen, and cannot train")
                continue
            if (other := other or theirs.get(label)) is None:
                self._differ(name, "the second target lacks it")
                continue
            specs = function.specs or {}
            given = {key: feeds[key] for key in specs if key in feeds and _takes(specs[key], feeds[key])}
            is_needed = not changes.is_same_function(before, after, function.name, other.name)
            by_name = changes.have_same_draws(before, after, function.name, other.name)
            prepare = functools.partial(with_fixed_draws, by_name=by_name)
            try:
                pair = Pair(
                    SavedFunctionRunner(first, function, given, prepare),
                    SavedFunctionRunner(second, other, {}, prepare),
                )
            except TargetError as error:
                self._leave_out(name, error, is_needed)
            else:
                yield Part(pair, name, f"{prefix}{label}: ", is_extra=True, is_needed=is_needed)

    def _of_one_saved_model(
        self, model: TFlowMetaGraph, other: Target, is_first: bool, optimize: bool
    ) -> Iterator[Route]:
        """One signature, against a target of another kind."""
        if not own_signatures(model) or (is_first and not callable(other) and len(own_signatures(model)) > 1):
            self._notes.skip(["TensorFlow's loaders"], "no one signature stands for the other target")
            return
        folder = self._folder(model, 0)
        model_args = self._args if is_first or not callable(other) else ()
        runner_of_other = functools.partial(
            runner_for, other, self._args, optimize=optimize, signature=ANY_ONE, imports=True, lean=True
        )
        kinds: list[type[Loader]] = [SessionLoader, PythonLoader]
        for kind in [LeanLoader] if optimize and LeanLoader.suits(model) else kinds:
            runner = None if is_first else runner_of_other()
            feeding = feeding_of_graph(
                folder.model, model_args, self._notes, ANY_ONE, is_strict=is_first, like=runner
            )
            loaded = kind(folder, folder.model, optimize).runner(feeding)
            runner = runner or runner_of_other(like=loaded)
            pair = Pair(loaded, runner) if is_first else Pair(runner, loaded)
            yield Route([Part(pair, f"the signature {feeding.entries[0].name}")], optimize, kind.name)
        if not is_first:
            self._skip_other_traces(other, pair.before, "only one signature ran")


def _takes(spec: tf.TypeSpec, value: npt.ArrayLike) -> bool:
    """Whether a feed suits a function's argument, and does not just have its name."""
    return isinstance(spec, tf.TensorSpec) and spec.shape.is_compatible_with(np.shape(value))


def _by_keyword(part: Part) -> Part:
    pair = Pair(part.pair.before, part.pair.after, by_keyword=True)
    return Part(pair, f"{part.name} by keyword", f"{part.prefix}by keyword: ", is_extra=True)


def _has_only_functions(shell: tf.compat.v1.MetaGraphDef) -> bool:
    """Whether it is an object saved without signatures, whose main graph computes nothing."""
    has_outputs = any(
        value.outputs and not key.startswith("__") for key, value in shell.signature_def.items()
    )
    return bool(shell.object_graph_def.nodes) and not has_outputs


def _saved_model(target: Target) -> TFlowMetaGraph | None:
    return target if isinstance(target, TFlowMetaGraph) and target.bundle is not None else None


def _fits(trace: tf.types.experimental.ConcreteFunction, other: Target) -> bool:
    """Whether a trace can be compared with a target that has a single graph."""
    ours, theirs = (list(runner_for(each, signature=ANY_ONE).inputs.values()) for each in (trace, other))
    return len(ours) != len(theirs) or all(map(tf.TensorSpec.is_compatible_with, ours, theirs))
