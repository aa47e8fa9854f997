"""Keeps edits from setting off a fault of Grappler's, by which a branch or a loop gives empty tensors.

Grappler regroups a sum such as `d + x + d` by shapes, and makes `2 * d` of the repeated term. If `d` comes
straight from a `Switch`, as the arguments of a branch or loop do, the 2 waits on the other branch.
"""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from metatf.graph.program.body import Body, map_ops, tidied
from metatf.meta.facts import dims_of, fill_of
from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.core import Op, Tensor
from metatf.meta.terms.dtypes import typed_op
from metatf.meta.terms.keys import Identity, identity_of
from metatf.meta.terms.node_def import make_node_def
from metatf.meta.terms.rebuilding import with_inputs
from metatf.meta.terms.symbol import TFlowMetaOpDef
from metatf.meta.terms.traversal import behind_identities
from metatf.ops import traits

_MAY_VANISH = ("Identity", "IdentityN", "Neg", "Reshape", "Snapshot", "StopGradient")
"""Ops that Grappler may remove before it regroups, as it does a factor of 1."""


@dataclasses.dataclass
class _Terms:
    """The terms of a sum, and of the sums that it adds."""

    switched: set[Identity] = dataclasses.field(default_factory=set)
    repeated: set[Identity] = dataclasses.field(default_factory=set)
    is_at_risk: bool = False
    """In a function, a sum of one argument alone is safe."""


def with_terms_shielded(body: Body, is_branch_or_loop: bool = False) -> Body:
    """`body`, in which each such term goes through an op that Grappler does not look past.

    Any function may end up in a branch, so the arguments of all count. In one that is known to, a call
    counts as a sum of its operands, since Grappler inlines it.
    """
    switches = {id(op) for op in body.ops if op.type in traits.SWITCHES}
    arguments = set(map(id, body.inputs)) if body.function is not None else set()
    adding = traits.SUMS | {"Sub"} | (traits.CALLS if is_branch_or_loop else set())
    sums = [op for op in body.ops if op.type in adding] if switches or arguments else []
    repeated = _repeated(sums, switches, arguments)
    if not repeated:
        return body

    def shielded(op: Op) -> Op:
        keys = [_source(tensor) for tensor in op.flat] if op.type in adding else []
        if repeated.isdisjoint(keys):
            return op
        flat = [
            _shield(tensor) if key in repeated else tensor for key, tensor in zip(keys, op.flat, strict=True)
        ]
        return with_inputs(op, tuple(flat), op.control_inputs)

    return tidied(body, map_ops(body, shielded))


def _repeated(sums: list[Op], switches: set[int], arguments: set[int]) -> set[Identity]:
    known, found = dict[int, _Terms](), set[Identity]()
    for op in sums:
        known[id(op)] = terms = _Terms(is_at_risk=op.type in traits.CALLS)
        for key in (_source(tensor) for tensor in op.flat if _is_number(tensor)):
            own = known.get(key[0], _Terms(is_at_risk=True))
            if key[0] in switches or key[0] in arguments:
                own = _Terms({key}, is_at_risk=key[0] in switches)
            terms.repeated |= own.repeated | (terms.switched & own.switched)
            terms.switched |= own.switched
            terms.is_at_risk |= own.is_at_risk
        if terms.is_at_risk or len(terms.switched) > 1:
            found |= terms.repeated
    return found


def _is_number(tensor: Tensor) -> bool:
    return tensor.dtype not in (None, tf.bool, tf.resource, tf.string, tf.variant)


def _source(tensor: Tensor) -> Identity:
    while True:
        tensor = behind_identities(tensor, _MAY_VANISH)
        factors = tensor.op.flat if tensor.op.type == "Mul" else ()
        others = [each for each in factors if each.op.type != "Const" or fill_of(each) != 1]
        if len(others) != 1:
            return identity_of(tensor)
        (tensor,) = others


def _shield(tensor: Tensor) -> Tensor:
    """The same value. `EnsureShape` needs a rank, and `Maximum` real numbers."""
    dims = dims_of(tensor)
    if dims is not None:
        attr = Attrs(TFlowMetaOpDef("EnsureShape"), {"shape": tf.TensorShape([None] * len(dims))})
        return typed_op(attr.op_def, make_node_def("EnsureShape", None, attr), (tensor,)).output(0)
    if tensor.dtype.is_complex:
        return tensor
    attr = Attrs(TFlowMetaOpDef("Maximum"), {})
    return typed_op(attr.op_def, make_node_def("Maximum", None, attr), (tensor, tensor)).output(0)
