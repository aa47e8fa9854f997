"""`runner_for`: the one place that chooses how to run a target, by its kind."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from metatf import _tf
from metatf._text import listed
from metatf.errors import TargetError
from metatf.graph import TFlowMetaGraph
from metatf.graph.program import Body
from metatf.graph.targets import Adapter, Target, adapter_for
from metatf.graph.targets.kinds import meta_graph_of
from metatf.graph.targets.live_functions import LiveLibrary
from metatf.meta.convert import metatize
from metatf.meta.terms import Op, Tensor, postorder
from metatf.ops import traits
from metatf.running.arrays import Argument, named_leaves
from metatf.running.containment import contained
from metatf.running.feeds import FeedPlan, eager_value, feeds_in, plan_feeds
from metatf.running.fixed_draws import with_fixed_draws
from metatf.running.functions import FunctionRunner
from metatf.running.initialization import Initialization, initialization_of
from metatf.running.notes import Notes
from metatf.running.outputs import Entry, entries_of, own_signatures, refuse_unknown_ops, step_entries
from metatf.running.runner import Runner
from metatf.running.sandbox import Sandbox
from metatf.running.session_builders import CopyBuilder, ImportBuilder, SessionBuilder, variables_among
from metatf.running.sessions import SessionRunner

ANY_ONE = ""
"""As `signature`, asks for one signature that the feeds fit, or else the default one."""


def runner_for(
    target: Target,
    args: Sequence[Argument] = (),
    *,
    optimize: bool = True,
    like: Runner | None = None,
    signature: str | None = None,
    steps: Sequence[str] = (),
    imports: bool = False,
    lean: bool = False,
    realistic: bool = False,
    fixed_draws: bool = False,
    edit: Callable[[Any], Any] = lambda graph: graph,
    sandbox: Sandbox | None = None,
) -> Runner:
    """A `Runner` for a term, tensor, nest, graph, loaded file, function or Keras model.

    A whole graph runs through its signatures. Without any, it runs the outputs that give a value and change
    nothing; `notes` says what that leaves out. What runs is a copy that leaves no trace outside the graph.

    Args:
        target: What to run.
        args: A function's arguments, or for tensors and graphs one dict of feeds, keyed by name, signature
            key, tensor or term. Inputs that are not given are generated.
        optimize: Whether Grappler runs, as it does by default in TensorFlow.
        like: The runner that this one is compared with, which `args` were meant for. Without `args`, a
            `tf.function` is traced with its signature.
        signature: The only signature to run, or `ANY_ONE`.
        steps: Nodes of a whole graph to run, each by itself, in place of its outputs.
        imports: Whether a stored graph goes whole through TensorFlow's importer, without Grappler. Otherwise
            only the ops that run are copied.
        lean: Whether a large frozen graph has its weights in variables, as it always does without Grappler.
            That takes a fraction of the memory, but nothing that is computed from them is folded.
        realistic: Whether generated inputs have sizes such as 4 by 128 tokens or 224 by 224 pixels, or the
            largest below those that the target accepts. Otherwise they are as small as will do.
        fixed_draws: Whether a function's random ops draw the same in each call, as a session's always do.
        edit: A change to the concrete function, loaded graph or tuple of terms that is about to run.
        sandbox: A sandbox to use in place of a new one that cuts all effects and watches all bounds.

    Raises:
        TargetError: if the target has an effect that can be neither cut out nor undone.
    """
    adapter, notes, sandbox = adapter_for(target), Notes(), sandbox or Sandbox()
    if signature and adapter.stored is None:
        raise TargetError(f"Only a loaded file has signatures, so there is no {signature!r} to run.")
    if like is not None and like.is_function != adapter.is_function:
        args = ()  # A function's arguments are of no use as a graph's feeds, nor the other way round.
    runner: Runner
    if adapter.is_function:
        target = _trace_for(adapter, args, like)
        copy = edit(with_fixed_draws(target) if fixed_draws else target)
        runner = FunctionRunner(target, copy, args, optimize, sandbox)
    elif adapter.is_whole_graph:
        sandbox.cuts = True  # A file may name any path, and its tokens any Python function.
        whole = adapter.meta_graph()
        graph = contained(edit(whole), sandbox)
        if steps:
            plan = _plan_for_steps(graph, steps, args, notes)
        else:
            plan = plan_for_graph(graph, args, notes, signature, is_strict=like is None, like=like)
        start = initialization_of(graph, notes)
        ops = needed_ops(plan, start, notes)
        builder: SessionBuilder
        if imports and not optimize and adapter.stored is not None and whole.source is None:
            is_as_given = isinstance(target, tf.compat.v1.GraphDef) and graph is whole
            builder = ImportBuilder(target if is_as_given else graph, ops, start)
        else:
            builder = CopyBuilder(ops, start, graph.shell.graph_def.versions, optimize, lean)
        runner = SessionRunner(plan, builder, sandbox)
        runner.spare_variables = variables_among(graph.ops).keys()
    else:
        entry, graph = _entry_for_values(adapter, lambda terms: contained(edit(terms), sandbox))
        ops = postorder(entry.outputs.values())
        plan, start = plan_feeds([entry], ops, args, notes, like is None), _live_initialization(ops)
        versions = getattr(graph, "graph_def_versions", None)
        builder = CopyBuilder(needed_ops(plan, start, notes), start, versions, optimize)
        runner = SessionRunner(plan, builder, sandbox)
    runner.notes.include(notes)
    runner.is_realistic = realistic
    runner.copy_with = functools.partial(
        runner_for, target, args, like=like, signature=signature, steps=steps, fixed_draws=fixed_draws
    )
    return runner


def _trace_for(adapter: Adapter, args: Sequence[Argument], like: Runner | None) -> _tf.ConcreteFunction:
    """A function's graph for `args`; without them, for the inputs of `like`, or else any that it has."""
    if (function := adapter.function) is None:
        return adapter.traces()[0]
    # Use the other trace's exact specs. With other names, this would be a new trace that no search edited.
    other = like.program if like is not None and like.is_function else None
    specs = None if other is None or other.structured_input_signature is None else _tf.input_specs(other)
    try:
        if args or function.input_signature is not None:
            return function.get_concrete_function(*args)
        if specs is not None:
            return function.get_concrete_function(*specs[0], **specs[1])
        with contextlib.suppress(TargetError):
            return adapter.traces()[0]
        return function.get_concrete_function(*(like.inputs.values() if like else ()))
    except TargetError:
        raise
    except (TypeError, ValueError) as error:
        if args or specs is not None or function.input_signature is not None:
            raise TargetError(f"Cannot trace the function with these arguments: {error}") from error
        raise TargetError(
            "This function has no signature to make inputs from. Pass its arguments, or call it first."
        ) from error


def plan_for_graph(
    graph: TFlowMetaGraph,
    args: Sequence[Argument],
    notes: Notes,
    signature: str | None,
    *,
    is_strict: bool,
    like: Runner | None = None,
) -> FeedPlan:
    """What to fetch and feed in a whole graph. The options are those of `runner_for` and `plan_feeds`.

    Given a choice of signatures, it takes those that `like` runs, whichever the feeds fit.
    """
    # Fetch the other runner's outputs too: merging two equal ops gives one of them a consumer.
    entries = entries_of(graph, notes, like.output_names if isinstance(like, SessionRunner) else ())
    if like is not None and (args or signature == ANY_ONE):
        entries = [entry for entry in entries if entry.name in like.signatures] or entries
    if signature:
        known = [entry.name for entry in entries if entry.name]
        if signature not in known:
            raise TargetError(f"No signature {signature!r} can run. These can: {listed(known) or 'none'}.")
        entries = [entry for entry in entries if entry.name == signature]
    return plan_feeds(entries, graph.ops, args, notes, is_strict, takes_one=signature is not None)


def _plan_for_steps(
    graph: TFlowMetaGraph, steps: Sequence[str], args: Sequence[Argument], notes: Notes
) -> FeedPlan:
    """Steps have no keys, so a feed for a signature's key is passed by its tensor's name."""
    feeds = dict(feeds_in(args))
    for signature in own_signatures(graph).values():
        feeds |= {name: feeds[key] for key, name in signature.inputs.items() if key in feeds}
    return plan_feeds(step_entries(graph, steps), graph.ops, [feeds], notes, is_strict=False)


def _entry_for_values(adapter: Adapter, edit: Callable[[Any], Any]) -> tuple[Entry, tf.Graph | None]:
    """The terms of a nest of values, named for their places, and the live graph that they are from."""
    if not all(getattr(term, "ground", False) for term in adapter.results()):
        raise TargetError("A term with logic variables cannot run. Put `mt.placeholder(...)` in their place.")
    kinds = (Tensor, Op, tf.Tensor, tf.Operation, tf.Variable)
    terms = {name: metatize(leaf) for name, leaf in named_leaves(adapter.target) if isinstance(leaf, kinds)}
    graph = adapter.programs()[0].main.graph
    body = LiveLibrary(for_editing=True).prepared(Body(edit(tuple(terms.values())), named=False, graph=graph))
    return Entry(dict(zip(terms, body.outputs, strict=True))), graph


def _live_initialization(ops: Sequence[Op]) -> Initialization:
    """That of the live graph that holds the variables and tables among `ops`, if any does."""
    holders = (op.obj for op in ops if op.type in traits.VARIABLES or "Table" in op.type)
    holder = next((each for each in holders if each is not None), None)
    return Initialization() if holder is None else initialization_of(meta_graph_of(holder.graph), Notes())


def needed_ops(plan: FeedPlan, start: Initialization, notes: Notes) -> list[Op]:
    """The ops that a session needs, to start and to run."""
    refuse_unknown_ops(start.setup)
    fed = [tensor for entry in plan.entries for tensor in entry.inputs.values()]
    ops = start.with_initializers([*plan.outputs, *fed, *start.setup])
    variables = variables_among(ops).items()
    if unsaved := listed(n for n, op in variables if id(op) not in start.saved and eager_value(op) is None):
        notes.remarks.append(f"With no saved values, these start from initial or random ones: {unsaved}.")
    return ops
