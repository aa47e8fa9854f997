"""`runner_for`: the means to run any target, on given or generated inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from multipledispatch import Dispatcher

from metatf.errors import TargetError
from metatf.graph.program.body import Body
from metatf.graph.program.gradients import with_portable_gradients
from metatf.graph.targets import adapters
from metatf.graph.targets.kinds import adapter_for
from metatf.meta.convert.conversion import metatize
from metatf.meta.terms.core import Op, Tensor
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits
from metatf.running.base import Runner, listed, named_leaves
from metatf.running.feeds import feeding_for
from metatf.running.functions import FunctionRunner
from metatf.running.outputs import Entry, entries_of, reaches_outside
from metatf.running.sessions import SessionRunner
from metatf.running.state import Start, start_of

ANY_ONE = ""

_VALUES = (Tensor, Op, tf.Tensor, tf.Operation, tf.Variable)
_runner = Dispatcher("runner")


class _Request(NamedTuple):
    args: tuple[Any, ...]
    optimize: bool
    like: Runner | None
    signature: str | None


def runner_for(
    target: Any,
    args: Sequence[Any] = (),
    *,
    optimize: bool = True,
    like: Runner | None = None,
    signature: str | None = None,
) -> Runner:
    """A `Runner` for a term, tensor, nest, graph, loaded file, function or Keras model.

    A whole graph runs through its signatures. Without any, it runs the outputs that give a value and change
    nothing; `notes` says what that leaves out.

    Args:
        target: What to run.
        args: A function's arguments, or for tensors and graphs one dict of feeds, keyed by name, signature
            key, tensor or term. Inputs that are not given are generated.
        optimize: Whether Grappler runs, as it does by default in TensorFlow.
        like: The runner that this one is compared with, which `args` were meant for. Without `args`, a
            `tf.function` is traced with its signature.
        signature: The only signature to run. `ANY_ONE` takes one that the feeds fit, or the default.
    """
    adapter = adapter_for(target)
    if signature and not isinstance(adapter, adapters.StoredAdapter):
        raise TargetError(f"Only a loaded file has signatures, so there is no {signature!r} to run.")
    if like is not None and isinstance(like, FunctionRunner) != isinstance(adapter, adapters.ConcreteAdapter):
        args = ()  # arguments are no feeds, and feeds no arguments
    runner: Runner = _runner(adapter, request=_Request(tuple(args), optimize, like, signature))
    strings = [
        name for name, spec in runner.inputs.items() if spec.dtype == tf.string and name not in runner.given
    ]
    risky = (op.type for op in runner.ops if reaches_outside(op.type, op.node_def.attr.get))
    if strings and like is None and (op_type := next(risky, None)):
        runner.close()
        raise TargetError(f"It runs {op_type}, so {strings[0]!r} may be a path. Pass a value for it.")
    return runner


@_runner.register(adapters.ConcreteAdapter)
def _for_concrete(adapter: adapters.ConcreteAdapter, request: _Request) -> Runner:
    return FunctionRunner(adapter.target, request.args, request.optimize)


@_runner.register(adapters.FunctionAdapter)
def _for_function(adapter: adapters.FunctionAdapter, request: _Request) -> Runner:
    args, optimize, like, _ = request
    signature = like.concrete.structured_input_signature if isinstance(like, FunctionRunner) else None
    try:
        if args or adapter.target.input_signature is not None:
            concrete = adapter.target.get_concrete_function(*args)
        elif signature is not None:
            concrete = adapter.target.get_concrete_function(*signature[0], **signature[1])
        else:
            concrete = _some_trace(adapter, like)
    except TargetError:
        raise
    except (TypeError, ValueError) as error:
        raise TargetError(f"Cannot trace the function with these arguments: {error}") from error
    return FunctionRunner(concrete, args, optimize)


def _some_trace(adapter: adapters.FunctionAdapter, like: Runner | None) -> Any:
    try:
        return adapter.traces()[0]
    except TargetError:
        try:
            return adapter.target.get_concrete_function(*(like.inputs.values() if like else ()))
        except TypeError:
            raise TargetError(
                "This function has no signature to make inputs from. Pass its arguments, or call it first."
            ) from None


@_runner.register((adapters.StoredAdapter, adapters.GraphAdapter))
def _for_graph(adapter: adapters.Adapter, request: _Request) -> Runner:
    args, optimize, like, signature = request
    graph = adapter.meta_graph()
    notes: list[str] = []
    # A rewrite that merges twins gives a consumer to what was an output.
    also = like.output_names if isinstance(like, SessionRunner) else ()
    entries = entries_of(graph, notes, also)
    if signature:
        known = [entry.name for entry in entries if entry.name]
        if signature not in known:
            raise TargetError(f"No signature {signature!r} can run. These can: {listed(known) or 'none'}.")
        entries = [entry for entry in entries if entry.name == signature]
    feeding = feeding_for(entries, graph.ops, args, notes, like is None, takes_one=signature is not None)
    runner = SessionRunner(feeding, start_of(graph, notes), graph.shell.graph_def.versions, optimize)
    runner.notes[:0] = notes
    return runner


@_runner.register(adapters.ValuesAdapter)
def _for_values(adapter: adapters.ValuesAdapter, request: _Request) -> Runner:
    args, optimize, like, _ = request
    if not all(getattr(term, "ground", False) for term in adapter.terms):
        raise TargetError("A term with logic variables cannot run. Put `mt.placeholder(...)` in their place.")
    terms = {name: metatize(leaf) for name, leaf in named_leaves(adapter.target) if isinstance(leaf, _VALUES)}
    body = with_portable_gradients(Body(tuple(terms.values()), named=False, graph=adapter.body.graph))
    entry = Entry(dict(zip(terms, body.outputs, strict=True)))
    ops, start = postorder(entry.outputs.values()), Start()
    stateful = [
        op.obj for op in ops if op.obj is not None and (op.type in traits.VARIABLES or "Table" in op.type)
    ]
    if stateful:
        start = start_of(adapters.GraphAdapter(stateful[0].graph).meta_graph(), [])
    versions = getattr(adapter.body.graph, "graph_def_versions", None)
    return SessionRunner(feeding_for([entry], ops, args, [], like is None), start, versions, optimize)
