"""Works out which tensors of a graph are fed, what they are called, and which of them the caller gave."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy.typing as npt
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef

from metatf import _tf
from metatf._text import listed
from metatf.errors import TargetError
from metatf.meta.convert import Names, definitions, metatize
from metatf.meta.convert.building import is_external
from metatf.meta.convert.function_defs import read_function
from metatf.meta.convert.functions import definitions_for
from metatf.meta.terms import Identity, Op, Tensor, Value, identity_of, make_tensor, op_of, postorder
from metatf.ops.library import suggestion
from metatf.running.arrays import Argument, has_value
from metatf.running.notes import Notes
from metatf.running.outputs import Entry, refuse_unknown_ops
from metatf.running.runner import Keys

FeedKey: TypeAlias = str | Value | tf.Tensor | tf.Operation


@dataclasses.dataclass(frozen=True)
class FeedPlan:
    """Some entries with all the inputs that they need, each input under one name in all of them."""

    entries: list[Entry]
    specs: dict[str, tf.TensorSpec]
    given: dict[str, npt.ArrayLike]

    @property
    def outputs(self) -> list[Value]:
        return [value for entry in self.entries for value in entry.outputs.values()]

    @property
    def input_keys(self) -> Keys:
        return {(e.name, key): name for e in self.entries if e.name for key, name in e.keys.items()}

    @property
    def output_keys(self) -> Keys:
        return {(e.name, n.removeprefix(e.prefix)): n for e in self.entries if e.name for n in e.outputs}

    def ops_with_functions(self) -> list[Op]:
        """The ops that the outputs need, and those of the functions that they call."""
        ops = postorder(self.outputs)
        library = definitions_for(ops, {})
        return ops + called_ops(library, library)


def called_ops(library: Mapping[str, FunctionDef], names: Iterable[str]) -> list[Op]:
    """The ops in some functions, and in those that they call."""
    functions = [f for f in definitions(library, names).values() if not f.signature.attr]  # no templates
    return [op for function in functions for op in read_function(function, library).ops.values()]


def eager_value(op: Op) -> tf.Variable | tf.Tensor | None:
    """The variable or eager tensor that an op stands for, as a term's leaf or a function's capture."""
    if is_external(op):
        return op.source[-1]
    graph = op.source.graph if op.type == "Placeholder" and isinstance(op.source, tf.Operation) else None
    if not isinstance(graph, _tf.FuncGraph):
        return None
    outer = next((outer for outer, inner in graph.captures if inner.op is op.source), None)
    if not isinstance(outer, _tf.EagerTensor):
        return None
    return next((v for v in graph.variables if v.handle is outer), outer)


def feeds_in(args: Sequence[Argument]) -> Mapping[FeedKey, npt.ArrayLike]:
    """The one dict that is all the arguments of a graph, or an empty one."""
    feeds = args[0] if args else {}
    if len(args) > 1 or not isinstance(feeds, Mapping):
        raise TargetError("Tensors and graphs take one dict of feeds, such as `{'x': [1.0, 2.0]}`.")
    return feeds


def plan_feeds(
    entries: Sequence[Entry],
    ops: Sequence[Op],
    args: Sequence[Argument],
    notes: Notes,
    is_strict: bool,
    takes_one: bool = False,
) -> FeedPlan:
    """Complete the entries' inputs with the placeholders that they need, and with the feed dict in `args`.

    Unless `is_strict`, a feed may be for an input that the graph does not have. `takes_one` keeps one
    signature of those whose inputs are all fed.
    """
    fed = {
        identity_of(tensor): (tensor, value)
        for key, value in feeds_in(args).items()
        for tensor in _resolve(key, entries, ops, is_strict)
    }
    entries = _chosen(entries, fed.keys(), notes, takes_one)
    refuse_unknown_ops(value for entry in entries for value in entry.outputs.values())
    names, specs, completed = Names(), {}, []
    name_of: dict[Identity, str] = {}
    for entry in entries:
        inputs = {}
        for wanted, tensor in _inputs(entry, [tensor for tensor, _ in fed.values()]):
            if identity_of(tensor) not in name_of:
                is_taken = wanted in names.taken and entry.name
                name = names.claim(f"{entry.name}/{wanted}" if is_taken else wanted)
                name_of[identity_of(tensor)], specs[name] = name, _spec(name, tensor)
            inputs[name_of[identity_of(tensor)]] = tensor
        keys = {key: name_of[identity_of(tensor)] for key, tensor in entry.inputs.items()}
        completed.append(dataclasses.replace(entry, inputs=inputs, keys=keys))
    return FeedPlan(completed, specs, {name_of[key]: fed[key][1] for key in fed if key in name_of})


def _chosen(
    entries: Sequence[Entry], fed: Container[Identity], notes: Notes, takes_one: bool
) -> Sequence[Entry]:
    """The entries whose inputs are all fed, or else all; with `takes_one`, the default one of those."""
    served = [e for e in entries if e.inputs and all(identity_of(t) in fed for t in e.inputs.values())]
    kept = served or list(entries)
    others = [entry.name for entry in entries if entry.name not in {each.name for each in kept}]
    notes.skip((f"the signature {name}" for name in others), "the feeds lack some of their inputs")
    if not takes_one or len(kept) == 1:
        return kept
    one = next((e for e in kept if e.name == tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY), kept[0])
    others = [entry.name for entry in kept if entry is not one]
    notes.remarks.append(f"Only the signature {one.name} ran, and not {listed(others)}.")
    notes.skip((f"the signature {name}" for name in others), "")
    return [one]


def _inputs(entry: Entry, fed: list[Tensor]) -> list[tuple[str, Tensor]]:
    """The entry's own inputs, then the fed tensors and the placeholders that its outputs need, with names."""
    cut = {id(t.op) for t in (*entry.inputs.values(), *fed) if len(t.op.outputs) == 1}
    ops = postorder(entry.outputs.values(), lambda op: id(op) in cut)
    used = {id(dep) for op in ops for dep in op.deps} | {id(op_of(value)) for value in entry.outputs.values()}
    placeholders = [
        op for op in ops if op.type in ("Placeholder", "PlaceholderV2") and eager_value(op) is None
    ]
    others = [*(t for t in fed if id(t.op) in used), *(make_tensor(op, 0) for op in placeholders)]
    return [*entry.inputs.items(), *(((t.name or "input").removesuffix(":0"), t) for t in others)]


def _spec(name: str, tensor: Tensor) -> tf.TensorSpec:
    if not (isinstance(tensor.dtype, tf.DType) and has_value(tensor.dtype)):
        raise TargetError(f"The input {name!r} is not of a dtype that can be fed.")
    return tf.TensorSpec(tensor.shape.dims, tensor.dtype.base_dtype)


def _resolve(key: FeedKey, entries: Sequence[Entry], ops: Sequence[Op], is_strict: bool) -> list[Tensor]:
    """The tensors that one key of a feed dict stands for. A tensor of another graph goes by its name."""
    if isinstance(key, _tf.SymbolicTensor | tf.Operation | Tensor | Op):
        term = metatize(key)
        if any(op is op_of(term) for op in ops):
            return [term if type(term) is Tensor else make_tensor(term, 0)]
        key = term.name
    key = str(key)
    if keyed := [t for e in entries for name, t in e.inputs.items() if key in (name, f"{e.name}/{name}")]:
        return keyed
    node, _, index = key.partition(":")
    named = [op.output(int(index or 0)) for op in ops if op.name == node and (index or "0").isdigit()]
    if is_strict and not named:
        inputs = [name for entry in entries for name in entry.inputs]
        inputs += [op.name for op in ops if op.type == "Placeholder" and op.name]
        hint = suggestion(key, inputs) or f" The inputs are: {listed(inputs) or 'none'}."
        raise TargetError(f"There is no input {key!r} to feed.{hint}")
    return named[-1:]
