"""Hides what a fed node computes from an edit. A signature may feed any node, and override its value."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from metatf.graph.program.body import Body, Editor, map_ops, tidied
from metatf.meta import TFlowMetaOperator
from metatf.meta.facts import dims_of
from metatf.meta.terms.core import Op

_MASK = "_metatf_mask"
_DEFAULTED = TFlowMetaOperator("PlaceholderWithDefault")


def is_fed(op: Op, body: Body) -> bool:
    """Whether `op` is a fed node, or the mask in front of one."""
    return op.node_def.name in body.fed or op.node_def.attr.has(_MASK)


def behind_feeds(body: Body, edit: Callable[[Body], Body]) -> Body:
    """`edit(body)`, made while a placeholder stands between each fed node and its consumers."""
    if not body.fed:
        return edit(body)
    editor, pinned = Editor(), Editor()
    for op in body.ops:
        new = editor.rebuild(op)
        for tensor in new.outputs if op.node_def.name in body.fed else ():
            if tensor.dtype is not None:
                shape, name = tf.TensorShape(dims_of(tensor)), f"{op.node_def.name}/mask_{tensor.value_index}"
                editor.replace(
                    op, tensor.value_index, _DEFAULTED(tensor, shape=shape, name=name, **{_MASK: True})
                )
    pinned.ops = editor.ops  # the outputs that name a fed node go on naming it, not its mask
    masked = pinned.finish(body)
    edited = edit(masked)
    if edited is masked:
        return body
    return tidied(edited, map_ops(edited, lambda op: op.flat[0] if op.node_def.attr.has(_MASK) else op))
