"""A slice moves towards the inputs, so that what it leaves out is never computed.

A layer norm or a residual sum reads one tensor by several paths, so no single op can be passed alone. The
rule finds the whole region that only the slice needs, and builds it again over slices of the region's inputs.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict

import numpy as np
import tensorflow as tf

from metatf.extend import Op, Tensor, identity_of, is_pure_value, sizes_of
from metatf.guards import is_float
from metatf.meta import mt, var
from metatf.meta.facts import Size, Sizes, quotient
from metatf.meta.terms.keys import Identity
from metatf.meta.terms.rebuilding import retyped
from metatf.patterns import any_of, const
from metatf.rewriting import Match
from metatf.rules.axes import RESHAPES, Axes, operand_axes
from metatf.rules.definitions import equation
from metatf.rules.ranks import MOST_AXES
from metatf.rules.shapes import shape_tensor

x, begin, end, strides, size, position, along = map(
    var, ["x", "begin", "end", "strides", "size", "position", "along"]
)

Index = list[int | slice]
"""What Python writes in square brackets, with an entry for each axis."""

ALL = slice(None)


class CannotMove(Exception):
    """A new slice would have too many axes, or no tensor at hand has an open size that a reshape needs."""


def index_of(m: Match, sizes: Sizes) -> Index | None:
    """The index that the matched op applies; `None` if it adds axes, or would not act as Python's does."""
    op = m.root.op
    if op.type == "StridedSlice":
        return _strided_index(m, len(sizes))
    index: Index = [ALL] * len(sizes)
    if op.type == "GatherV2":
        if m[position].ndim or m[position] < 0 or not -len(sizes) <= m[along].item() < len(sizes):
            return None
        index[m[along].item()] = m[position].item()
        return index
    if not m[begin].shape == m[size].shape == (len(sizes),):
        return None
    for axis, (start, count) in enumerate(zip(m[begin].tolist(), m[size].tolist(), strict=True)):
        if (start, count) != (0, -1):
            # Unlike Python's, this op raises when it is out of range.
            if not isinstance(sizes[axis], int) or start < 0 or start + max(count, 0) > sizes[axis]:
                return None
            index[axis] = slice(start, None if count == -1 else start + count)
    return index


def _strided_index(m: Match, rank: int) -> Index | None:
    attr = m.root.op.node_def.attr
    index: Index = []
    bounds = [m[part].ravel().tolist() for part in (begin, end, strides)]
    if attr["new_axis_mask"] or len(set(map(len, bounds))) > 1:
        return None
    for at, (start, stop, step) in enumerate(zip(*bounds, strict=True)):
        bit = 1 << at
        if attr["ellipsis_mask"] & bit:
            index += [ALL] * (rank - len(bounds[0]) + 1)
        elif step != 1 or attr["shrink_axis_mask"] & attr["begin_mask"] & bit:
            return None
        elif attr["shrink_axis_mask"] & bit:
            index.append(start)
        else:
            index.append(
                slice(None if attr["begin_mask"] & bit else start, None if attr["end_mask"] & bit else stop)
            )
    return [*index, *[ALL] * (rank - len(index))] if len(index) <= rank else None


def indexed(tensor: Tensor, index: Index) -> Tensor:
    """`tensor[index]`."""
    if all(entry == ALL for entry in index):
        return tensor
    if len(sizes_of(tensor) or ()) > MOST_AXES:
        raise CannotMove
    spans = [entry if isinstance(entry, slice) else slice(entry, entry + 1) for entry in index]
    bounds = np.array([[span.start or 0, span.stop or 0, 1] for span in spans])
    if np.abs(bounds).max() < 2**31:
        bounds = bounds.astype(np.int32)  # which converters prefer
    return mt.StridedSlice(
        tensor,
        *bounds.T,
        begin_mask=sum(1 << at for at, span in enumerate(spans) if span.start is None),
        end_mask=sum(1 << at for at, span in enumerate(spans) if span.stop is None),
        shrink_axis_mask=sum(1 << at for at, entry in enumerate(index) if isinstance(entry, int)),
    )


@dataclasses.dataclass(frozen=True)
class Cut:
    """The part `entry` of an axis of size `length`, which has `kept` indices."""

    entry: int | slice
    length: Size
    kept: int

    @classmethod
    def of(cls, entry: int | slice, length: Size) -> Cut | None:
        """`None` unless it is known how much is kept, and that is at most half. Slices are copies."""
        if not isinstance(length, int):
            return cls(entry, length, 1) if isinstance(entry, int) else None
        if isinstance(entry, int):
            return cls(entry, length, 1) if length > 1 and -length <= entry < length else None
        kept = len(range(length)[entry])
        return cls(entry, length, kept) if 0 < 2 * kept <= length else None

    def shortened(self, sizes: Sizes, axis: int) -> Sizes:
        return (*sizes[:axis], quotient(sizes[axis], self.length) * self.kept, *sizes[axis + 1 :])


def reshaped(m: Match, tensor: Tensor, sizes: Sizes) -> Tensor:
    shape = shape_tensor(m, sizes, tensor)
    if shape is None:
        raise CannotMove
    return mt.reshape(tensor, shape)


def sliced(m: Match, tensor: Tensor, axis: int, cut: Cut) -> Tensor:
    """The part of a tensor, of the same rank. The cut axis may be the innermost of several in one."""
    sizes = sizes_of(tensor) or ()
    if sizes[axis] != cut.length:
        apart = (*sizes[:axis], quotient(sizes[axis], cut.length), cut.length, *sizes[axis + 1 :])
        part = indexed(reshaped(m, tensor, apart), [*[ALL] * (axis + 1), cut.entry])
        return part if isinstance(cut.entry, int) else reshaped(m, part, cut.shortened(sizes, axis))
    part = indexed(tensor, [*[ALL] * axis, cut.entry])
    return mt.expanddims(part, axis) if isinstance(cut.entry, int) else part


def region_of(m: Match, axis: int, cut: Cut) -> list[tuple[Op, int, Axes]]:
    """The ops of which only the cut is read, last first, each with its cut axis and those of its operands."""
    region = []
    reads: defaultdict[Identity, list[int]] = defaultdict(list)
    pending = [(m[x], axis)]
    for tensor, at in pending:
        op, wanted = tensor.op, reads[identity_of(tensor)]
        wanted.append(at)
        uses = sum(len(m.users(output)) for output in op.outputs)
        if len(wanted) < uses or len(set(wanted)) > 1 or tensor.value_index != 0:
            continue
        axes = operand_axes(op, at, cut.length) if is_pure_value(op) and not op.control_inputs else None
        if axes is not None:
            region.append((op, at, axes))
            pending += [(operand, own) for operand, own in zip(op.flat, axes, strict=True) if own is not None]
    return region


def on_slices(m: Match, region: list[tuple[Op, int, Axes]], cut: Cut) -> Tensor:
    """The cut of the region's result, computed from cuts of its inputs."""
    parts: dict[tuple[Identity, int], Tensor] = {}

    def part_of(tensor: Tensor, axis: int | None) -> Tensor:
        if axis is None:
            return tensor
        key = identity_of(tensor), axis
        if key not in parts:
            parts[key] = sliced(m, tensor, axis, cut)
        return parts[key]

    for op, axis, axes in reversed(region):
        old, operands = op.outputs[0], tuple(map(part_of, op.flat, axes))
        if op.type in RESHAPES:
            new = reshaped(m, operands[0], cut.shortened(sizes_of(old) or (), axis))
        else:
            new = retyped(op, operands, ()).outputs[0]
        parts[identity_of(old), axis] = new
    return new


def moved_earlier(m: Match) -> Tensor | None:
    sizes = sizes_of(m[x])
    index = None if sizes is None or m.is_shared(m[x]) else index_of(m, sizes)
    if sizes is None or index is None:
        return None
    cuts = {axis: cut for axis, entry in enumerate(index) if (cut := Cut.of(entry, sizes[axis]))}
    if not cuts:
        return None
    regions = {axis: region_of(m, axis, cut) for axis, cut in cuts.items()}
    axis = max(regions, key=lambda axis: len(regions[axis]))
    if all(op.type in RESHAPES for op, _, _ in regions[axis]):
        return None
    index[axis] = 0 if isinstance(index[axis], int) else ALL
    try:
        return indexed(on_slices(m, regions[axis], cuts[axis]), index)
    except CannotMove:
        return None


slice_earlier = equation(
    any_of(
        mt.StridedSlice(x, const(begin), const(end), const(strides), attrs=var()),
        mt.Slice(x, const(begin), const(size)),
        mt.GatherV2(x, const(position), const(along)),
    ),
    moved_earlier,
    when=is_float,
    name="slice_earlier",
    examples=[(lambda t: tf.tanh(t - tf.reduce_mean(t, 2, keepdims=True))[:, 0], tf.TensorSpec([2, 5, 3]))],
)
"""`f(x)[:, 0]` → `f(x[:, 0])`, as far back as nothing else needs the other rows. A classifier reads one token
of its last layer, which then needs the rest only for attention's keys and values."""
