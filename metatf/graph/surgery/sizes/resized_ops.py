"""The ops that are known to mean the same when the size of an axis changes. Any other use of it is refused.

Python may have read a fixed size into any index, padding or target shape, and the graph does not say so.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Container, Sequence

from metatf.graph.program.dataflow import Consumers
from metatf.graph.surgery.sizes.size_changes import Resized, ResizedOp, SizeChange, counted
from metatf.meta.facts import Size, dims_of, family_of, fill_of, product, sizes_of, value_of
from metatf.meta.terms import Op, reachable
from metatf.ops import traits
from metatf.ops.families import (
    Concat,
    Contraction,
    Elementwise,
    Indexing,
    Pad,
    Reduction,
    Resize,
    Scan,
    ShapeReader,
    Slice,
    Transpose,
    TransposedConvolution,
    Window,
)

_OF_ANY_SIZE = (traits.FLOW | ShapeReader.types | Reduction.types | Contraction.types) | {
    *("Assert", "IdentityN", "Print", "StringFormat"),
    *("TensorArrayWriteV3", "TensorListGetItem", "TensorListPushBack", "TensorListSetItem"),
}
_FOLLOWERS = Resize.types | TransposedConvolution.types | {"BroadcastTo", "DepthToSpace", "SpaceToDepth"}
"""Ops that are safe if each size of the result still follows the input, and was not given as a constant."""

_TAKE_AXES = (Indexing.types | Pad.types | Scan.types | Concat.types | Transpose.types) | {
    *("ExpandDims", "GatherNd", "IRFFT", "LookupTableFindV2", "OneHot", "RFFT"),
    *("ResourceGather", "ReverseV2", "Tile", "TopKV2"),
}
"""If an axis comes through one of these unchanged, its integer operands are about other axes."""

_WINDOW_IN_ATTRS = {"LRN": {3}, "MaxPoolWithArgmax": {1, 2}}
"""Ops outside the `Window` family that have a window among their attrs, with the axes that it spans."""

_LAYERS = Contraction.types | Window.types
_SMALL_WINDOW = 3
"""Networks use pools of this size on any image, so it is no sign if one covers a small image whole."""
_MOST_BINS = 8
"""An adaptive pool divides the size by a few bins, to find its window."""


def size_dependence(op: ResizedOp, consumers: Consumers, fed: Container[int]) -> str | None:
    """Why an op may compute something else at the new sizes; `None` if it does not.

    `fed` has the identities of the new ops that depend on what callers pass.
    """
    kind, changed = op.new.type, [each for each in op.inputs if each.changes]
    if not changed or kind in _OF_ANY_SIZE:
        return None
    if kind in Elementwise.types:
        return _broadcast(op, [each for each in op.inputs if id(each.new.op) not in fed])
    family = family_of(op.new)
    if isinstance(family, Window):
        return _window(op, family)
    if isinstance(family, Slice) and len(op.inputs) == 4:  # it has strides
        return _strided_slice(op, family)
    if kind in _RULES:
        return _RULES[kind](op)
    if kind in _WINDOW_IN_ATTRS and op.inputs[0].changes.keys() & _WINDOW_IN_ATTRS[kind]:
        return "its window may come from the old size"
    if kind in _FOLLOWERS:
        follows = len(op.outputs[0].changes) >= max(len(each.changes) for each in changed)
        return None if follows else "the size of its result is a constant, which may come from the old size"
    if all(map(op.passes_on, changed)):
        if _widens(op) and not _leads_to_a_layer(op.new, consumers):
            return "the amount that it adds may come from the old size"
        numbers = {number for each in op.inputs for number in each.constants} - {0, -1}
        if kind in _TAKE_AXES or not numbers:
            return None
        return f"its constant {min(numbers)} may come from the old size"
    if kind == "ConcatV2" and len(changed) == len(op.inputs) - 1:
        return None
    if kind in Pad.types:
        return _padding(op, consumers)
    return "it works along an axis that changes, and may have been built for the old size"


def _widens(op: ResizedOp) -> bool:
    """Whether an op makes an axis longer by a constant, other than by repeating one element."""
    if op.new.type not in Pad.types and op.new.type not in ("OneHot", "Tile"):
        return False
    amounts = value_of(op.new.flat[1])
    if amounts is not None and op.new.type == "Tile":
        sizes = dims_of(op.old.flat[0]) or [None] * len(amounts)
        return any(times > 1 and size != 1 for times, size in zip(amounts, sizes, strict=True))
    return amounts is not None and bool((amounts > 1).any())


def _leads_to_a_layer(op: Op, consumers: Consumers) -> bool:
    """Whether a product or a window comes later, whose weights or size then account for a width."""
    return any(each.type in _LAYERS for each in reachable([op], consumers))


def _broadcast(op: ResizedOp, stored: Sequence[Resized]) -> str | None:
    """Refuse a `stored` operand that keeps a size which another has lost, as a table of positions would."""
    from_last = {axis - _rank(each) for each in op.inputs for axis in each.changes}
    for each, axis in itertools.product(stored, from_last):
        size = (dims_of(each.old) or ())[axis] if -axis <= _rank(each) else None
        is_kept = size is not None and axis + _rank(each) not in each.changes
        if is_kept and (size != 1 or _may_be_a_table(each, op.outputs[0], axis)):
            return f"its operand {each.old.name!r} keeps the old size {size}"
    return None


def _may_be_a_table(operand: Resized, result: Resized, axis: int) -> bool:
    """Whether an operand's axis of 1 may be the old size, and not one that a layer's weights broadcast."""
    dims, traced = dims_of(operand.old) or (), dims_of(result.old) or ()
    if len(traced) < -axis or traced[axis] != 1 or len(dims) > 3:
        return False
    return -axis < len(traced) or dims in ((1,), (1, 1))


def _rank(tensor: Resized) -> int:
    return len(sizes_of(tensor.old) or ())


def _only_fills_the_edges(amount: int, op: Window) -> bool:
    """Whether so much padding lets overlapping windows reach the edges, and does not pad to some size."""
    span = (max(filter(None, op.window), default=1) - 1) * max(op.dilations) + 1
    return amount == 0 or max(amount, *op.strides) < span


def _window(op: ResizedOp, family: Window) -> str | None:
    """Refuse a convolution or pool whose padding or window may have been chosen for the old size."""
    if not _only_fills_the_edges(max(map(max, family.explicit_paddings)), family):
        return "its padding may come from the old size"
    if family.arity != 1:  # it has a filter, which is suspect only if it has one value throughout
        spanned = {old for old, _ in op.inputs[0].changes.values()} & set(family.window) - {1}
        is_plain = spanned and fill_of(op.new.flat[1]) is not None
        return f"it sums over the old size {spanned.pop()}" if is_plain else None
    made = dims_of(op.old.output(0)) or [None] * len(family.window)
    for axis, (size, _) in op.inputs[0].changes.items():
        window, stride, bins = family.window[axis] or 1, family.strides[axis], made[axis]
        is_small = max(window, stride) <= _SMALL_WINDOW
        halves = is_small and stride > 1 and op.old.flat[0].op.type not in traits.INPUTS
        if window == size != 1 and not (halves or (is_small and stride == 1 and family.padding == "SAME")):
            return f"its window is the old size {size}"
        sees_all = isinstance(size, int) and window >= 2 * size - 1  # from every position
        if not is_small and (sees_all or (bins != size and (bins or 0) <= _MOST_BINS)):
            return f"its window of {window} may come from the old size"
    return None


def _padding(op: ResizedOp, consumers: Consumers) -> str | None:
    """Accept constant padding of a changed axis only if it is for the windows that read it."""
    amounts = value_of(op.new.flat[1])
    if amounts is None:
        return None if op.outputs[0].changes else "its padding may come from the old size"
    amount = max(amounts[list(op.inputs[0].changes)].ravel().tolist())

    def is_for_windows(padded: Op) -> bool:
        readers = [each for each in consumers(padded) if each.type != "Shape"]
        return bool(readers) and all(map(accounts_for_it, readers))

    def accounts_for_it(reader: Op) -> bool:
        if isinstance(family := family_of(reader), Window):
            return _only_fills_the_edges(amount, family)
        if isinstance(family, Slice):
            return amount == 1 and len(reader.flat) == 4  # a shift by one, if `_strided_slice` accepts it
        return reader.type in ("ExpandDims", "Identity", "Transpose") and is_for_windows(reader)

    return None if is_for_windows(op.new) else f"its padding of {amount} may come from the old size"


def _reshape(op: ResizedOp) -> str | None:
    """Accept a reshape if the axes before and after the changed ones consist of whole unchanged axes."""
    (source, _), (result,) = op.inputs, op.outputs
    before, after = sizes_of(source.new), sizes_of(result.new)
    reason = "its shape has constants that may come from the old size"
    if not result.changes or before is None or after is None:
        return reason
    first, last = min(result.changes), max(result.changes)
    head, tail = before[: min(source.changes)], before[max(source.changes) + 1 :]
    between = [size for axis, size in enumerate(after[first:last], first) if axis not in result.changes]
    is_kept = _starts(after[:first], head) and _starts(after[:last:-1], tail[::-1])
    if not is_kept or any(isinstance(size, int) and size != 1 for size in between):
        return reason
    ones = {axis: change for axis, change in source.changes.items() if change.old == 1}
    if 0 in ones:  # a constant 1 may be the old batch size, and a -1 would then absorb the change
        return reason if first else None
    return reason if ones and not (op.passes_on(source) and first == len(head)) else None


def _starts(part: Sequence[Size], whole: Sequence[Size]) -> bool:
    """Whether some first axes of `whole` hold just the elements of `part`, or `part` has no constant."""
    starts = list(itertools.accumulate(whole, operator.mul, initial=1))
    return product(part) in starts or not any(isinstance(size, int) and size != 1 for size in part)


def _strided_slice(op: ResizedOp, family: Slice) -> str | None:
    """Accept a slice that takes all of a changed axis, its first or last, all but one, or every second."""
    (source, begin, _, strides), (result,) = op.inputs, op.outputs
    before, after = list(source.changes.values()), list(result.changes.values())

    def follows(whole: SizeChange, part: SizeChange) -> bool:
        def is_cut(cut: Callable[[int], int]) -> bool:
            return all(
                cut(size) == length if isinstance(size, int) else not isinstance(length, int)
                for size, length in zip(whole, part, strict=True)
            )

        is_long = source.old.op.type == "Pad" or (isinstance(whole.old, int) and whole.old > _SMALL_WINDOW)
        return (
            whole == part
            or (is_long and is_cut(lambda size: size - 1))
            or (2 in strides.constants and _rank(source) > 2 and is_cut(lambda size: (size + 1) // 2))
        )

    if len(before) == len(after):
        is_safe = all(map(follows, before, after))
    else:
        dropped = counted(before) - counted(after)
        is_safe = (
            0 < dropped.total() <= family.dropped_axes
            and result.kept_sizes <= source.kept_sizes
            and all(part in before for part in after)
            and {*begin.constants} <= {0, -1}
            and (source.old.op.type == "TensorListStack" or all(old != 1 for old, _ in dropped))
        )
    return None if is_safe else "its indices may come from the old size"


def _dilation(op: ResizedOp) -> str | None:
    """Refuse a dilated convolution's padding, which tracing computed from the size and the rate."""
    is_safe = set(op.inputs[0].changes) <= {0} or op.old.flat[2].op is not op.new.flat[2].op
    return None if is_safe else "its padding was computed for the old size"


def _unstacking(op: ResizedOp) -> str | None:
    source, element_shape = op.inputs
    old_sizes = {change.old for axis, change in source.changes.items() if axis}
    return "its steps were traced for the old size" if old_sizes & {*element_shape.constants} else None


_RULES: dict[str, Callable[[ResizedOp], str | None]] = {
    "Reshape": _reshape,
    "SpaceToBatchND": _dilation,
    "BatchToSpaceND": _dilation,
    "TensorListFromTensor": _unstacking,
}
