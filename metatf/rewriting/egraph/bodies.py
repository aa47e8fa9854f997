"""From a body to an e-graph and back: which ops may be rewritten, and how chosen forms take their place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from metatf.graph.program import Body, Editor, tidied
from metatf.graph.program.calls import scope_beside
from metatf.graph.program.replacing import with_plans_applied
from metatf.meta.terms import loops
from metatf.meta.terms.core import Op, Tensor, make_op, make_tensor, op_of, with_node
from metatf.meta.terms.keys import identity_of, is_same
from metatf.meta.terms.rebuilding import with_inputs
from metatf.meta.terms.traversal import postorder, reachable
from metatf.ops import traits
from metatf.rewriting.egraph.classes import Classes
from metatf.rewriting.memory import Memory
from metatf.rewriting.safety import is_pure_value
from metatf.rewriting.scope import Scope
from metatf.rewriting.splicing import with_settled_dtypes
from metatf.rewriting.uncopied import UncopiedOps


def rewritable(body: Body) -> Callable[[Op], bool]:
    """The test of whether an op, of the body or a new one, may be a node of an e-graph."""
    excluded = {id(control) for op in body.ops for control in op.control_inputs}
    excluded.update(id(op) for op in body.ops if op.node_def.name in body.fed)
    scope = Scope(body)
    # In a live graph, a write or a draw over new inputs would be a second one beside the first.
    excluded.update(id(op) for op in postorder(UncopiedOps(scope, keeps_values=True).ops.values()) if op.flat)
    memory = scope.memory if scope.memory.orders_reads_and_writes else Memory(())
    if body.of_type(traits.ENTERS):
        excluded |= loops.inside_loops(body.ops)  # a new constant would be outside the loop's frame

    def is_rewritable(op: Op) -> bool:
        is_plain = not (op.control_inputs or op.op_def.schema.may_call or op.type in loops.MARKERS)
        has_values = bool(op.dtypes) and not any(
            tensor.op.op_def.schema.gives_reference for tensor in op.flat
        )
        return is_plain and has_values and id(op) not in excluded and is_pure_value(op, memory)

    return is_rewritable


def exits(body: Body, ops: Iterable[Op]) -> list[Tensor]:
    """The tensors of some ops that the rest of a body reads, or gives as outputs."""
    inside = set(map(id, ops))
    used = [tensor for op in body.ops if id(op) not in inside for tensor in op.flat]
    for output in body.outputs:
        used += [output] if isinstance(output, Tensor) else output.outputs
    found = {identity_of(tensor): tensor for tensor in used if id(tensor.op) in inside}
    return list(found.values())


class Writer:
    """Writes nodes of an e-graph as terms over the real leaves. It reuses the graph's unchanged terms."""

    def __init__(self, classes: Classes) -> None:
        self.classes = classes
        self._ops: dict[object, Op] = {}
        self._spelt: dict[int, Tensor] = {}

    def over(self, number: int, operands: Sequence[Tensor]) -> Tensor:
        """A node's term over these operands."""
        node = self.classes.nodes[number]
        original = node.original
        is_given = number < self.classes.given
        if node.head is None or (is_given and all(map(is_same, operands, original.op.flat))):
            return original
        key = node.head[:-1], *map(identity_of, operands)  # the outputs of one op share it
        if key not in self._ops:
            op = original.op
            if is_given:
                self._ops[key] = with_inputs(op, tuple(operands), ())
            else:
                node_def = op.node_def.replace(name=None, attr=with_settled_dtypes(op, {}))
                self._ops[key] = make_op(op.op_def, node_def, tuple(operands))
        return make_tensor(self._ops[key], original.value_index)

    def chosen(self, choices: Mapping[int, int]) -> dict[int, Tensor]:
        """The term of each class, given its chosen node. The choices list inputs first."""
        terms: dict[int, Tensor] = {}
        for eclass, number in choices.items():
            operands = self.classes.nodes[number].operands
            terms[eclass] = self.over(number, [terms[self.classes.find(operand)] for operand in operands])
        return terms

    def spelt(self, root: int) -> Tensor:
        """A node's term over its own operands, whatever else their classes hold."""
        nodes = self.classes.nodes
        needed = reachable([root], lambda it: () if it in self._spelt else nodes[it].operands, key=int)
        for number in sorted(set(needed).difference(self._spelt)):  # operands are older than their users
            self._spelt[number] = self.over(number, [self._spelt[it] for it in nodes[number].operands])
        return self._spelt[root]


def replaced(body: Body, pairs: Iterable[tuple[Tensor, Tensor]]) -> Body:
    """The body with each old tensor replaced by a new one, which is written over the body's own tensors."""
    namer, known, plan = Editor(), set(map(id, body.ops)), []
    for old, new in pairs:
        for part in postorder([new], lambda op: id(op) in known):
            known.add(id(part))
            current = namer.rebuild(part)
            if part.node_def.name is None:
                namer.ops[id(part)] = _placed(current, old.op, is_root=part is op_of(new))
        plan += [] if is_same(old, new) else [(old, namer.tensor(new))]
    return tidied(body, with_plans_applied(body, [plan], body.ops))


def _placed(new: Op, old: Op, is_root: bool) -> Op:
    """A new op, under the name and on the device of the one that it helps to replace."""
    name = old.node_def.name
    if name is not None and not (is_root and old.has_one_output and new.has_one_output):
        name = f"{scope_beside(old, name)}/{new.type}"
    return with_node(new, new.node_def.replace(name=name, device=new.node_def.device or old.node_def.device))
