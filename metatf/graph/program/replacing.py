"""Replaces some of a body's tensors and ops by terms that are written over the body's own ops."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from metatf.graph.program.body import Body, Editor
from metatf.meta.terms import Op, Value, identity_of, op_of, postorder

Plan = Sequence[tuple[Value, Value]]
"""Tensors or ops of one body, each with what replaces it, that change together or not at all.

An op that is listed without its outputs is replaced whole, by an op with the same outputs.
"""


def with_plans_applied(
    body: Body,
    plans: Iterable[Plan],
    ops: Iterable[Op],
    fixed: Container[int] = (),
    editor: Editor | None = None,
) -> Body:
    """The body with the `plans` applied. `ops` are rebuilt over the new terms, but for the `fixed` ones."""
    by_op: dict[int, dict[int | None, Value]] = {}
    for plan in plans:
        for old, new in plan:
            key, output = identity_of(old)
            by_op.setdefault(key, {})[output] = new
    editor, ops = editor or Editor(), list(ops)
    done = set(map(id, body.ops)).difference(map(id, ops))

    def rebuild(op: Op) -> None:
        done.add(id(op))
        if id(op) not in fixed:
            editor.rebuild(op)
        if id(op) not in by_op:
            return
        # A replacement may read an op that comes later in the body. That is rebuilt early, and only once.
        for part in postorder(by_op[id(op)].values(), lambda each: id(each) in done):
            if id(part) not in done:
                rebuild(part)
        values = {output: editor.value(new) for output, new in by_op[id(op)].items()}
        if values.keys() == {None}:
            editor.ops[id(op)] = op_of(values.pop(None))
        for output, value in values.items():
            editor.replace(op, output, value)

    for op in ops:
        if id(op) not in done:
            rebuild(op)
    return editor.finish(body, is_partial=True)
