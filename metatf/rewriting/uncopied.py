"""The ops that must not be copied when tensors are rewritten in their own live graph.

Ops there cannot be changed, so an op over new inputs is a copy beside the original. The copy of an input, a
write or a random draw would be a second one, so these stay on their old inputs.
"""

from __future__ import annotations

from collections.abc import Iterator

import tensorflow as tf

from metatf.errors import warn
from metatf.graph.program import Body
from metatf.graph.program.callees import Callees
from metatf.graph.program.replacing import with_plans_applied
from metatf.meta.convert import describe
from metatf.meta.terms import Op, loops, op_of, postorder, reachable, with_inputs
from metatf.meta.terms.symbol import TFlowMetaOpDef
from metatf.ops import traits
from metatf.rewriting.safety import Protected
from metatf.rewriting.scope import Scope


class UncopiedOps:
    """The ops of one body that are never copied. In a whole graph there are none, as all of it is new.

    `keeps_values` says that the rules change no value, so that nothing is lost where they are not applied.
    """

    def __init__(self, scope: Scope, keeps_values: bool) -> None:
        self.ops: dict[int, Op] = {}
        """The ops that stay on their old inputs, by `id`. A rule may still replace one."""
        self.before_writes: list[Op] = []
        """The ops that a write depends on. No rule touches them, as a copy would not run before it."""
        self._body, self._callees, self._keeps_values = scope.body, scope.callees, keeps_values
        body = scope.body
        if body.named:
            return
        # The caller runs the copy of a target op, such as a training step, and of the ops that it groups.
        targets = (value for value in body.outputs if type(value) is Op)
        run_instead = set(map(id, reachable(targets, lambda op: op.control_inputs)))
        for op in body.ops:
            if op.source is None or not op.deps or not has_identity(op, self._callees):
                continue
            # Where a rule changes a read of a ref variable, the write after it has to wait for the new read.
            awaited = [control for waiting in (op, *op.deps) for control in waiting.control_inputs]
            follows_a_read = not keeps_values and any(map(scope.memory.is_read_by, awaited))
            if op.type in traits.INPUTS or not (id(op) in run_instead or follows_a_read):
                self.ops[id(op)] = op
        if self.ops and not loops.inside_loops(body.ops).isdisjoint(self.ops):
            # An op cannot stay in its version 1 loop while the rest of the loop is copied.
            self.ops |= {id(op): op for op in body.of_type(traits.EXITS)}
        self.before_writes = postorder(dep for op in self.ops.values() if self._writes(op) for dep in op.deps)

    def free_ops(self) -> list[Op]:
        """The ops that a rule may replace, inputs first: those whose replacement would reach an output."""
        if not self.ops:
            return self._body.ops
        frozen, outputs = set(map(id, self.before_writes)), self._body.outputs
        inner = postorder(outputs, lambda op: id(op) in self.ops or id(op) in frozen)
        reached = {id(op_of(value)) for value in outputs} | {id(dep) for op in inner for dep in op.deps}
        return [op for op in self._body.ops if id(op) in reached and id(op) not in frozen]

    def check_not_before_a_write(self, root: Op) -> None:
        """Refuse to replace an op that an uncopied write depends on."""
        if any(op is root for op in self.before_writes):
            raise not_copied(next((holder for op, holder in self.upstream() if op is root), root))

    def restored_in(self, relinked: Body) -> Body:
        """Undo the copies of these ops in `relinked`, which is the body calling rewritten functions."""
        fixed, plan = {*self.ops, *map(id, self.before_writes)}, []
        for op, copy in zip(self._body.ops, relinked.ops, strict=True):
            calls_others = copy.node_def is not op.node_def
            if calls_others and id(op) not in fixed:
                plan.append((op, with_inputs(copy, op.flat, op.control_inputs)))
            elif calls_others and not self._keeps_values:
                warn(
                    f"{describe(op)} still calls its old function, as a copy of the call would repeat a "
                    "write or a draw. Rewrite the whole tf.Graph instead of its tensors."
                )
        return with_plans_applied(self._body, [plan], self._body.ops, fixed)

    def with_own_scratch(self) -> Body:
        """The body, with a copy of each `TensorArray` or stack that a copied op would share with the old."""
        body = self._body
        if body.named or not body.of_type(traits.SCRATCH):
            return body
        copied = [op for op in body.ops if op.source is None]
        handles = postorder(t for op in copied for t in op.flat if t.dtype == tf.resource)
        fixed = set(map(id, postorder(self.ops.values())))
        scratch = [op for op in handles if op.type in traits.SCRATCH and op.source is not None]
        plan = [(op, with_inputs(op, op.flat, op.control_inputs)) for op in scratch if id(op) not in fixed]
        return with_plans_applied(body, [plan], body.ops)

    def _writes(self, op: Op) -> bool:
        return op.type in traits.EXITS or any(map(_is_a_write, self._callees.types_inside(op) | {op.type}))

    def upstream(self) -> Iterator[tuple[Op, Op]]:
        """Each op that an uncopied op depends on, with that op, which would not see its replacement."""
        seen: set[int] = set()
        for uncopied in self.ops.values():
            roots = uncopied.deps
            if uncopied.type in traits.RANDOM:  # a replacement keeps the shape that a draw takes from it
                roots = tuple(tensor.op for tensor in uncopied.flat if not tensor.dtype.is_integer)
            for op in postorder(roots, lambda op: id(op) in seen):
                seen.add(id(op))
                yield op, uncopied


def has_identity(op: Op, callees: Callees) -> bool:
    """Whether a copy of an op, run beside it, would be another input, write or draw."""
    schema = op.op_def.schema
    if schema.pure and not schema.may_call:
        return False
    types = callees.types_inside(op) | {op.type}
    return op.type in traits.INPUTS or not traits.RANDOM.isdisjoint(types) or any(map(_is_a_write, types))


def not_copied(op: Op) -> Protected:
    """The refusal of a place that `op`, which is not copied, depends on."""
    return Protected(
        f"{describe(op)} depends on it, and a copy of that would be another input, write or draw. "
        "Rewrite the whole tf.Graph instead of its tensors"
    )


def _is_a_write(op_type: str) -> bool:
    schema = TFlowMetaOpDef(op_type).schema
    if not schema.known or schema.may_call:
        return False  # the ops inside its function decide
    return schema.has_effect and op_type not in traits.REPEATABLE and op_type not in traits.RANDOM
