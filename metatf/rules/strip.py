"""Removes what only serves training and debugging: assertions, prints, numeric checks and dropout."""

from __future__ import annotations

import numpy as np

from metatf.extend import Body, Functions, Op, behind_identities, called_function, is_same, op_of, value_of
from metatf.meta import mt, var
from metatf.patterns import dropout
from metatf.rewriting import Match, Rule, rule
from metatf.rules.conditions import keeps_shape, passes_gradient
from metatf.rules.definitions import Plans, planning

x = var("x")

_IN_A_GUARD = frozenset(["Assert", "Const", "Identity", "NoOp", "Placeholder"])


def remove(op_type: str, name: str) -> Rule:
    """The rule that replaces an op without outputs by nothing."""
    return rule(op_type, name=name, same_gradient=True)(lambda m: mt.NoOp())


def bypass(op_type: str, name: str) -> Rule:
    """The rule that replaces an op by its first input."""
    return rule(op_type, name=name, same_gradient=True)(lambda m: m.root.op.flat[0])


def only_asserts(m: Match) -> bool:
    """Whether a conditional is the one around an `Assert` of `tf.debugging`, which returns its predicate."""
    op = op_of(m.root)
    if "AssertGuard" not in (op.name or "").rpartition("/")[2] or not op.has_one_output:
        return False
    for name in op.node_def.callees():
        branch = called_function(op.node_def, name)
        if branch is None or not branch.arguments:
            return False
        result = behind_identities(branch.results[0]).op
        passed = [
            given for argument, given in zip(branch.arguments, op.flat[1:], strict=True) if argument is result
        ]
        types = {each.type for each in branch.ops.values()}
        if not passed or not is_same(passed[0], op.flat[0]) or not types <= _IN_A_GUARD:
            return False
    return True


assertion = remove("Assert", name="assertion")
"""`Assert` → nothing. Its condition goes too, if nothing else needs it."""


@rule(["If", "StatelessIf"], when=only_asserts, same_gradient=True)
def guarded_assertion(m: Match) -> bool:
    """`cond(ok, nothing, Assert)` → `True`. `tf.debugging` wraps an assertion so if it prints much data."""
    return True


printing = remove("PrintV2", name="printing")
"""`tf.print(x)` → nothing. Its formatting goes too."""

passing_print = bypass("Print", name="passing_print")
"""`Print(x, ...)` → `x`. It is the print of version 1."""

numeric_check = bypass("CheckNumerics", name="numeric_check")
"""`check_numerics(x)` → `x`. A `nan` or `inf` is then passed on."""

global_numeric_check = bypass("CheckNumericsV2", name="global_numeric_check")
"""`CheckNumericsV2(x)` → `x`. `enable_check_numerics` puts one after each op."""

no_dropout = Rule(dropout(x), x, when=keeps_shape & passes_gradient, name="no_dropout")
"""`dropout(x)` → `x`. That is its mean, and what the layer gives at inference."""


def is_generator_step(op: Op) -> bool:
    """Whether `op` moves a Keras `SeedGenerator`, or a `tf.random.Generator`, on past one draw."""
    if op.type == "RngReadAndSkip":
        count = op.flat[2].op  # a draw skips its count of elements; a user's `skip` has a constant
        return count.type == "Cast" and count.flat[0].op.type == "Prod"
    total = op.flat[1].op if op.type == "AssignVariableOp" else op
    if total is op or total.type != "AddV2" or not op.flat[1].dtype.is_integer:
        return False
    read, step = total.flat[0].op, value_of(total.flat[1])
    is_own_value = read.type == "ReadVariableOp" and is_same(read.flat[0], op.flat[0])
    return is_own_value and step is not None and step.tolist() == [0, 1]


@planning()
def idle_generator(body: Body, functions: Functions) -> Plans:
    """A step of a random generator whose draws are all gone → nothing. Keras 3 gives each dropout one, and a
    model that writes to it cannot be frozen."""
    steps = {id(op): op for op in body.ops if is_generator_step(op)}
    if not steps:
        return
    # Find the ops whose values are read. A control input alone does not count.
    needed = {id(op_of(value)) for value in body.results}
    needed |= {id(op_of(value)) for value in body.kept if not op_of(value).op_def.schema.only_reads}
    for op in reversed(body.ops):
        if id(op) in needed or (op.op_def.schema.has_effect and id(op) not in steps):
            needed.update(id(tensor.op) for tensor in op.flat)
    for step in steps.values():
        if id(step.flat[0].op) not in needed:
            idle = mt(np.zeros(3, np.int64)).op if step.outputs else mt.NoOp()
            node = idle.node_def.replace(name=step.name)
            yield [(step, Op(idle.op_def, node, (), control_inputs=step.control_inputs))]
