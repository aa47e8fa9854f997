"""Differentiates terms: TensorFlow does so for a copy in a scratch graph, and its new ops are read back."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.program.callees import Callees
from metatf.graph.program.custom_gradients import is_dispensable, with_true_gradient
from metatf.graph.program.dataflow import downstream
from metatf.meta.convert import live
from metatf.meta.convert.building import Builder, describe
from metatf.meta.convert.gradients import is_portable, wraps_a_gradient
from metatf.meta.facts import dims_of
from metatf.meta.terms import identity_of, postorder
from metatf.meta.terms.attrs import COLOCATION
from metatf.meta.terms.core import Op, Tensor, make_op, make_tensor, op_of, original_of
from metatf.meta.terms.rebuilding import Rebuilder, with_inputs
from metatf.ops import traits


def derivatives(
    ys: Sequence[Tensor],
    xs: Sequence[Tensor],
    upstream: Sequence[Tensor] = (),
    scope: str | None = None,
    **options: object,
) -> list[Tensor | None]:
    """`tf.gradients` as terms, which read the ops of `ys` themselves. New ops get names in `scope`, if any.

    Raises:
        TargetError: if there is no gradient to be had for one of the ops.
    """
    copied, outside = _between(xs, ys, upstream)
    copies = Rebuilder()
    for op in copied:
        new = with_inputs(op, tuple(map(copies.tensor, op.flat)), ()) if op.deps else op
        copies.ops[id(op)] = _differentiable(new) if wraps_a_gradient(op) else new
    # The outer graph keeps a stored graph's functions out of the eager context, where names may clash.
    with tf.Graph().as_default(), _tf.FuncGraph("derivatives").as_default() as graph:
        builder = Builder(graph)
        for op in outside:
            outputs = [tf.compat.v1.placeholder(t.dtype.base_dtype, dims_of(t)) for t in op.outputs]
            builder.made[id(op)] = outputs
        builder.build(list(map(copies.op, copied)))
        given = [[builder.get(copies.tensor(tensor)) for tensor in tensors] for tensors in (ys, xs, upstream)]
        built = [(op, builder.made[id(op)]) for op in outside]
        built += [(op, list(map(builder.get, copies.op(op).outputs))) for op in copied]
        try:
            found = tf.gradients(given[0], given[1], given[2] or None, **options)
            found = [None if each is None else tf.convert_to_tensor(each) for each in found]
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise TargetError(f"TensorFlow cannot differentiate {describe(ys[0].op)}: {error}") from error
        terms: dict[str, Tensor] = {}  # what each tensor of the scratch graph stands for, by name
        for op, tensors in built:
            # If TensorFlow made a call give its inner values too, the gradient needs a copy of that call.
            if tensors and len(tensors[0].op.outputs) > len(tensors):
                _check_repeatable(op)
            else:
                terms.update(zip((tensor.name for tensor in tensors), op.outputs, strict=False))
        return _read_back(found, terms, scope)


def _between(
    xs: Sequence[Tensor], ys: Sequence[Tensor], given: Sequence[Tensor]
) -> tuple[list[Op], list[Op]]:
    """The ops to copy, which are those that depend on `xs`; and those that placeholders can stand for."""
    starts, wanted = {id(x.op) for x in xs}, set(map(identity_of, xs))
    ops = postorder(ys, lambda op: len(xs) == 1 and id(op) in starts)
    following = downstream(ops, [op for op in ops if not wanted.isdisjoint(map(identity_of, op.flat))])
    outside: list[Op] = []

    def is_outside(op: Op) -> bool:
        # A gradient may need the value of an axis, and the shape of a handle's variable.
        is_small = op.type == "Const" and not op.deps and not op.node_def.attr.holds_weights()
        if id(op) in following or is_small or (op.type == "VarHandleOp" and not op.deps):
            return False
        outside.append(op)
        return True

    copied = postorder([*xs, *given, *ys], is_outside)
    return copied, outside


def _differentiable(wrapper: Op) -> Op:
    """A wrapper that TensorFlow can differentiate in a copy. A stored one only names its gradient."""
    if is_portable(wrapper) or original_of(wrapper) is not None:
        return wrapper
    if is_dispensable(wrapper):
        return with_true_gradient(wrapper)
    raise TargetError(
        f"{describe(wrapper)} has a custom gradient, which the terms of a stored graph do not hold. "
        "Load the model with tf.saved_model.load, and use a tf.GradientTape."
    )


def _check_repeatable(op: Op) -> None:
    callees = Callees()
    if callees.hides_an_effect(op) or not traits.RANDOM.isdisjoint(callees.types_inside(op)):
        raise TargetError(
            f"The gradient would have to run {describe(op)} again, which draws or has an effect. "
            "Use tf.gradients on the tensors of a live graph."
        )


def _read_back(
    tensors: Sequence[tf.Tensor | None], terms: dict[str, Tensor], scope: str | None
) -> list[Tensor | None]:
    """The terms for tensors of the scratch graph, over the `terms` that some of those stand for."""
    found = [tensor for tensor in tensors if tensor is not None]
    roots = live.read([tensor.op for tensor in found])
    copies: dict[int, Op] = {}

    def term(tensor: Tensor) -> Tensor:
        return terms.get(str(tensor.name)) or make_tensor(copies[id(tensor.op)], tensor.value_index)

    for op in postorder(roots, lambda op: f"{op.name}:0" in terms):
        if op.type == "Placeholder":
            raise TargetError("A custom gradient reads a tensor that is no part of the term.")
        node = op.node_def
        name = scope and f"{scope}/{op.type}"
        node = node.replace(name=name, attr=node.attr.updated({COLOCATION: None}))
        waits = tuple(copies.get(id(each)) or op_of(terms[f"{each.name}:0"]) for each in op.control_inputs)
        shapes = tuple(map(dims_of, op.outputs))
        copies[id(op)] = make_op(op.op_def, node, tuple(map(term, op.flat)), waits, shapes=shapes)
    results = iter(term(make_tensor(op, t.value_index)) for op, t in zip(roots, found, strict=True))
    return [None if tensor is None else next(results) for tensor in tensors]
