"""`profile`: warms a target up, times it, and reports under the user's labels."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import tensorflow as tf

from metatf.errors import TargetError, TermError
from metatf.graph.program import Body
from metatf.graph.targets import Target, adapter_for, bodies_of, is_python_function
from metatf.meta import TFlowMetaOperator
from metatf.meta.convert import Names
from metatf.meta.terms import LABEL, Term, op_of
from metatf.ops import versions_of
from metatf.profiling.attribution import TypeLabels, attribute
from metatf.profiling.call_tree import CallTree
from metatf.profiling.callbacks import internal_callback
from metatf.profiling.kernels import XLA, kernels_in, mark, traced
from metatf.profiling.labels import checked_label
from metatf.profiling.recording import eager_name, record
from metatf.profiling.results import Profile
from metatf.profiling.unfusing import unfused, would_fuse
from metatf.rewriting import find
from metatf.running import ANY_ONE, Argument, feeds_in, runner_to_time, without_grappler


def profile(
    target: Target,
    *args: Argument,
    labels: Mapping[str | Term, str] | None = None,
    runs: int = 10,
    optimize: bool = True,
    signature: str | None = None,
) -> Profile:
    """Time each op of `target` with TensorFlow's profiler, after two runs to warm up.

    Args:
        target: A term, tensor, graph, loaded file, function or Keras model; or a plain Python function,
            which runs eagerly. Variables are put back afterwards, except by eager code.
        *args: A function's arguments, or one feed dict for tensors and graphs. Missing inputs are generated,
            and then nothing is written to a file, or taken from an iterator, a queue or Python.
        labels: The type to report, by op type or by pattern. A pattern labels the op that it ends in, and
            goes before a type; of two patterns, the first does.
        runs: How many runs to time.
        optimize: Whether Grappler fuses and folds ops, as it does by default. If not, each op has its row.
        signature: Which signature of a loaded file to run. By default it is one that the feeds are for, and
            `serving_default` before others.

    Raises:
        TargetError: if the target cannot run on these arguments.
        TermError: if a label or its op type is not valid.
    """
    if not isinstance(runs, int) or runs < 1:
        raise TargetError(f"runs= takes a whole number from 1 up, not {runs!r}.")
    if not isinstance(labels, Mapping | None):
        raise TermError(f"labels= maps op types or patterns to names, and is not a {type(labels).__name__}.")
    labels = {key: checked_label(label) for key, label in (labels or {}).items()}
    if is_python_function(target):
        with contextlib.nullcontext() if optimize else without_grappler():
            return _profile_eagerly(functools.partial(cast(Callable, target), *args), labels, runs)
    with contextlib.ExitStack() as stack:
        signature = signature or ANY_ONE
        runner = stack.enter_context(
            runner_to_time(target, args, as_it_is=True, optimize=optimize, signature=signature)
        )
        program = runner.program
        bodies = bodies_of(program)
        if not optimize and would_fuse(bodies):
            adapter = adapter_for(target)
            if adapter.is_function:
                target = program
            else:  # the copy has tensors of its own, so feed it by name
                args = ({getattr(key, "name", None) or key: value for key, value in feeds_in(args).items()},)
                if not adapter.is_whole_graph:  # edited tensors would join the user's graph
                    target = adapter.results()
            runner = stack.enter_context(
                runner_to_time(unfused(target), args, as_it_is=True, optimize=False, signature=signature)
            )
        runner.step()
        runner.step()
        return _measure(runner.step, program, bodies, labels, runs, list(runner.notes))


def _profile_eagerly(call: Callable[[], object], labels: Mapping[str | Term, str], runs: int) -> Profile:
    """Profile eager code. The second warm-up run is recorded, to give the terms that the labels apply to."""
    if not tf.executing_eagerly():
        raise TargetError("A Python function is profiled in eager mode. In a graph, pass its tensors.")
    call()
    with record() as recording:
        call()

    def step() -> None:
        names = Names()
        with internal_callback(lambda op_type, *others: mark(names.claim(eager_name(op_type, others[-1])))):
            call()

    bodies = bodies_of(recording.ops) if recording.ops else [Body(())]
    return _measure(step, recording.ops, bodies, labels, runs, [])


def _measure(
    step: Callable[[], object],
    target: Target,
    bodies: Sequence[Body],
    labels: Mapping[str | Term, str],
    runs: int,
    notes: Sequence[str],
) -> Profile:
    found, remarks = _labels(labels, target, bodies)
    notes = [*notes, *remarks]
    space = traced(step, runs)
    if any(plane.name.startswith("/device:") and plane.lines for plane in space.planes):
        notes.append("For ops on an accelerator, these are the times to launch them. `save` has their own.")
    kernels = kernels_in(space)
    attributions = attribute(kernels, CallTree(bodies), found)
    if any(attribution.type == XLA for attribution in attributions):
        notes.append(f"A function with jit_compile is one kernel, {XLA}. Turn that off to see its ops.")
    if any(kernel.type == "_XlaRun" for kernel in kernels):
        notes.append(
            "Automatic XLA runs each cluster of ops as one kernel, _XlaRun, so they have no row or label. "
            "To see them, run without --tf_xla_auto_jit and tf.config.optimizer.set_jit."
        )
    return Profile(space, list(zip(kernels, attributions, strict=True)), runs, notes)


def _labels(
    labels: Mapping[str | Term, str], target: Target, bodies: Sequence[Body]
) -> tuple[TypeLabels, list[str]]:
    """The labels by type and by node, and a note on each that covers nothing, or part of its pattern."""
    ops = [op for body in bodies for op in body.ops]
    present = {op.type for op in ops} | {op.node_def.attr[LABEL] for op in ops if op.node_def.attr.has(LABEL)}
    exact: dict[str, str] = {}
    versions: dict[str, str] = {}
    nodes: dict[tuple[str | None, str], str] = {}
    notes = []
    for key, label in labels.items():
        if isinstance(key, str):
            op_type = key if key in present else TFlowMetaOperator.get_metaopdef(key).name
            exact[op_type] = label
            versions |= dict.fromkeys(versions_of(op_type), label)
            is_used = not present.isdisjoint(versions_of(op_type))
        else:
            matches = find(target, key) if ops else []
            nodes = {(m.function, op_of(root).name): label for m in matches for root in m.roots} | nodes
            is_used = bool(matches)
            if matches and sum(op.type != "Const" for op in matches[0].ops) > len(matches[0].roots):
                notes.append(
                    f"{label!r} is only the last op of its pattern. The others have their own types."
                )
        if not is_used:
            notes.append(f"No op has the label {label!r}: nothing matches its type or pattern.")
    return TypeLabels(versions | exact, nodes), notes
