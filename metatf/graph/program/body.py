"""`Body`, one dataflow graph: a program's main graph, or a function's. `Editor` rebuilds one."""

from __future__ import annotations

import dataclasses
import functools
import operator
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from tensorflow.core.framework.function_pb2 import FunctionDef

from metatf.errors import TargetError, TermError
from metatf.meta.convert.reading import parse_input
from metatf.meta.convert.writing import assign_names
from metatf.meta.facts import Dims, shapes_of
from metatf.meta.terms import loops, make_node_def, postorder, rare_collections
from metatf.meta.terms.attrs import COLOCATION, SHAPE_HINT, Attrs
from metatf.meta.terms.core import Op, Tensor, Value, make_op, make_tensor, op_of, original_of, with_node
from metatf.meta.terms.dtypes import constant, typed_op
from metatf.meta.terms.rebuilding import Rebuilder, retyped, with_inputs
from metatf.meta.terms.symbol import TFlowMetaOpDef
from metatf.ops import traits
from metatf.ops.library import suggestion
from metatf.ops.values import AttrList

_INT32, _INT64 = tf.int32, tf.int64
_BLANK = {name: Attrs(TFlowMetaOpDef(name), {}) for name in ("Identity", "IdentityN", "NoOp", "Snapshot")}


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """The ops that some results, effects and kept values depend on, and the inputs, used or not."""

    results: tuple[Value, ...] = ()
    """The values that a caller gets, by position. A whole graph has none, since its signatures name them."""
    inputs: tuple[Op, ...] = ()
    _: dataclasses.KW_ONLY
    effects: tuple[Op, ...] = ()
    """The ops that run whether or not a result needs them."""
    kept: tuple[Value, ...] = ()
    """Further values that must stay: those that are referred to by name, and those that nothing consumes."""
    named: bool = True
    """Whether the outputs keep their names, and every op has a name of its own."""
    function: str | None = None
    """The name of the library function that this is the body of."""
    has_arguments: bool = False
    """Whether callers pass the inputs by position, so that none may go."""
    graph: tf.Graph | None = None
    """The live graph that it was read from."""
    fed: frozenset[str] = frozenset()
    """The nodes that are not placeholders, but that a signature, saver or asset feeds all the same."""
    library: Mapping[str, FunctionDef] = dataclasses.field(default_factory=dict)
    """The functions of the stored graph that it is part of."""

    @functools.cached_property
    def outputs(self) -> tuple[Value, ...]:
        """The results, the effects and the kept values."""
        return (*self.results, *self.effects, *self.kept)

    def with_outputs(self, change: Callable[[Value], Value], inputs: Iterable[Op]) -> Body:
        """The body with other inputs, and each output passed through `change`."""
        return dataclasses.replace(
            self,
            inputs=tuple(inputs),
            results=tuple(map(change, self.results)),
            effects=tuple(op_of(change(op)) for op in self.effects),
            kept=tuple(map(change, self.kept)),
        )

    def passed_in(self) -> set[int]:
        """The identities of the arguments that a caller may compute with effects.

        A function starts before its arguments are ready, so waiting for one of them may order something.
        """
        return {id(op) for op in self.inputs if self.function is not None and op.dtypes != (tf.resource,)}

    def keeping(self, values: Iterable[Value]) -> Body:
        """The body with more values that must stay."""
        return dataclasses.replace(self, kept=(*self.kept, *values))

    @functools.cached_property
    def ops(self) -> list[Op]:
        """Every op, inputs first, with the markers of version 1 loops."""
        return postorder((*self.inputs, *self.outputs))

    @functools.cached_property
    def types(self) -> frozenset[str]:
        """The types of its ops. A pass checks these first, so that it costs nothing where it has no work."""
        return frozenset(map(operator.attrgetter("type"), self.ops))

    def of_type(self, types: Iterable[str]) -> list[Op]:
        """The ops of these types, inputs first."""
        present = self.types.intersection(types)
        return [op for op in self.ops if op.type in present] if present else []

    @functools.cached_property
    def callers(self) -> list[Op]:
        """The ops that refer to a function, inputs first."""
        return callers_in(self.ops)

    @functools.cached_property
    def by_name(self) -> dict[str, Op]:
        return {name: op for op in self.ops if isinstance(name := op.name, str)}

    def lookup(self, name: str) -> Value:
        """The tensor `node:0`, or the op `node`."""
        return lookup(self.by_name, name)

    def tensor(self, name: str) -> Tensor:
        """The tensor `node:1`, or the first output of `node`."""
        value = self.lookup(name)
        return value if isinstance(value, Tensor) else value.output(0)

    @rare_collections()
    def tensors(self) -> list[Value]:
        """Each tensor once, inputs first: of several outputs, those in use; for an op with none, the op."""
        used: dict[int, dict[int, Tensor]] = {}
        for value in (*(t for op in self.ops for t in op.flat), *self.outputs):
            if type(value) is Tensor and len(value.op.dtypes or ()) != 1:
                used.setdefault(id(value.op), {})[value.value_index] = value
        found: list[Value] = []
        for op in loops.without_markers(self.ops):
            if id(op) in used:
                found += [tensor for _, tensor in sorted(used[id(op)].items())]
            else:
                found += op.outputs or [op]
        return found


def lookup(ops: Mapping[str, Op], name: str) -> Value:
    node, index = parse_input(name)
    if node not in ops:
        raise TargetError(f"The graph has no node named {node!r}.{suggestion(node, list(ops)[:20_000])}")
    return ops[node].output(index) if ":" in name else ops[node]


def callers_in(ops: Iterable[Op]) -> list[Op]:
    return [op for op in ops if getattr(op.node_def, "library", None) is not None]


def whole_graph(
    ops: Sequence[Op],
    pinned: Iterable[Value],
    *,
    order: Sequence[Op] = (),
    graph: tf.Graph | None = None,
    fed: frozenset[str] = frozenset(),
    library: Mapping[str, FunctionDef] | None = None,
) -> Body:
    """The body that keeps the `pinned` values and the nodes that nothing consumes.

    `order` is `ops` with inputs first and the markers of loops, if that is at hand.
    """
    inputs = tuple([op for op in ops if op.type in traits.INPUTS])
    body = Body((), inputs, kept=(*pinned, *sinks(ops, inputs)), graph=graph, fed=fed, library=library or {})
    if order:
        body.__dict__["ops"] = list(order)
    return body


def has_same_ops(old: Body, new: Body) -> bool:
    return new is old or (len(new.ops) == len(old.ops) and {*map(id, new.ops)} == {*map(id, old.ops)})


def is_stateful(body: Body) -> bool:
    return any(op.op_def.schema.stateful for op in loops.without_markers(body.ops))


def sinks(ops: Sequence[Op], inputs: Iterable[Op]) -> list[Op]:
    """The ops that nothing consumes, but for the `inputs`."""
    consumed = {id(dep) for op in ops for dep in op.deps}.union(map(id, inputs))
    return [op for op in ops if id(op) not in consumed]


def identity(
    tensors: Sequence[Tensor],
    name: str | None,
    controls: tuple[Op, ...] = (),
    device: str = "",
    op_type: str = "Identity",
) -> Op:
    """An op that passes `tensors` on."""
    attr = _BLANK[op_type if len(tensors) == 1 else "IdentityN"]
    node_def = make_node_def(attr.op_def.name, name, attr, device)
    inputs = tuple(tensors) if attr.op_def.name == "IdentityN" else tensors[0]
    return typed_op(attr.op_def, node_def, (inputs,), controls)


def no_op(controls: Iterable[Op], name: str | None = None) -> Op:
    """An op that does nothing but wait on `controls`."""
    attr = _BLANK["NoOp"]
    return make_op(attr.op_def, make_node_def("NoOp", name, attr), (), distinct(controls))


def placeholder(dtype: tf.DType, dims: Dims, name: str | None) -> Op:
    """A new input."""
    attr = Attrs(TFlowMetaOpDef("Placeholder"), {"dtype": dtype.base_dtype, "shape": tf.TensorShape(dims)})
    return make_op(attr.op_def, make_node_def("Placeholder", name, attr, token=uuid.uuid4().int), ())


def named_constant(value: ArrayLike, name: str | None) -> Tensor:
    return with_name(constant(np.asarray(value)).op, name).output(0)


def distinct(ops: Iterable[Op]) -> tuple[Op, ...]:
    """Each op once, by identity. A set would compare all that they depend on."""
    return tuple({id(op): op for op in ops}.values())


def with_name(op: Op, name: str | None) -> Op:
    return op if name == op.node_def.name else with_node(op, op.node_def.replace(name=name))


def with_attrs(op: Op, changes: Mapping[str, object]) -> Op:
    """`op` with some attrs changed, or removed where the value is `None`. Its dtypes and shapes must hold."""
    return with_node(op, op.node_def.replace(attr=op.node_def.attr.updated(changes)))


class Editor(Rebuilder):
    """Rebuilds a body. Call `rebuild` on each of its ops in order, `replace` where you will, and `finish`."""

    def __init__(self) -> None:
        super().__init__()
        self.stale: set[int] = set()
        """The ops whose consumers' static shapes may no longer hold."""
        self.suspect: set[int] = set()
        """The ops with new integer values. Their consumers keep their shapes unless inference disagrees."""

    def remake(self, op: Op, flat: tuple[Tensor, ...], controls: tuple[Op, ...]) -> Op:
        if (self.stale or self.suspect) and self._loses_its_shapes(op, flat):
            self.stale.add(id(op))
            return _inferred_again(op, flat, controls)
        return with_inputs(op, flat, controls)

    def _loses_its_shapes(self, op: Op, flat: tuple[Tensor, ...]) -> bool:
        if any(id(tensor.op) in self.stale for tensor in op.flat):
            return True
        if not any(id(tensor.op) in self.suspect for tensor in op.flat):
            return False
        if original_of(op) is None and not op.node_def.attr.has(SHAPE_HINT):
            return True  # it has no recorded shapes, only inferred ones
        if any(map(may_be_a_shape, op.outputs)):
            self.suspect.add(id(op))
        pairs = zip(shapes_of(op), shapes_of(_inferred_again(op, flat, ())), strict=False)
        return not all(tf.TensorShape(old).is_compatible_with(new) for old, new in pairs)

    def finish(self, body: Body, *, is_partial: bool = False) -> Body:
        """The edited body, or `body` itself if nothing changed. Its outputs keep their names.

        An op that was not rebuilt over a changed input is an error, unless `is_partial` is set.
        """
        if not self.ops:
            return body
        for op in () if is_partial else body.ops:
            if id(op) not in self.ops and not self.ops.keys().isdisjoint(map(id, op.deps)):
                raise TermError(
                    f"The {op.type} {op.name!r} would keep its old inputs. "
                    "Call `rebuild` on every op of the body, in order."
                )
        inputs = [self.ops.get(id(op), op) for op in body.inputs]
        if not body.named:
            return body.with_outputs(self.value, inputs)
        holders = {id(old): new for old, new in zip(body.inputs, inputs, strict=True)}
        counts: dict[int, int] = {}
        for value in body.outputs:
            count = value.value_index + 1 if isinstance(value, Tensor) else len(value.outputs)
            counts[id(op_of(value))] = max(count, counts.get(id(op_of(value)), 0))

        def under_its_name(value: Value) -> Value:
            op = op_of(value)
            if id(op) not in holders:
                holders[id(op)] = self._holder(op, counts[id(op)])
            if isinstance(value, Tensor):
                return make_tensor(holders[id(op)], value.value_index)
            return holders[id(op)]

        return body.with_outputs(under_its_name, inputs)

    def _holder(self, op: Op, count: int) -> Op:
        """An op with the name of `op`, which gives what the first `count` outputs of `op` became."""
        if id(op) not in self.replaced or not count:
            return self.op(op)
        tensors = [self.tensor(make_tensor(op, index)) for index in range(count)]
        first = tensors[0].op
        in_place = all(t.op is first and t.value_index == index for index, t in enumerate(tensors))
        if in_place and first.node_def.name == op.node_def.name:
            return first
        return identity(tensors, op.node_def.name, device=op.node_def.device)


def _inferred_again(op: Op, flat: tuple[Tensor, ...], controls: tuple[Op, ...]) -> Op:
    same_dtypes = all(new.dtype is old.dtype for new, old in zip(flat, op.flat, strict=True))
    if same_dtypes and op.op_def.schema.may_call:  # a call keeps the shapes that it was traced for
        return with_inputs(op, flat, controls)
    return retyped(op, flat, controls)


def may_be_a_shape(tensor: Value) -> bool:
    """Whether the static shapes of a tensor's consumers can depend on its value."""
    dtype = getattr(tensor, "dtype", None)
    return dtype is _INT32 or dtype is _INT64


def map_ops(body: Body, change: Callable[[Op], Op | Tensor]) -> Body:
    """The body with each op, rebuilt over its new inputs, passed through `change`.

    `change` returns an op to put in its place, which may be itself, or a tensor for its only output.
    """
    editor = Editor()
    for op in body.ops:
        new = change(editor.rebuild(op))
        if isinstance(new, Tensor) and op.has_one_output:
            editor.replace(op, 0, new)
        elif not isinstance(new, Op):
            raise TermError(f"For the {op.type} {op.name!r}, `change` must return an op, but gave {new!r}.")
        elif new is not op:
            editor.ops[id(op)] = new
    return editor.finish(body)


def with_replaced(body: Body, pairs: Iterable[tuple[Tensor, Tensor]]) -> Body:
    """The body with the second tensor of each pair in place of the first. The new ones are not rebuilt."""
    editor = Editor()
    for old, new in pairs:
        editor.replace(old.op, old.value_index, new)
    for op in body.ops:
        editor.rebuild(op)
    return editor.finish(body)


def tidied(old: Body, new: Body) -> Body:
    """`new`, with one distinct name for each op, and no colocation with a node that has gone."""
    if new is old or not new.named:
        return new
    nodes = [op.node_def for op in new.ops]
    names = {node.name for node in nodes}
    if None in names or len(names) < len(new.ops):
        known = {id(op.node_def) for op in old.ops}
        unchanged = [op for op in new.ops if id(op.node_def) in known]
        assigned = assign_names(
            new.ops, [*new.inputs, *loops.without_markers(map(op_of, new.outputs)), *unchanged]
        )
        in_order = map(assigned.get, map(id, new.ops))
        new = map_ops(new, lambda op: with_name(op, next(in_order)))
        names = set(assigned.values())
    if not any(attr.has(COLOCATION) for attr in {id(node.attr): node.attr for node in nodes}.values()):
        return new
    gone = {op.node_def.name for op in old.ops} - names
    return map_ops(new, lambda op: recolocated(op, lambda name: None if name in gone else name))


def recolocated(op: Op, rename: Callable[[str], str | None]) -> Op:
    """`op`, with the nodes that it is colocated with renamed, or dropped where `rename` gives `None`."""
    attr = op.node_def.attr
    if not attr.has(COLOCATION) or not isinstance(attr[COLOCATION], tuple):
        return op

    def renamed(group: str) -> str | None:
        if not str(group).startswith("loc:@"):
            return group
        return (name := rename(group.removeprefix("loc:@"))) and f"loc:@{name}"

    groups = AttrList(filter(None, map(renamed, attr[COLOCATION])))
    return op if groups == attr[COLOCATION] else with_attrs(op, {COLOCATION: groups or None})
