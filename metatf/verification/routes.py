"""What `verify` runs: each trace, signature and saved function, in each way that TensorFlow would run it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.targets import adapters
from metatf.graph.targets.kinds import adapter_for
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.running import ANY_ONE, runner_for
from metatf.running.arrays import Argument, Target
from metatf.running.notes import Notes
from metatf.running.outputs import own_signatures, reaches_outside
from metatf.running.runners import feeding_of_graph, refuse_to_guess_paths
from metatf.running.saved_models import Folder, PythonLoader, SavedFunctionRunner, SessionLoader
from metatf.verification.pairing import Pair

Loader = SessionLoader | PythonLoader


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
        self.missing: list[str] = []
        """The signatures that only the first target has."""

    def through_tensorflow(self) -> Iterator[Route]:
        """Through the loaders for a SavedModel, and through the importer for another stored graph."""
        before, after = _saved_model(self._before), _saved_model(self._after)
        if before is not None and after is not None:
            yield from self._of_saved_models(before, after)
        elif before is not None or after is not None:
            yield from self._of_one_saved_model()
        else:
            yield Route(self._traces(imports=True))

    @property
    def has_fallback(self) -> bool:
        """Whether TensorFlow may refuse the first target for something beside its nodes."""
        stored = adapter_for(self._before)
        has_more = isinstance(stored, adapters.StoredAdapter) and bool(
            stored.meta_graph().shell.collection_def
        )
        return has_more or any(_saved_model(target) is not None for target in (self._before, self._after))

    def as_copies(self) -> Route:
        """A copy of just the ops that run, with its random ops seeded."""
        return Route(self._traces(imports=False))

    def _traces(self, imports: bool) -> list[Part]:
        before, after, args = self._before, self._after, self._args
        traces = _traces_of(before)
        if len(traces) < 2 and (args or not traces or len(_traces_of(after)) < 2):
            return [Part(Pair.of(before, after, args, imports), "the graph")]
        if args:
            pair = Pair.of(before, after, args, imports)
            others = [trace for trace in traces if trace is not getattr(pair.before, "concrete", None)]
            self._notes.skip(
                (_trace_name(traces, trace) for trace in others), "the arguments are not for them"
            )
            return [Part(pair, "the call")]
        # A rewritten function may have been called in ways that the original has not.
        known = {repr(trace.structured_input_signature) for trace in traces}
        for args, kwargs in _tf.traced_signatures(after) if _traces_of(after) else ():
            if repr((args, kwargs)) not in known:
                with contextlib.suppress(TypeError, ValueError):
                    traces.append(before.get_concrete_function(*args, **kwargs))
        traces = list({id(trace): trace for trace in traces}.values())
        parts, errors = [], []
        for trace in traces:
            name = _trace_name(traces, trace)
            try:
                if (
                    not _traces_of(after)
                    and not isinstance(after, _tf.Function)
                    and not _fits(trace, after, parts)
                ):
                    raise TargetError("the second target has one graph")
                parts.append(
                    Part(Pair.of(trace, after, (), imports), name, f"{name}: " if len(traces) > 1 else "")
                )
            except TargetError as error:
                errors.append(error)
                self._notes.skip([name], str(error))
        if not parts:
            raise errors[0]
        return parts

    def _of_saved_models(self, before: TFlowMetaGraph, after: TFlowMetaGraph) -> Iterator[Route]:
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

    def _signatures(self, first: Loader, second: Loader, prefix: str) -> Iterator[Part]:
        try:
            ours = feeding_of_graph(first.stored, self._args, self._notes, None, is_strict=True).by_entry()
        except TargetError as error:
            if not prefix:
                raise
            self._notes.skip([f"the meta graph {prefix.strip()}"], str(error))
            return
        theirs = feeding_of_graph(second.stored, self._args, Notes(), None, is_strict=False).by_entry()
        renamed = dict(zip(ours, theirs, strict=True)) if len(ours) == len(theirs) == 1 else {}
        for key, feeding in ours.items():
            name = f"the signature {prefix}{key}"
            if renamed.get(key, key) not in theirs:
                self.missing.append(name)
                continue
            runner = first.runner(feeding)
            refuse_to_guess_paths(runner)
            yield Part(Pair(runner, second.runner(theirs[renamed.get(key, key)])), name, prefix, bool(prefix))

    def _functions(self, first: PythonLoader, second: PythonLoader, prefix: str) -> Iterator[Part]:
        theirs = second.functions()
        feeds = self._args[0] if self._args and isinstance(self._args[0], Mapping) else {}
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

    def _of_one_saved_model(self) -> Iterator[Route]:
        """One signature, against a target of another kind."""
        is_first = _saved_model(self._before) is not None
        model, other = (self._before, self._after) if is_first else (self._after, self._before)
        if not own_signatures(model) or (is_first and not callable(other) and len(own_signatures(model)) > 1):
            return
        folder = self.enter_context(Folder(model))
        model_args = self._args if is_first or not callable(other) else ()
        for kind in (SessionLoader, PythonLoader):
            feeding = feeding_of_graph(model, model_args, self._notes, ANY_ONE, is_strict=is_first)
            loaded = kind(folder, model).runner(feeding)
            like = loaded if is_first else None
            runner = runner_for(other, self._args, optimize=False, like=like, signature=ANY_ONE, imports=True)
            pair = Pair(loaded, runner) if is_first else Pair(runner, loaded)
            refuse_to_guess_paths(pair.before)
            yield Route([Part(pair, f"the signature {feeding.entries[0].name}")], kind.name, is_loader=True)
        if not is_first and len(traces := _traces_of(other)) > 1:
            others = [trace for trace in traces if trace is not getattr(runner, "concrete", None)]
            self._notes.skip((_trace_name(traces, trace) for trace in others), "only one signature ran")


def _saved_model(target: Target) -> TFlowMetaGraph | None:
    return target if isinstance(target, TFlowMetaGraph) and target.bundle is not None else None


def _traces_of(target: Target) -> list[_tf.ConcreteFunction]:
    return _tf.existing_traces(target) if isinstance(target, _tf.Function) else []


def _trace_name(traces: Sequence[_tf.ConcreteFunction], trace: _tf.ConcreteFunction) -> str:
    return f"trace {1 + list(map(id, traces)).index(id(trace))}"


def _fits(trace: _tf.ConcreteFunction, other: Target, parts: Sequence[Part]) -> bool:
    """Whether a trace is the one to compare with a target that has a single graph."""
    if parts:
        return False
    ours, theirs = (list(runner_for(each, signature=ANY_ONE).inputs.values()) for each in (trace, other))
    return len(ours) != len(theirs) or all(map(tf.TensorSpec.is_compatible_with, ours, theirs))
