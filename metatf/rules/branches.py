"""Control flow that a constant decides, in both of its versions, and control inputs that order nothing."""

from __future__ import annotations

import tensorflow as tf

from metatf.extend import Body, Functions, Op, Tensor, covers, fill_of, same_shape, with_inputs, with_node
from metatf.meta import mt, var
from metatf.patterns import any_of
from metatf.rewriting import Match, rule
from metatf.rules.definitions import Plans, example, planning

condition, a, b = var("condition"), var("a"), var("b")

_MARK = "_has_manual_control_dependencies"
_INSTANT = {"Const", "Identity", "IdentityN", "NoOp", "Placeholder"}
"""Ops that compute nothing and cannot fail, so that waiting for one only means waiting for its inputs."""


# Version 2: a conditional is one op, which calls one of its functions.


def branch_example(x: tf.Tensor) -> tf.Tensor:
    branches = [tf.function(f).get_concrete_function(x) for f in (tf.sin, tf.cos)]
    return tf.raw_ops.If(
        cond=False, input=[x], Tout=[x.dtype], then_branch=branches[0], else_branch=branches[1]
    )


@planning((branch_example, tf.TensorSpec([3])))
def constant_branch(body: Body, functions: Functions) -> Plans:
    """`cond(True, f, g)`, `switch_case(0, [f, g])` → `f()`. The other branch goes, as dropout does once
    `training` is a constant."""
    return functions.opened_branches(body)


def call_example(x: tf.Tensor) -> tf.Tensor:
    return tf.function(lambda flag: tf.cond(flag, lambda: tf.sin(x), lambda: tf.cos(x)))(tf.constant(True))


@planning((call_example, tf.TensorSpec([3])))
def constant_argument(body: Body, functions: Functions) -> Plans:
    """`f(x, True)` → a copy of `f` with `True` in it, if that decides a conditional there. A flag such as
    `training` is passed down through calls, branches and loops."""
    for op in body.callers:
        if (specialized := functions.specialized(op)) is not None:
            yield [(op, specialized)]


# Version 1: a conditional is a `Switch` for each input, and a `Merge` for each result.


def switch_example(x: tf.Tensor) -> tf.Tensor:
    unless, then = tf.raw_ops.Switch(data=x, pred=True)
    return tf.raw_ops.Merge(inputs=[tf.cos(unless), tf.sin(then)])[0]


@planning((switch_example, tf.TensorSpec([3])))
def constant_switch(body: Body, functions: Functions) -> Plans:
    """`Merge(f(Switch(x, True)[1]), g(Switch(x, True)[0]))` → `f(x)`. It is how version 1 writes a `cond`."""
    return functions.bypassed_switches(body)


@rule(
    any_of(mt.select(condition, a, b), mt.selectv2(condition, a, b)),
    same_gradient=True,
    examples=[example(lambda x: tf.where(False, tf.sin(x), x), [3])],
)
def constant_select(m: Match) -> Tensor | None:
    """`where(True, a, b)` → `a`. Whatever computes `b` may go too."""
    choice = fill_of(m[condition])
    if choice is None:
        return None
    chosen, other = (m[a], m[b]) if choice else (m[b], m[a])
    # `Select` broadcasts nothing but its condition.
    keeps_shape = m.root.op.type == "Select" or same_shape(chosen, m.root)
    return chosen if keeps_shape or (covers(chosen, other) and covers(chosen, m[condition])) else None


def wait_example(x: tf.Tensor) -> tf.Tensor:
    with tf.control_dependencies([tf.constant(1.0)]):
        return tf.sin(x)


@planning((wait_example, tf.TensorSpec([3])))
def idle_wait(body: Body, functions: Functions) -> Plans:
    """A control input on a constant, an input, a table or the op's own operand → none. Freezing and inlining
    leave many, which hide constants from other rules and keep weights in the file."""
    if not any(op.control_inputs for op in body.ops):
        return
    idle: set[int] = set()
    passed_in = body.passed_in()
    for op in body.ops:
        schema = op.op_def.schema
        is_instant = op.type in _INSTANT or schema.is_table
        if is_instant and id(op) not in passed_in and all(id(dep) in idle for dep in op.deps):
            idle.add(id(op))
        operands = {id(tensor.op) for tensor in op.flat if tensor.op.op_def.schema.pure}
        waits = tuple(each for each in op.control_inputs if id(each) not in idle and id(each) not in operands)
        if len(waits) < len(op.control_inputs) and not schema.is_flow:
            yield [(op, with_waits(op, waits))]


def with_waits(op: Op, waits: tuple[Op, ...]) -> Op:
    """`op` with these control inputs. Without any, it loses the mark that would keep it from being merged."""
    new, node = with_inputs(op, op.flat, waits), op.node_def
    if waits or not node.attr.has(_MARK):
        return new
    return with_node(new, node.replace(attr=node.attr.updated({_MARK: None})))
