"""Finds the tensors that may change after they are computed, because their memory is written to.

Such memory is a ref variable, or the operand of an op that writes in place. Resource variables copy on write.
In the few bodies that write in place, an op is assumed to share its operands' memory unless known not to.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from metatf.graph.program.callees import Callees
from metatf.meta.terms import Op, Tensor, identity_of, postorder, reachable
from metatf.ops import traits
from metatf.ops.families import Family


class Memory:
    """The memory of one body.

    Args:
        ops: The body's ops, inputs first. Without them, only ref variables are seen.
        origins: For each copy that a pass has made of one of them, the original.
        exposed: Tensors that something outside the body may overwrite.
    """

    def __init__(
        self,
        ops: Sequence[Op] | None = None,
        origins: Mapping[int, Op] | None = None,
        callees: Callees | None = None,
        exposed: Sequence[Tensor] = (),
    ) -> None:
        self._ops = ops or ()
        self._origins = {} if origins is None else origins
        self._changing: dict[int, tuple[bool, Op]] = {}
        schemas = {op.op_def.schema for op in self._ops}
        overwritten = list(exposed)
        self._writes_in_place = bool(exposed)
        if any(schema.may_call or schema.name in traits.IN_PLACE for schema in schemas):
            callees = callees or Callees()
            for op in self._ops:
                if not traits.IN_PLACE.isdisjoint({op.type, *callees.types_inside(op)}):
                    overwritten += op.flat[:1] if op.type in traits.IN_PLACE else op.flat
                    self._writes_in_place = True
        if self._writes_in_place:
            # A stored tensor may be taken out and overwritten, with no edge between the two ops.
            overwritten += [tensor for op in self._ops if _may_store(op) for tensor in op.flat]
        sharing = reachable(overwritten, lambda t: _aliased_inputs(t.op, suspects_all=True), identity_of)
        self._overwritten = {id(tensor.op) for tensor in sharing}
        self.is_constant = not (
            ops is None or self._writes_in_place or any(schema.gives_reference for schema in schemas)
        )
        """Whether no tensor of the body ever changes, as in most graphs."""
        self._containers_change = False
        if not self.is_constant:
            stored = (tensor for op in self._ops if _is_shared_container(op) for tensor in _contents(op))
            self._containers_change = any(map(self.may_change, stored))
            self._changing.clear()

    def is_overwritten(self, op: Op) -> bool:
        """Whether an op that writes in place may be handed the memory of one of this op's outputs."""
        return id(self._origins.get(id(op), op)) in self._overwritten

    def may_change(self, tensor: Tensor) -> bool:
        """Whether the value of a tensor may depend on when it is read."""
        if self.is_constant:
            return False
        known, pending = self._changing, [tensor.op]
        while pending:
            op = pending[-1]
            sources = _aliased_inputs(op, self._writes_in_place)
            unknown = [source.op for source in sources if id(source.op) not in known]
            if unknown:
                pending += unknown
                continue
            is_written = op.op_def.schema.gives_reference or self.is_overwritten(op) or self._retrieves(op)
            known[id(pending.pop())] = is_written or any(known[id(source.op)][0] for source in sources), op
        return known[id(tensor.op)][0]

    def _retrieves(self, op: Op) -> bool:
        """Whether an op may take memory that changes out of a queue, a variable or the like."""
        schema = op.op_def.schema
        if self._writes_in_place:
            return schema.stateful and not schema.random
        return self._containers_change and _is_shared_container(op)

    def is_read_by(self, op: Op) -> bool:
        """Whether an op has an operand that may change."""
        return not self.is_constant and any(map(self.may_change, op.flat))

    def reaches_a_call(self) -> bool:
        """Whether a function that the body calls is given memory that changes, or gives such memory back."""
        if self.is_constant:
            return False
        calls = [op for op in self._ops if op.op_def.schema.may_call]
        return any(self.is_read_by(op) or self.is_overwritten(op) or self._retrieves(op) for op in calls)

    @functools.cached_property
    def orders_reads_and_writes(self) -> bool:
        """Whether some read has to come before or after a write. Initializers and savers order none."""
        if self._writes_in_place:
            return True
        writers = {id(op): op for op in self._ops if _writes_to_a_reference(op)}
        ordered = set(map(id, postorder(writers.values())))
        later = set(writers)
        for op in self._ops:
            if any(id(dep) in later for dep in op.deps):
                later.add(id(op))
        ordered |= later
        return any(
            id(op) in ordered and op.op_def.schema.pure and op.type not in traits.ALWAYS_ALIASING
            for op in self._ops
            if self.is_read_by(op)
        )


def _writes_to_a_reference(op: Op) -> bool:
    schema = op.op_def.schema
    return schema.has_effect and op.type not in traits.FLOW and any(arg.is_ref for arg in schema.inputs)


def _may_store(op: Op) -> bool:
    return op.op_def.schema.has_effect and op.type not in traits.FLOW and op.type not in traits.IN_PLACE


def _is_shared_container(op: Op) -> bool:
    """Whether an op's container is state, as a queue is, and not a value, as a `TensorList` is."""
    return op.type in traits.CONTAINERS and op.op_def.schema.stateful


def _contents(op: Op) -> Sequence[Tensor]:
    """The operands of a container op, without a version 1 handle, a reference that never changes."""
    return op.flat[sum(arg.is_ref for arg in op.op_def.schema.inputs) :]


def _aliased_inputs(op: Op, suspects_all: bool) -> Sequence[Tensor]:
    """The inputs whose memory an op may give as its output. `suspects_all` includes doubtful ops."""
    schema = op.op_def.schema
    if op.type in traits.CONTAINERS:
        return _contents(op)
    if op.type not in traits.ALIASING and op.type not in traits.IN_PLACE and not schema.is_function:
        return op.flat if suspects_all and not Family.of(op.type).allocates else ()
    return op.flat if schema.has_list_input or schema.is_function else op.flat[:1]
