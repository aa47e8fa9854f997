"""`contained`: a copy of a target that calls a `Sandbox` where the original reaches the world outside."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import tensorflow as tf

from metatf import _tf
from metatf.graph.program import Body, identity, map_ops, tidied
from metatf.graph.program.dataflow import called_functions
from metatf.graph.targets import Adapter, adapter_for, map_bodies
from metatf.meta import mt
from metatf.meta.convert import Names
from metatf.meta.facts import dims_of
from metatf.meta.terms import Op, Tensor, behind_identities, make_op, op_of, rare_collections
from metatf.ops import traits
from metatf.ops.families import UNDECIDED
from metatf.running import bounds, effects, python_calls, resources
from metatf.running.arrays import as_array, has_value
from metatf.running.sandbox import Sandbox

SomeTarget = TypeVar("SomeTarget")

_DESTINATIONS = ("filename", "prefix", "destination_prefix", "tag")
_FORMATS = ("StringFormat", "AsString", "SerializeTensor", "StringJoin", "ReduceJoin")
_COMPILED = "_XlaMustCompile"


@rare_collections()
def contained(
    target: SomeTarget, sandbox: Sandbox, handles: Mapping[str, tf.Tensor] | None = None
) -> SomeTarget:
    """A copy of a concrete function, loaded graph or nest of terms; the target itself if it needs none.

    `handles` are the live resources that a function's inputs are, by name.
    """
    containment = _Containment(adapter_for(target), sandbox, handles or {})
    return map_bodies(target, containment.edited) if containment.is_needed else target


class _Containment:
    """The pass that replaces effects with calls of the sandbox, and adds its checks on loops and sizes."""

    def __init__(self, adapter: Adapter, sandbox: Sandbox, handles: Mapping[str, tf.Tensor]) -> None:
        self._sandbox, self._names = sandbox, Names()
        self._is_whole_graph, self._is_function = adapter.is_whole_graph, adapter.is_function
        bodies = adapter.bodies()
        functions = {body.function: body for body in bodies}
        ops = [op for body in bodies for op in body.ops]
        cut = [op for op in ops if sandbox.cuts and _reads_or_writes(op)]
        uses = resources.uses_of_resources(bodies, handles) if cut else ()
        self._handles = {(use.function, use.op.name): use.handle for use in uses}
        self._makes_iterators = any(op.type.startswith(resources.OWN_RESOURCES) for op in ops)
        self._in_datasets = called_functions([op for op in ops if _is_a_pipeline(op)], functions)
        bounded = bodies if sandbox.bounds else []
        self._repeated = {name for body in bounded for name in bounds.repeated_functions(body, functions)}
        watched = {body.function for body in bounded if self._needs_bounds(body)}
        # XLA cannot compile a call of the sandbox, so what it compiles cannot be watched.
        compiled_calls = [op for op in ops if watched and op.node_def.attr.get(_COMPILED)]
        compiled = set(called_functions(compiled_calls, functions))
        self._watched = set() if watched and any(map(_is_compiled, adapter.traces())) else watched - compiled
        sandbox.is_blind |= self._watched != watched
        sandbox.watches |= bool(self._watched)
        self.is_needed = any(map(self._concerns, bodies))

    def _concerns(self, body: Body) -> bool:
        return body.function in self._watched or any(self._replacer(op, body) for op in body.ops)

    def edited(self, body: Body) -> Body:
        if not self._concerns(body):
            return body
        is_watched = body.function in self._watched
        allocations = set(map(id, bounds.allocating(body))) if is_watched else set()
        originals = iter(body.ops)

        def change(op: Op) -> Op:
            original = next(originals)
            if (replacer := self._replacer(original, body)) is not None:
                op = replacer(op, body)
            if id(original) in allocations and op.type == original.type:
                return _after(op, self._size_check(op))
            return _after(op, self._step_counter(op.flat)) if is_watched and op.type == "LoopCond" else op

        new = map_ops(body, change)
        if is_watched and body.function in self._repeated:
            step = self._step_counter([op.outputs[0] for op in new.inputs])
            results = [identity([tensor], None, (step,)).outputs[0] for tensor in new.results]  # type: ignore[list-item]
            new = dataclasses.replace(new, results=tuple(results))
        return tidied(body, new)

    def _needs_bounds(self, body: Body) -> bool:
        repeats = body.function in self._repeated or "LoopCond" in body.types
        return repeats or bool(bounds.allocating(body))

    def _replacer(self, op: Op, body: Body) -> Callable[[Op, Body], Op] | None:
        """The function that makes a replacement for `op`, if it needs one."""
        kind, attr = op.type, op.node_def.attr.get
        if not self._sandbox.cuts:
            return None
        if effects.saves_checkpoint(kind):
            # A stored graph's own saver never runs, and saving the copy needs it.
            is_saver = body.function is None or "__traced_save" in body.function
            return None if self._is_whole_graph and is_saver else self._stand_in
        if effects.stores_what_passes(kind):
            return lambda op, _: identity(op.flat[:1], op.name, op.control_inputs)
        # A token in a file may now stand for any Python function, so even a stateless call is replaced.
        if effects.calls_python(kind, attr) or (kind == "PyFuncStateless" and self._is_whole_graph):
            # A dataset's threads call Python an unknown number of times. Leave that for the runner to refuse.
            return None if body.function in self._in_datasets else self._stand_in
        if effects.takes_from_iterator(kind):
            is_own = self._makes_iterators and (body.function, op.name) not in self._handles
            return None if is_own else self._stand_in
        if _reads_or_writes(op) or effects.prints_to_file(kind, attr):
            return self._stand_in
        if self._is_function and kind in traits.RANDOM and (attr("seed") or attr("seed2")):
            # Copy a seeded op: the copy has its own generator, so the original's sequence does not advance.
            return lambda op, _: make_op(op.op_def, op.node_def, op.flat, op.control_inputs)
        return None

    def _stand_in(self, op: Op, body: Body) -> Op:
        """An op that tells the sandbox what `op` was given, and gives inputs of the run as its results."""
        if not all(has_value(t.dtype) for t in op.outputs) or any(t.dtype == tf.variant for t in op.flat):
            effects.refuse([op.type])
        operands, fixed = _operands(op)
        handle = self._handles.get((body.function, op.name))
        subject = None if handle is None else id(handle)
        if "PyFunc" in op.type:
            subject = python_calls.fingerprint(str(op.node_def.attr["token"]))
        specs = {
            self._names.claim(f"{op.name or op.type}_{position}"): tf.TensorSpec(dims_of(t), t.dtype)
            for position, t in enumerate(op.outputs)
        }
        sandbox, kind, keys = self._sandbox, op.type, list(operands)

        def record(*values: np.ndarray) -> list[np.ndarray] | None:
            parts = dict(zip(keys, map(as_array, values), strict=True))
            where = [repr(parts.pop(key).tolist()).removeprefix("b") for key in _DESTINATIONS if key in parts]
            return sandbox.record(" ".join([kind, *where]), parts | fixed, subject, list(specs)) or None

        token = sandbox.token_for(record, kind, specs)
        new = _python_call(token, list(operands.values()), [t.dtype for t in op.outputs])
        node_def = new.node_def.replace(name=op.name)
        return make_op(new.op_def, node_def, new.flat, op.control_inputs, shapes=op.shapes)

    def _size_check(self, op: Op) -> Op:
        allocation, sandbox = bounds.allocation_of(op), self._sandbox

        def check(*values: np.ndarray) -> None:
            # On invalid values there is no size to check, and the op itself will raise.
            with np.errstate(all="ignore"), contextlib.suppress(*UNDECIDED):
                elements = allocation.elements(*(np.asarray(value, np.float64) for value in values))
                sandbox.use(0, float(elements))

        shapes = [mt.Shape(tensor, out_type=tf.int64) for tensor in allocation.shapes]
        return _python_call(sandbox.token_for(check), [*allocation.values, *shapes])

    def _step_counter(self, variables: Sequence[Tensor]) -> Op:
        """An op that counts one step of a loop, and watches those of its variables that can grow."""
        growing = [
            t for t in variables if has_value(t.dtype) and not tf.TensorShape(dims_of(t)).is_fully_defined()
        ]
        sandbox = self._sandbox
        # In a version 1 loop, an op runs in each step only if it has an operand from the loop.
        operands = growing or [t for t in variables if has_value(t.dtype)][:1]
        token = sandbox.token_for(lambda *sizes: sandbox.use(1, sum(map(int, sizes)), are_kept=True))
        return _python_call(token, [mt.Size(tensor, out_type=tf.int64) for tensor in operands])


def _reads_or_writes(op: Op) -> bool:
    tests = effects.takes_from_iterator, effects.takes_from_queue, effects.fills_queue, effects.writes_out
    return op.op_def.schema.has_effect and any(test(op.type) for test in tests)


def _is_a_pipeline(op: Op) -> bool:
    return op.node_def.library is not None and "Dataset" in op.type and op.type != "ReduceDataset"


def _is_compiled(function: _tf.ConcreteFunction) -> bool:
    attrs = function.function_def.attr
    return _COMPILED in attrs and attrs[_COMPILED].b


def _operands(op: Op) -> tuple[dict[str, Tensor], dict[str, np.ndarray]]:
    """What an op is given, by name: tensors, and what is fixed in the graph.

    Text made of numbers is given as those numbers and the format, so that they may differ by rounding.
    """
    tensors, fixed = {}, {}
    if op.type == "PrintV2":
        fixed["file"] = as_array(str(op.node_def.attr["output_stream"]))
    pending = [
        (arg.name if isinstance(entry, Tensor) else f"{arg.name}[{index}]", tensor)
        for arg, entry in zip(op.op_def.schema.inputs, op.inputs, strict=True)
        for index, tensor in enumerate([entry] if isinstance(entry, Tensor) else entry)
        if has_value(tensor.dtype)
    ]
    for name, tensor in pending:
        maker = behind_identities(tensor).op
        if maker.type in _FORMATS and name not in _DESTINATIONS:
            attrs = {key: maker.node_def.attr[key] for key in sorted(maker.op_def.schema.attrs)}
            fixed[f"{name} format"] = as_array(f"{maker.type} {attrs}")
            pending += [(f"{name}[{index}]", part) for index, part in enumerate(maker.flat)]
        else:
            tensors[name] = tensor
    return tensors, fixed


def _python_call(token: str, operands: list[Tensor], dtypes: Sequence[tf.DType] = ()) -> Op:
    return op_of(tf.nest.flatten(mt.PyFunc(operands, token=token, Tout=dtypes))[0])


def _after(op: Op, check: Op) -> Op:
    return make_op(op.op_def, op.node_def, op.flat, (*op.control_inputs, check), shapes=op.shapes)
