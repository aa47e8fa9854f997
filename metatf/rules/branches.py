"""Control flow that a constant decides, in both of its versions, and waits that order nothing."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from metatf.extend import Body, Editor, Op, Tensor, same_shape, tidied, value_of
from metatf.graph.program.branches import bypasses, taken_output
from metatf.graph.program.calls import CALLERS, arguments_of, functions_of
from metatf.graph.program.inlining import taken_branch
from metatf.graph.program.replacing import Plan
from metatf.meta import mt, var
from metatf.meta.facts import covers, fill_of
from metatf.meta.terms import loops
from metatf.meta.terms.core import with_node
from metatf.meta.terms.keys import is_same
from metatf.meta.terms.rebuilding import with_inputs
from metatf.ops import traits
from metatf.patterns import any_of
from metatf.rewriting import Match, Rule
from metatf.rewriting.functions import Functions

condition, a, b = var("condition"), var("a"), var("b")

_MARK = "_has_manual_control_dependencies"
_INSTANT = {"Const", "Identity", "IdentityN", "NoOp", "Placeholder", *traits.TABLES}
"""Ops that compute nothing and cannot fail, so that a wait for one is only a wait for its inputs."""


def is_decided(op: Op) -> bool:
    """Whether `op` is a conditional, a `Switch` or a `Select` on a constant."""
    if op.type in ("Select", "SelectV2"):
        return fill_of(op.flat[0]) is not None
    return taken_branch(op) is not None or taken_output(op) is not None


# Version 2: a conditional is one op, which calls one of its functions.


def open_taken_branches(body: Body, functions: Functions) -> Iterator[Plan]:
    decided = [(op, taken_branch(op)) for op in body.ops if op.type in traits.CONDITIONALS]
    # A constant of the branch would be outside a version 1 loop that the conditional is in.
    in_loops = loops.inside_loops(body.ops) if any(name for _, name in decided) else set()
    for op, name in decided:
        if name is not None and id(op) not in in_loops and not op.node_def.attr.custom_gradient:
            opened = functions.opened(op, name)
            if opened is not None:
                outputs, done = opened
                yield [(op, done), *zip(op.outputs, outputs, strict=True)]


def branch_example(x: tf.Tensor) -> tf.Tensor:
    branches = [tf.function(f).get_concrete_function(x) for f in (tf.sin, tf.cos)]
    return tf.raw_ops.If(
        cond=False, input=[x], Tout=[x.dtype], then_branch=branches[0], else_branch=branches[1]
    )


constant_branch = Rule.from_plan(
    open_taken_branches,
    name="constant_branch",
    same_gradient=True,
    examples=[(branch_example, tf.TensorSpec([3]))],
)
"""`cond(True, f, g)`, `switch_case(0, [f, g])` → `f()`. The other branch goes, as dropout does once
`training` is a constant."""


def constant_arguments(op: Op, functions: Functions) -> dict[int, np.ndarray]:
    """The scalars that an op passes to its functions on every call, by position."""
    arguments = dict(enumerate(arguments_of(op)))
    if CALLERS[op.type].is_loop:
        step = functions.body(functions_of(op)[1], op)
        arguments = {at: each for at, each in arguments.items() if step is not None and hands_on(step, at)}
    # A float argument may be differentiated, which a constant inside the function could not be.
    exact = {at: each for at, each in arguments.items() if each.dtype.is_bool or each.dtype.is_integer}
    values = {at: value_of(each) for at, each in exact.items()}
    return {at: value for at, value in values.items() if value is not None and value.shape == ()}


def hands_on(step: Body, position: int) -> bool:
    """Whether the body of a loop leaves one of its variables as it is."""
    result = step.results[position]
    while isinstance(result, Tensor) and result.op.type == "Identity":
        result = result.op.flat[0]
    return is_same(result, step.inputs[position].output(0))


def specialized(op: Op, functions: Functions, entered: tuple[str, ...] = ()) -> dict[str, Body]:
    """Those functions of an op in which its constant arguments decide something, with those in them."""
    if op.type not in CALLERS or op.node_def.attr.custom_gradient:
        return {}
    constants, found = constant_arguments(op, functions), {}
    for name in functions_of(op) if constants else ():
        body = None if name in entered else functions.body(name, op)
        if body is None:
            continue
        editor, decides = Editor(), False
        for position, value in constants.items():
            editor.replace(body.inputs[position], 0, mt(value))
        for old in body.ops:
            new = editor.rebuild(old)
            if new is not old and not decides:
                is_newly_decided = is_decided(new) and not is_decided(old)
                decides = is_newly_decided or passes_more(old, new, functions, (*entered, name))
        if decides:
            found[name] = tidied(body, editor.finish(body))
    return found


def passes_more(old: Op, new: Op, functions: Functions, entered: tuple[str, ...]) -> bool:
    """Whether a call passes on a further constant, which decides something deeper down."""
    if old.type not in CALLERS:
        return False
    has_more = len(constant_arguments(new, functions)) > len(constant_arguments(old, functions))
    return has_more and bool(specialized(new, functions, entered))


def specialize_calls(body: Body, functions: Functions) -> Iterator[Plan]:
    for op in body.ops:
        if op.type in CALLERS and (bodies := specialized(op, functions)):
            yield [(op, functions.calling(op, bodies))]


def call_example(x: tf.Tensor) -> tf.Tensor:
    return tf.function(lambda flag: tf.cond(flag, lambda: tf.sin(x), lambda: tf.cos(x)))(tf.constant(True))


constant_argument = Rule.from_plan(
    specialize_calls,
    name="constant_argument",
    same_gradient=True,
    examples=[(call_example, tf.TensorSpec([3]))],
)
"""`f(x, True)` → a copy of `f` with `True` in it, if that decides a conditional there. A flag such as
`training` is passed down through calls, branches and loops."""


# Version 1: a conditional is a `Switch` for each input, and a `Merge` for each result.


def switch_example(x: tf.Tensor) -> tf.Tensor:
    unless, then = tf.raw_ops.Switch(data=x, pred=True)
    return tf.raw_ops.Merge(inputs=[tf.cos(unless), tf.sin(then)])[0]


constant_switch = Rule.from_plan(
    lambda body, functions: bypasses(body)[0],
    name="constant_switch",
    same_gradient=True,
    examples=[(switch_example, tf.TensorSpec([3]))],
)
"""`Merge(f(Switch(x, True)[1]), g(Switch(x, True)[0]))` → `f(x)`. It is how version 1 writes a `cond`."""


def selected(m: Match) -> Tensor | None:
    choice = fill_of(m[condition])
    if choice is None:
        return None
    chosen, other = (m[a], m[b]) if choice else (m[b], m[a])
    if m.root.op.type == "Select":  # it broadcasts nothing but its condition
        return chosen
    return (
        chosen
        if same_shape(chosen, m.root) or (covers(chosen, other) and covers(chosen, m[condition]))
        else None
    )


constant_select = Rule(
    any_of(mt.select(condition, a, b), mt.selectv2(condition, a, b)),
    selected,
    name="constant_select",
    same_gradient=True,
    examples=[(lambda x: tf.where(False, tf.sin(x), x), tf.TensorSpec([3]))],
)
"""`where(True, a, b)` → `a`. Whatever computes `b` may go too."""


def drop_idle_waits(body: Body, functions: Functions) -> Iterator[Plan]:
    if not any(op.control_inputs for op in body.ops):
        return
    idle: set[int] = set()
    passed_in = body.passed_in()
    for op in body.ops:
        if op.type in _INSTANT and id(op) not in passed_in and all(id(dep) in idle for dep in op.deps):
            idle.add(id(op))
        operands = {id(tensor.op) for tensor in op.flat if tensor.op.op_def.schema.pure}
        waits = tuple(each for each in op.control_inputs if id(each) not in idle and id(each) not in operands)
        if len(waits) < len(op.control_inputs) and op.type not in traits.FLOW:
            yield [(op, with_waits(op, waits))]


def with_waits(op: Op, waits: tuple[Op, ...]) -> Op:
    """Tracing marks an op that has control inputs, and the mark would tell it from its twin."""
    new, node = with_inputs(op, op.flat, waits), op.node_def
    if waits or not node.attr.has(_MARK):
        return new
    return with_node(new, node.replace(attr=node.attr.updated({_MARK: None})))


def wait_example(x: tf.Tensor) -> tf.Tensor:
    with tf.control_dependencies([tf.constant(1.0)]):
        return tf.sin(x)


idle_wait = Rule.from_plan(
    drop_idle_waits, name="idle_wait", same_gradient=True, examples=[(wait_example, tf.TensorSpec([3]))]
)
"""A control input on a constant, an input, a table or the op's own operand → none. Freezing and inlining
leave many, which hide constants from other rules and keep weights in the file."""

RULES = [constant_branch, constant_argument, constant_switch, constant_select, idle_wait]
