"""Undoes the rule `fold_pad` where it made a `SAME` padding that is right for one size of image only."""

from __future__ import annotations

import numpy as np

from metatf.graph.program.body import Body, map_ops, tidied
from metatf.meta import mt
from metatf.meta.terms.core import Op, make_op

_PADDINGS = "_paddings"
"""The attr that holds the old `Pad`'s amounts, on the `EnsureShape` that the rule adds."""


def with_padding_unfolded(body: Body) -> Body:
    """`body`, in which each such convolution has its `Pad` again, and so takes any size."""

    def unfolded(op: Op) -> Op:
        pin, attr = op.flat[0].op if op.flat else op, op.node_def.attr
        if pin.type != "EnsureShape" or not pin.node_def.attr.has(_PADDINGS) or attr.get("padding") != "SAME":
            return op
        padded = mt.pad(pin.flat[0], np.array(pin.node_def.attr[_PADDINGS], np.int32).reshape(-1, 2))
        node = op.node_def.replace(attr=attr.updated({"padding": "VALID"}))
        return make_op(op.op_def, node, (padded, *op.flat[1:]), op.control_inputs + pin.control_inputs)

    return tidied(body, map_ops(body, unfolded))
