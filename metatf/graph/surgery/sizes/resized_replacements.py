"""Checks a replacement of another size as `set_shapes` checks an input."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from metatf.errors import TargetError
from metatf.graph.program.body import Body, Editor
from metatf.graph.program.tensors import may_have_one_shape, shape_of
from metatf.graph.surgery.sizes.size_changes import Resized, ResizedOp
from metatf.graph.surgery.sizes.traced_sizes import SizeCheck
from metatf.meta.convert.building import describe
from metatf.meta.facts import dims_of
from metatf.meta.terms import loops
from metatf.meta.terms.core import Tensor
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits


def check_sizes(body: Body, editor: Editor, replaced: Iterable[Tensor]) -> None:
    """Refuse to give the `replaced` tensors other sizes, unless the rest of `body` shows that to be safe."""
    sources = list(filter(_is_resized, (Resized(old, editor.tensor(old)) for old in replaced)))
    if not sources:
        return
    staying = set(map(id, postorder(map(editor.value, body.outputs))))
    kept = [op for op in loops.real(body.ops) if id(op) not in editor.replaced]
    pairs = [(op, editor.op(op)) for op in kept if id(editor.op(op)) in staying]
    calls = [
        (new, "its function was traced for the old size, so `inline` it first")
        for old, new in pairs
        if new.op_def.schema.may_call and any(each.changes for each in ResizedOp(old, new).inputs)
    ]
    for op, reason in itertools.chain(calls, SizeCheck(sources, reaches_all=False).problems(pairs)):
        old, new = sources[0].old, sources[0].new
        raise TargetError(
            f"The replacement of {old.name!r} has the shape {new.shape} for {old.shape}, which does not fit "
            f"{describe(op)}: {reason}. Replace that op too, or trace the model with the size open."
        )


def _is_resized(tensor: Resized) -> bool:
    """Whether the size really changed. A lower rank broadcasts, and inference may have lost a size."""
    before, after = dims_of(tensor.old), dims_of(tensor.new)
    if before is None or (after is not None and len(after) < len(before)):
        return False
    fits = may_have_one_shape(tensor.old, tensor.new)
    is_opened = bool(tensor.changes) and not _inputs_of(tensor.new) <= _inputs_of(tensor.old)
    return not fits or is_opened


def _inputs_of(tensor: Tensor) -> set[str | None]:
    """The names of the inputs of open size that a tensor depends on."""
    inputs = [op.output(0) for op in postorder([tensor]) if op.type in traits.INPUTS]
    return {each.op.name for each in inputs if not shape_of(each).is_fully_defined()}
