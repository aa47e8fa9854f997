"""Compares the functions that a pattern and a node call by their ops, since each trace renames them."""

from __future__ import annotations

from metatf.meta.convert.function_defs import called_function
from metatf.meta.logic.folded_sizes import FOLDED, are_one_constant
from metatf.meta.terms.core import Op, Tensor, op_of
from metatf.meta.terms.node_def import TFlowMetaNodeDef
from metatf.meta.terms.rebuilding import rebuilt
from metatf.meta.terms.traversal import pair_of
from metatf.ops import values

_Pairs = list[tuple[Op, Op]]


def calls_the_same(written: TFlowMetaNodeDef, node: TFlowMetaNodeDef, key: str) -> bool:
    """Whether the functions in the attr `key` of two nodes have the same ops, names and shapes aside."""
    pending = _bodies(written, node, key)
    if pending is None:
        return False
    seen: set[int] = set()
    partners: dict[int, Op] = {}
    for a, b in pending:
        if pair_of(a, b) in seen:
            continue
        seen.add(pair_of(a, b))
        if a.type != b.type and b.type in FOLDED and _folds_to(a, b, pending):
            continue
        if a.type != b.type or len(a.deps) != len(b.deps) or _indices(a.flat) != _indices(b.flat):
            return False
        # An argument or a draw on one side stands for exactly one on the other.
        is_pure = a.op_def.schema.pure
        if not is_pure and (partners.setdefault(id(a), b) is not b or partners.setdefault(id(b), a) is not a):
            return False
        if not _same_attrs(a, b):
            return False
        for inner in a.op_def.schema.function_attrs:
            called = _bodies(a.node_def, b.node_def, inner)
            if called is None:
                return False
            pending += called
        pending += zip(a.deps, b.deps, strict=True)
    return True


def _folds_to(written: Op, constant: Op, pairs: _Pairs) -> bool:
    """Whether `written`, over the other function's arguments and their static shapes, gives `constant`."""
    arguments = [(a.output(0), b.output(0)) for a, b in pairs if a.type == b.type == "Placeholder"]
    if not written.has_one_output or written.guarded or constant.guarded:
        return False
    (retraced,) = rebuilt([written], arguments, keep_shapes=False)
    return are_one_constant(op_of(retraced).output(0), constant.output(0))


def _bodies(written: TFlowMetaNodeDef, node: TFlowMetaNodeDef, key: str) -> _Pairs | None:
    """The ops that have to agree for two attrs to name the same functions; `None` if they cannot."""
    mine, theirs = written.attr.functions(key), node.attr.functions(key)
    if len(mine) != len(theirs):
        return None
    pairs: _Pairs = []
    for left, right in zip(mine, theirs, strict=True):
        if left == right:
            continue
        a, b = called_function(written, left.name), called_function(node, right.name)
        if a is None or b is None or left.attr != right.attr or _indices(a.results) != _indices(b.results):
            return None
        if len(a.arguments) != len(b.arguments) or len(a.effects) != len(b.effects):
            return None
        pairs += zip((*a.arguments, *a.effects), (*b.arguments, *b.effects), strict=True)
        pairs += [(s.op, t.op) for s, t in zip(a.results, b.results, strict=True)]
    return pairs


def _indices(tensors: tuple[Tensor, ...]) -> list[int]:
    return [tensor.value_index for tensor in tensors]


def _same_attrs(a: Op, b: Op) -> bool:
    mine, theirs = a.node_def.attr, b.node_def.attr
    ignored = {*mine.schema.function_attrs, *mine.tracing_attrs()}
    keys = ["dtype"] if a.type == "Placeholder" else [key for key in mine.schema.attrs if key not in ignored]
    return all(values.same(mine.get(key), theirs.get(key)) for key in keys)
