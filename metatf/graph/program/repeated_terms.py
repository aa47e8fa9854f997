"""Keeps edits from setting off a fault of Grappler's, by which a branch or a loop gives empty tensors.

Grappler regroups a sum such as `d + x + d` by shapes, and makes `2 * d` of the repeated term. If `d` comes
straight from a `Switch`, as the arguments of a branch or loop do, the 2 waits on the other branch.
"""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from metatf.graph.program.body import Body, map_ops, tidied
from metatf.meta.facts import dims_of
from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.core import Op, Tensor
from metatf.meta.terms.dtypes import typed_op
from metatf.meta.terms.keys import Identity, identity_of
from metatf.meta.terms.node_def import make_node_def
from metatf.meta.terms.rebuilding import with_inputs
from metatf.meta.terms.symbol import TFlowMetaOpDef
from metatf.meta.terms.traversal import behind_identities
from metatf.ops import traits

_REMOVED_BY_GRAPPLER = ("Identity", "IdentityN", "Snapshot", "StopGradient")


@dataclasses.dataclass
class _Terms:
    """The terms of a sum, and of the sums that it adds."""

    switched: set[Identity] = dataclasses.field(default_factory=set)
    repeated: set[Identity] = dataclasses.field(default_factory=set)
    is_at_risk: bool = False
    """In a function, a sum of one argument alone is safe."""


def with_terms_shielded(body: Body) -> Body:
    """`body`, in which each such term goes through an `EnsureShape`, which Grappler does not look past.

    Any function may end up in a branch, so the arguments of all count.
    """
    switches = {id(op) for op in body.ops if op.type in traits.SWITCHES}
    arguments = set(map(id, body.inputs)) if body.function is not None else set()
    repeated = _repeated(body, switches, arguments) if switches or arguments else set()
    if not repeated:
        return body

    def shielded(op: Op) -> Op:
        keys = [_source(tensor) for tensor in op.flat] if op.type in traits.SUMS else []
        if repeated.isdisjoint(keys):
            return op
        flat = [
            _shield(tensor) if key in repeated else tensor for key, tensor in zip(keys, op.flat, strict=True)
        ]
        return with_inputs(op, tuple(flat), op.control_inputs)

    return tidied(body, map_ops(body, shielded))


def _repeated(body: Body, switches: set[int], arguments: set[int]) -> set[Identity]:
    sums, found = dict[int, _Terms](), set[Identity]()
    for op in (op for op in body.ops if op.type in traits.SUMS):
        sums[id(op)] = terms = _Terms()
        for key in map(_source, op.flat):
            own = sums.get(key[0], _Terms(is_at_risk=True))
            if key[0] in switches or key[0] in arguments:
                own = _Terms({key}, is_at_risk=key[0] in switches)
            terms.repeated |= own.repeated | (terms.switched & own.switched)
            terms.switched |= own.switched
            terms.is_at_risk |= own.is_at_risk
        if terms.is_at_risk or len(terms.switched) > 1:
            found |= terms.repeated
    return found


def _source(tensor: Tensor) -> Identity:
    return identity_of(behind_identities(tensor, _REMOVED_BY_GRAPPLER))


def _shield(tensor: Tensor) -> Tensor:
    dims = dims_of(tensor)
    if dims is None:  # `EnsureShape` needs a rank, and so does the regrouping
        return tensor
    attr = Attrs(TFlowMetaOpDef("EnsureShape"), {"shape": tf.TensorShape([None] * len(dims))})
    return typed_op(attr.op_def, make_node_def("EnsureShape", None, attr), (tensor,)).output(0)
