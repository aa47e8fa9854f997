"""Prepares the custom gradients of a live body for a copy in another graph."""

from __future__ import annotations

from metatf.graph.program.body import Body, Editor
from metatf.meta.convert.conversion import metatize
from metatf.meta.convert.gradients import Gradient, portable, wraps_a_gradient
from metatf.meta.terms.core import original_of
from metatf.meta.terms.traversal import postorder


def with_portable_gradients(body: Body) -> Body:
    """`body`, with the tensors that its custom gradients close over made explicit."""
    originals = {id(op): original_of(op) for op in body.ops if op.guarded and wraps_a_gradient(op)}
    traced = {key: Gradient.of(original) for key, original in originals.items() if original is not None}
    found = {key: g for key, g in traced.items() if g and any(at is not None for at in g.positions)}
    if not found:
        return body
    closures = {
        key: [body.lookup(t.name) if t.op.name in body.by_name else metatize(t) for t in gradient.closure]
        for key, gradient in found.items()
    }
    editor = Editor()
    for op in postorder([*(t for tensors in closures.values() for t in tensors), *body.ops]):
        new = editor.rebuild(op)
        if id(op) in found:
            editor.ops[id(op)] = portable(new, list(map(editor.value, closures[id(op)])), found[id(op)])
    return editor.finish(body)
