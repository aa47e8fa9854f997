"""Makes a `tf.custom_gradient` portable, so that it works in a copy of its op.

A custom gradient is a Python closure over tensors of the graph that it was traced in, which a copy cannot
use. So those tensors become further inputs of its `IdentityN`, and a new gradient reads them there.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from metatf import _tf
from metatf.errors import TargetError
from metatf.meta.terms.attrs import CLOSURE, CUSTOM_GRADIENT, SHAPE_HINT
from metatf.meta.terms.core import Op, with_node
from metatf.meta.terms.dtypes import typed_op
from metatf.meta.terms.types import Input, TensorTerm

Upstream: TypeAlias = tf.Tensor | tf.IndexedSlices | None
"""The gradient of one tensor, if it has any."""

_PORTABLE = "PortableGradient"


@dataclasses.dataclass(frozen=True)
class Gradient:
    """The traced gradient of one `IdentityN`."""

    function: _tf.ConcreteFunction
    closure: list[tf.Tensor]
    """The captured tensors that have to become further inputs of the op."""
    positions: list[int | None]
    """Where each of the function's captures is among the inputs and the closure; `None` if outside."""
    reads_outside: bool
    """Whether it reads a tensor of another graph than the op's, even one that this graph is passed."""

    @classmethod
    def of(
        cls, operation: tf.Operation, is_copied: Callable[[tf.Tensor], bool] | None = None
    ) -> Gradient | None:
        """Trace an op's gradient. `None` if that fails, or would lose what it adds to a collection.

        `is_copied` says which captured tensors go in the closure. By default, those of the op's own graph do.
        """
        function = _traced(lambda *g: _tf.gradient_function(operation)(operation, *g), operation.outputs)
        if function is None:
            return None
        is_copied = is_copied or (lambda tensor: tensor.graph is operation.graph)
        captures = [as_seen_in(operation.graph, tensor) for tensor in function.captured_inputs]
        local = [t for t in captures if isinstance(t, _tf.SymbolicTensor) and is_copied(t)]
        closure = [t for t in local if not any(t is given for given in operation.inputs)]
        position = {id(tensor): at for at, tensor in enumerate([*operation.inputs, *closure])}
        symbolic = [t for t in function.captured_inputs if isinstance(t, _tf.SymbolicTensor)]
        if symbolic and not operation.graph.building_function and _collects(function.graph):
            return None
        reads_outside = any(tensor.graph is not operation.graph for tensor in symbolic)
        return cls(function, closure, [position.get(id(tensor)) for tensor in captures], reads_outside)

    def holds_a_closure(self) -> bool:
        """Whether it has a custom gradient of its own, for second derivatives, that reads the op's graph."""
        inner = [op for op in self.function.graph.get_operations() if CUSTOM_GRADIENT in op.node_def.attr]
        return any(gradient and gradient.reads_outside for gradient in map(Gradient.of, inner))

    def fits(self, op: tf.Operation) -> bool:
        upstream = self.function.inputs[: len(op.inputs) - len(self.closure)]
        return all(a.dtype == b.dtype for a, b in zip(upstream, op.outputs, strict=False))

    def __call__(self, op: tf.Operation, upstream: Sequence[Upstream]) -> list[Upstream]:
        count = len(op.inputs) - len(self.closure)
        given = [
            tf.zeros_like(output) if g is None else tf.convert_to_tensor(g)
            for g, output in zip(upstream[:count], op.outputs, strict=False)
        ]
        outside = zip(self.function.captured_inputs, self.positions, strict=True)
        given += [tensor if at is None else op.inputs[at] for tensor, at in outside]
        given = list(map(_in_precision_of, given, self.function.inputs))
        results = _tf.call_flat(self.function, given[:count], given[count:])
        return [*map(_in_precision_of, results, op.inputs), *[None] * len(self.closure)]


def _traced(gradient: Callable[..., Any], outputs: Sequence[Any]) -> _tf.ConcreteFunction | None:
    """A function of the gradients of these outputs, traced; `None` if it raises."""
    specs = [tf.TensorSpec(output.shape.dims, output.dtype) for output in outputs]
    try:
        return tf.function(lambda *g: list(gradient(*g)), autograph=False).get_concrete_function(*specs)
    except Exception:
        return None


def _collects(graph: tf.Graph) -> bool:
    """Whether one of the graph's own tensors or ops is in a collection, as a version 1 summary is."""
    items = (item for key in graph.get_all_collection_keys() for item in graph.get_collection(key))
    return any(isinstance(item, _tf.SymbolicTensor | tf.Operation) and item.graph is graph for item in items)


def as_seen_in(graph: tf.Graph, tensor: tf.Tensor) -> tf.Tensor:
    """The argument by which a nested function takes a tensor of an outer graph, if it does."""
    if isinstance(tensor, _tf.SymbolicTensor) and tensor.graph is not graph:
        for external, internal in getattr(graph, "captures", ()):
            if isinstance(external, _tf.SymbolicTensor) and as_seen_in(external.graph, tensor) is external:
                return internal
    return tensor


def _in_precision_of(tensor: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    are_floats = tensor is not None and tensor.dtype.is_floating and other.dtype.is_floating
    return tf.cast(tensor, other.dtype.base_dtype) if are_floats else tensor


def is_registered(operation: tf.Operation) -> bool:
    """Whether this process has the operation's gradient. That of an imported graph may be unknown."""
    try:
        return _tf.gradient_function(operation) is not None
    except LookupError:
        return False


def wraps_a_gradient(op: Op) -> bool:
    """Whether `op` is the `IdentityN` that `tf.custom_gradient` puts around a function."""
    return op.type == "IdentityN" and getattr(op.node_def.attr, "custom_gradient", False)


def portable(op: Op, closure: Sequence[TensorTerm], *variants: Gradient) -> Op:
    """`op` with the terms of its gradient's `closure` as further inputs, and a gradient that reads them.

    The last of the `variants`, which differ in precision, serves all dtypes that no other fits.
    """

    def gradient(copy: tf.Operation, *upstream: Upstream) -> list[Upstream]:
        return next((each for each in variants if each.fits(copy)), variants[-1])(copy, upstream)

    attr = op.node_def.attr
    count = attr.get(CLOSURE, 0) + len(closure)
    attr = attr.updated({CUSTOM_GRADIENT: _registered(_PORTABLE, gradient), CLOSURE: count or None})
    return typed_op(op.op_def, op.node_def.replace(attr=attr), ((*op.flat, *closure),), op.control_inputs)


def refusing(op: Op, reason: str, only_twice: bool = False) -> Op:
    """`op`, with a gradient that raises rather than read the tensors from before an edit.

    With `only_twice`, the first derivative still works.
    """
    message = f"The custom gradient of {op.name!r} cannot follow the edit, since {reason}."
    name = op.node_def.attr[CUSTOM_GRADIENT]

    def gradient(copy: tf.Operation, *upstream: Upstream) -> list[Upstream]:
        if not only_twice:
            raise TargetError(message)
        results = _tf.registered_gradient(name)(copy, *upstream)
        return [None if g is None else tf.raw_ops.PreventGradient(input=g, message=message) for g in results]

    attr = op.node_def.attr.updated({CUSTOM_GRADIENT: _registered(_PORTABLE, gradient)})
    return with_node(op, op.node_def.replace(attr=attr))


def graphs_read_by(op: Op) -> set[tf.Graph] | None:
    """The graphs of this process whose tensors a wrapper's gradient reads; `None` if it cannot be traced."""
    try:
        python = _tf.registered_gradient(op.node_def.attr[CUSTOM_GRADIENT])
    except LookupError:  # another process registered it
        return set()
    function = _traced(lambda *g: python(None, *g), op.outputs)
    if function is None:
        return None
    return {tensor.graph for tensor in function.captured_inputs if isinstance(tensor, _tf.SymbolicTensor)}


def traced_operation(op: Op) -> tf.Operation | None:
    """The operation that a wrapper was first traced as, if its gradient reads that operation's graph."""
    name, graphs = op.node_def.attr[CUSTOM_GRADIENT], graphs_read_by(op) or ()
    wrappers = (each for graph in graphs for each in graph.get_operations() if each.type == op.type)
    named = (each for each in wrappers if CUSTOM_GRADIENT in each.node_def.attr)
    return next((each for each in named if each.get_attr(CUSTOM_GRADIENT) == name.encode()), None)


def is_portable(op: Op) -> bool:
    attr = op.node_def.attr
    return attr.custom_gradient and attr[CUSTOM_GRADIENT].startswith(_PORTABLE)


def written_inputs(op: Op) -> tuple[Input, ...]:
    """The inputs of `op`, without those that `portable` added."""
    count = op.node_def.attr.get(CLOSURE) if wraps_a_gradient(op) else None
    return (op.flat[:-count],) if count else op.inputs


def without_closure(op: Op) -> Op:
    """`op` without the inputs that `portable` added. A session then needs no feeds for them."""
    attr = op.node_def.attr.updated({CLOSURE: None, SHAPE_HINT: None})
    return typed_op(op.op_def, op.node_def.replace(attr=attr), written_inputs(op), op.control_inputs)


def bind(operation: tf.Operation, closure: Sequence[tf.Tensor] = ()) -> None:
    """Register a gradient that is bound to this one operation, in place of its portable one.

    `tf.saved_model.save` needs that: it traces each gradient's name once, and passes it no op. `closure` is
    the inputs that the operation was built without.
    """
    gradient, graph, name = _tf.gradient_function(operation), weakref.ref(operation.graph), operation.name
    names = [tensor.name for tensor in closure]  # a registered gradient must not keep its graph alive

    def own(op: tf.Operation | None, *upstream: Upstream) -> list[Upstream]:
        op = op or graph().get_operation_by_name(name)  # type: ignore[union-attr]
        further = list(map(graph().get_tensor_by_name, names))  # type: ignore[union-attr]
        whole = SimpleNamespace(inputs=[*op.inputs, *further], outputs=[*op.outputs, *further])
        return gradient(whole, *upstream, *[None] * len(further))[: len(op.inputs)]

    _tf.set_attr(operation, CUSTOM_GRADIENT, AttrValue(s=_registered("CustomGradient", own).encode()))


def run_eagerly(op: Op, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """The outputs of an `IdentityN`, with its gradient on the open tapes."""
    outputs = list(map(tf.stop_gradient, inputs))
    name, ran = op.node_def.attr[CUSTOM_GRADIENT], SimpleNamespace(inputs=inputs, outputs=outputs)
    _tf.record_operation(op.type, outputs, inputs, lambda *g: _tf.registered_gradient(name)(ran, *g))
    return outputs


def _registered(kind: str, gradient: Callable[..., list[Upstream]]) -> str:
    name = f"{kind}-{_tf.unique_id()}"
    tf.RegisterGradient(name)(gradient)
    return name
