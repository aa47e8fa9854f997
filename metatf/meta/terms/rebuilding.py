"""The one way to rebuild a graph: each op, inputs first, over what its inputs have become."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from metatf.meta.terms.attrs import SHAPE_HINT
from metatf.meta.terms.core import Op, Tensor, Value, make_op, make_tensor, op_of, original_of
from metatf.meta.terms.dtypes import typed_op
from metatf.meta.terms.keys import identity_of
from metatf.meta.terms.traversal import postorder


def with_inputs(op: Op, flat: tuple[Tensor, ...], controls: tuple[Op, ...] | None = None) -> Op:
    """`op` over other inputs of the same dtypes and shapes, so that its recorded shapes still hold.

    `flat` has the inputs with any lists spliced in. By default the op keeps its control inputs.
    """
    controls = op.control_inputs if controls is None else controls
    origin = op.origin if op.source is None else original_of(op)
    return make_op(op.op_def, op.node_def, flat, controls, None, origin, op.shapes)


def retyped(op: Op, flat: tuple[Tensor, ...], controls: tuple[Op, ...] | None = None) -> Op:
    """As `with_inputs`, for inputs of any dtypes and shapes. The op forgets its recorded shapes."""
    controls = op.control_inputs if controls is None else controls
    node, attr = op.node_def, op.node_def.attr
    pairs = zip(flat, op.flat, strict=True)
    if not all(type(new) is Tensor and new.dtype is old.dtype for new, old in pairs):
        return typed_op(op.op_def, node, attr.schema.group(flat, attr.get), controls)
    if attr.has(SHAPE_HINT):
        node = node.replace(attr=attr.updated({SHAPE_HINT: None}))
    return make_op(op.op_def, node, flat, controls)


class Rebuilder:
    """Remembers what ops and tensors became. Call `rebuild` on each op, inputs first."""

    def __init__(self) -> None:
        self.ops: dict[int, Op] = {}
        """What each changed op became, by identity. It has an entry for each op in `replaced` too."""
        self.replaced: dict[int, dict[int | None, Value]] = {}
        """What stands for an op's outputs, by index, or for the op itself under `None`."""

    def rebuild(self, op: Op) -> Op:
        """`op` over the new inputs; `op` itself if there are none."""
        # This is the inner loop of every edit, so the common case of `tensor` is written out.
        ops, controls = self.ops, op.control_inputs
        flat, changed = [], False
        for tensor in op.flat:
            key = id(tensor.op)
            if key in ops:
                changed = True
                if key in self.replaced:
                    tensor = self.tensor(tensor)
                else:
                    tensor = make_tensor(ops[key], tensor.value_index, tensor.given_dtype)
            flat.append(tensor)
        if controls and any(id(control) in ops for control in controls):
            controls = tuple({id(control): control for control in map(self.op, controls)}.values())
        elif not changed:
            return op
        ops[id(op)] = new = self.remake(op, tuple(flat), controls)
        return new

    def remake(self, op: Op, flat: tuple[Tensor, ...], controls: tuple[Op, ...]) -> Op:
        """The copy of an op whose inputs changed. Override it if their shapes or dtypes may."""
        return with_inputs(op, flat, controls)

    def replace(self, op: Op, index: int | None, value: Value) -> None:
        """Have `value` stand for one output of `op`, or for the op itself."""
        key = id(op)
        self.replaced.setdefault(key, {})[index] = value
        self.ops.setdefault(key, op)

    def tensor(self, tensor: Tensor) -> Tensor:
        key = id(tensor.op)
        if key not in self.ops:
            return tensor
        if key in self.replaced and tensor.value_index in self.replaced[key]:
            return self.replaced[key][tensor.value_index]  # type: ignore[return-value]
        return make_tensor(self.ops[key], tensor.value_index, tensor.given_dtype)

    def op(self, op: Op) -> Op:
        """The op that replaces `op` as a control input."""
        replaced = self.replaced.get(id(op))
        if replaced is not None and (None in replaced or op.has_one_output):
            return op_of(next(iter(replaced.values())))
        return self.ops.get(id(op), op)

    def value(self, value: Value) -> Value:
        return self.tensor(value) if isinstance(value, Tensor) else self.op(value)


def rebuilt(
    roots: Iterable[Value],
    replacements: Iterable[tuple[Value, Value]] = (),
    change: Callable[[Op], Op] | None = None,
    *,
    keep_shapes: bool = True,
) -> list[Value]:
    """`roots` with each `(old, new)` pair replaced, and each op, once rebuilt, passed through `change`.

    Without `keep_shapes`, the ops that follow a change take their dtypes and shapes from it.
    """
    roots, pairs = list(roots), list(replacements)
    rebuilder = Rebuilder() if keep_shapes else _Retyper()
    for old, new in pairs:
        rebuilder.replace(op_of(old), identity_of(old)[1], new)
    for op in postorder(roots, lambda op: id(op) in rebuilder.replaced and op.has_one_output):
        current = rebuilder.rebuild(op)
        if change is not None and (changed := change(current)) is not current:
            rebuilder.ops[id(op)] = changed
    return list(map(rebuilder.value, roots))


class _Retyper(Rebuilder):
    def remake(self, op: Op, flat: tuple[Tensor, ...], controls: tuple[Op, ...]) -> Op:
        return retyped(op, flat, controls)
