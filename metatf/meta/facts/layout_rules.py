"""Direct shape rules for the ops that make tensors, or move their elements."""

from __future__ import annotations

import functools
from collections import Counter

from metatf.meta.facts.record import Facts
from metatf.meta.facts.rule_table import axis_in, entries, listed_shape, numbers, ranked, require, shape_rule
from metatf.meta.facts.sizes import (
    Shape,
    Size,
    Sizes,
    Symbolic,
    Undecided,
    Unranked,
    agreed_shape,
    broadcast,
    derived,
    either_shape,
    new_size,
    product,
    quotient,
    shape_from,
    total,
)
from metatf.meta.terms.attrs import Attrs


@shape_rule("Shape ShapeN")
def _shape(attr: Attrs, *tensors: Facts) -> list[Shape]:
    return [(derived("rank", repr(x.shape)) if x.sizes is None else len(x.sizes),) for x in tensors]


@shape_rule("Size Rank L2Loss VarHandleOp HashTableV2 MutableHashTableV2")
def _scalar(attr: Attrs, *inputs: Facts) -> Shape:
    return ()


@shape_rule("NoOp Assert AssignVariableOp")
def _nothing(attr: Attrs, *inputs: Facts) -> list[Shape]:
    return []


@shape_rule("ReadVariableOp")
def _read(attr: Attrs, handle: Facts) -> Shape:
    return shape_from(handle.variable)


@shape_rule("LookupTableFindV2")
def _look_up(attr: Attrs, table: Facts, keys: Facts, default: Facts) -> Shape:
    require(table.variable == () and default.sizes == ())
    return keys.shape


@shape_rule("Enter Exit NextIteration")
def _passed_on(attr: Attrs, x: Facts) -> Shape:
    return x.shape


@shape_rule("Switch")
def _switch(attr: Attrs, x: Facts, predicate: Facts) -> list[Shape]:
    require(not predicate.sizes)
    return [x.shape, x.shape]


@shape_rule("Merge")
def _merge(attr: Attrs, *inputs: Facts) -> list[Shape]:
    return [functools.reduce(either_shape, [x.shape for x in inputs]), ()]


@shape_rule("Fill")
def _fill(attr: Attrs, dims: Facts, value: Facts) -> Shape:
    require(not value.sizes)
    return listed_shape(dims)


@shape_rule("RandomUniform RandomStandardNormal TruncatedNormal")
def _random(attr: Attrs, shape: Facts) -> Shape:
    return listed_shape(shape)


@shape_rule("StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessTruncatedNormalV2")
def _stateless_random(attr: Attrs, shape: Facts, key: Facts, counter: Facts, algorithm: Facts) -> Shape:
    require(key.sizes == (1,) and ranked(counter, 1) and algorithm.sizes == ())
    return listed_shape(shape)


@shape_rule("BroadcastTo")
def _broadcast_to(attr: Attrs, x: Facts, shape: Facts) -> Shape:
    wanted = listed_shape(shape)
    if isinstance(wanted, Unranked) or x.sizes is None:
        return wanted
    return agreed_shape(wanted, broadcast(wanted, x.sizes))


@shape_rule("Range")
def _range(attr: Attrs, *bounds: Facts) -> Shape:
    start, limit, delta = (entries(bound, 0)[0] for bound in bounds)
    if isinstance(start, int) and isinstance(limit, int) and isinstance(delta, int):
        require(delta and (limit - start) * delta >= 0 and abs(limit - start) < 2**31)
        return (len(range(start, limit, delta)),)
    if start is None or limit is None or delta is None:
        return (new_size(),)
    return (limit if start == 0 and delta == 1 else derived("range", start, limit, delta),)


@shape_rule("Reshape")
def _reshape(attr: Attrs, x: Facts, shape: Facts) -> Shape:
    if isinstance(shape.entries, Unranked):
        return shape.entries
    wanted = entries(shape)
    # An entry that is not known may be -1 as well.
    known = [size for size in wanted if size is not None and size != -1]
    require(wanted.count(-1) <= 1 and not any(isinstance(size, int) and size <= 0 for size in known))
    if x.sizes is None or len(wanted) - len(known) > 1:
        return shape_from(None if size == -1 else size for size in wanted)
    count, others = product(x.sizes), product(known)
    if len(known) == len(wanted):
        require(_may_be_equal(count, others) and _may_be_equal(others, count))
        return tuple(known)
    require(count != 0 and (isinstance(count, Symbolic) or _may_be_equal(others, count)))
    missing = quotient(count, others)
    require(_may_be_equal(count, others * missing))
    # An open size may be 0. The kernel then divides what is left when it skips the empty axes on both sides.
    open_sizes = Counter(size for size in known if isinstance(size, Symbolic))
    is_sure = not open_sizes or (-1 in wanted and open_sizes <= Counter(x.sizes))
    return tuple(
        (missing if is_sure else new_size()) if size is None or size == -1 else size for size in wanted
    )


def _may_be_equal(a: Size, b: Size) -> bool:
    if isinstance(a, Symbolic):
        return isinstance(b, Symbolic) or b % a.coefficient == 0
    return isinstance(b, Symbolic) or a == b


@shape_rule("ExpandDims")
def _expand_dims(attr: Attrs, x: Facts, axis: Facts) -> Shape:
    sizes = ranked(x)
    at = axis_in(axis, len(sizes) + 1)
    return (*sizes[:at], 1, *sizes[at:])


@shape_rule("Squeeze")
def _squeeze(attr: Attrs, x: Facts) -> Shape:
    sizes = ranked(x)
    axes = {axis_in(axis, len(sizes)) for axis in attr["squeeze_dims"]}
    if not axes:
        require(all(isinstance(size, int) for size in sizes))
        return tuple(size for size in sizes if size != 1)
    require(all(sizes[axis] == 1 or isinstance(sizes[axis], Symbolic) for axis in axes))
    return tuple(size for axis, size in enumerate(sizes) if axis not in axes)


@shape_rule("Transpose ConjugateTranspose")
def _transpose(attr: Attrs, x: Facts, permutation: Facts) -> Shape:
    sizes, axes = ranked(x), numbers(permutation)
    require(sorted(axes) == list(range(len(sizes))))
    return tuple(sizes[axis] for axis in axes)


@shape_rule("ReverseV2")
def _reverse(attr: Attrs, x: Facts, axes: Facts) -> Shape:
    sizes, listed = ranked(x), numbers(axes)
    require(len(sizes) <= 8 and len({axis_in(axis, len(sizes)) for axis in listed}) == len(listed))
    return sizes


@shape_rule("Pack")
def _pack(attr: Attrs, *tensors: Facts) -> Shape:
    shape = functools.reduce(agreed_shape, [x.shape for x in tensors])
    if isinstance(shape, Unranked):
        return Unranked()
    at = axis_in(attr["axis"], len(shape) + 1)
    return (*shape[:at], len(tensors), *shape[at:])


@shape_rule("Unpack")
def _unpack(attr: Attrs, x: Facts) -> list[Shape]:
    sizes = ranked(x)
    at = axis_in(attr["axis"], len(sizes))
    require(sizes[at] == attr["num"] or isinstance(sizes[at], Symbolic))
    return [sizes[:at] + sizes[at + 1 :]] * attr["num"]


@shape_rule("ConcatV2")
def _concat(attr: Attrs, *inputs: Facts) -> Shape:
    parts = [ranked(x, len(ranked(inputs[0]))) for x in inputs[:-1]]
    require(len(parts) > 1)
    at = axis_in(inputs[-1], len(parts[0]))
    joined = total(sizes[at] for sizes in parts)
    shapes: list[Shape] = [_with_size(sizes, at, joined) for sizes in parts]
    return functools.reduce(agreed_shape, shapes)


@shape_rule("Split")
def _split(attr: Attrs, axis: Facts, x: Facts) -> list[Shape]:
    sizes, count = ranked(x), attr["num_split"]
    at = axis_in(axis, len(sizes))
    size = sizes[at]
    require(count > 0 and (isinstance(size, Symbolic) or size % count == 0))
    return [_with_size(sizes, at, quotient(size, count))] * count


@shape_rule("SplitV")
def _split_unevenly(attr: Attrs, x: Facts, size_splits: Facts, axis: Facts) -> list[Shape]:
    sizes, parts = ranked(x), numbers(size_splits)
    at = axis_in(axis, len(sizes))
    require(len(parts) == attr["num_split"] > 1 and min(parts) >= 0)
    require(sizes[at] == sum(parts) or isinstance(sizes[at], Symbolic))
    return [_with_size(sizes, at, part) for part in parts]


def _with_size(sizes: Sizes, axis: int, size: Size) -> Sizes:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


@shape_rule("Tile")
def _tile(attr: Attrs, x: Facts, multiples: Facts) -> Shape:
    times = listed_shape(multiples)
    if isinstance(times, Unranked):
        raise Undecided
    return tuple(size * each for size, each in zip(ranked(x, len(times)), times, strict=True))


@shape_rule("MatrixDiag MatrixDiagV2 MatrixDiagV3")
def _matrix_diag(attr: Attrs, diagonal: Facts, *settings: Facts) -> Shape:
    """The square matrix that has `diagonal` as its main one."""
    sizes = ranked(diagonal, at_least=1)
    if settings:
        *offset_and_counts, padding = settings
        require([numbers(it, 0) for it in offset_and_counts] == [[0], [-1], [-1]] and padding.sizes == ())
    return (*sizes, sizes[-1])


@shape_rule("MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3")
def _matrix_diag_part(attr: Attrs, matrix: Facts, *settings: Facts) -> Shape:
    """The main diagonal of a square matrix."""
    sizes = ranked(matrix, at_least=2)
    require(sizes[-1] == sizes[-2] != 0)
    require(not settings or (numbers(settings[0], 0) == [0] and settings[1].sizes == ()))
    return sizes[:-1]


@shape_rule("Pad PadV2")
def _pad(attr: Attrs, x: Facts, paddings: Facts, *padding_value: Facts) -> Shape:
    sizes, amounts = ranked(x), paddings.value()
    if amounts is None or amounts.shape != (len(sizes), 2) or (amounts < 0).any():
        raise Undecided
    return tuple(total([size, *pair]) for size, pair in zip(sizes, amounts.tolist(), strict=True))


@shape_rule("Gather GatherV2 ResourceGather")
def _gather(attr: Attrs, params: Facts, indices: Facts, axis: Facts | None = None) -> Shape:
    if attr.op_def.name == "ResourceGather":
        params = Facts(None, shape_from(params.variable))
    sizes, picked, batch = ranked(params), ranked(indices), attr.get("batch_dims", 0)
    at = axis_in(batch if axis is None else axis, len(sizes))
    require(0 <= batch <= min(at, len(picked)))
    return sizes[:at] + picked[batch:] + sizes[at + 1 :]


@shape_rule("GatherNd")
def _gather_nd(attr: Attrs, params: Facts, indices: Facts) -> Shape:
    *outer, depth = ranked(indices, at_least=1)
    if isinstance(depth, Symbolic):
        raise Undecided
    return (*outer, *ranked(params, at_least=depth)[depth:])


@shape_rule("OneHot")
def _one_hot(attr: Attrs, indices: Facts, depth: Facts, on: Facts, off: Facts) -> Shape:
    sizes, (size,) = ranked(indices), entries(depth, 0)
    require(attr["axis"] >= -1 and not (isinstance(size, int) and size < 0))
    at = axis_in(attr["axis"], len(sizes) + 1)
    return shape_from([*sizes[:at], size, *sizes[at:]])


@shape_rule("Slice")
def _slice(attr: Attrs, x: Facts, begin: Facts, size: Facts) -> Shape:
    sizes, starts, lengths = ranked(x), entries(begin), entries(size)
    require(len(sizes) == len(starts) == len(lengths))
    return shape_from(map(_slice_size, sizes, starts, lengths))


def _slice_size(size: Size, start: Size | None, length: Size | None) -> Size | None:
    require(not (isinstance(start, int) and start < 0) and not (isinstance(length, int) and length < -1))
    if isinstance(size, int) and isinstance(start, int):
        require(start + (max(length, 0) if isinstance(length, int) else 0) <= size)
    if length != -1:
        return length
    return total([size, -start]) if isinstance(start, int) else None


@shape_rule("StridedSlice")
def _strided_slice(attr: Attrs, x: Facts, begin: Facts, end: Facts, strides: Facts) -> Shape:
    sizes, starts, stops, steps = ranked(x), entries(begin), entries(end), numbers(strides)
    require(len(starts) == len(stops) == len(steps) < 32 and 0 not in steps)
    ellipsis, new_axes = attr["ellipsis_mask"], attr["new_axis_mask"] & ~attr["ellipsis_mask"]
    require(ellipsis.bit_count() <= 1 and not (ellipsis | new_axes) >> len(steps))
    skipped = len(sizes) - len(steps) + (ellipsis | new_axes).bit_count()
    require(skipped >= 0)
    result: list[Size | None] = []
    remaining = list(sizes)
    for position, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        bit = 1 << position
        if ellipsis & bit:
            result += [remaining.pop(0) for _ in range(skipped)]
        elif new_axes & bit:
            result.append(1)
        elif attr["shrink_axis_mask"] & bit:
            size = remaining.pop(0)
            require(step > 0 and not (attr["begin_mask"] | attr["end_mask"]) & bit and size != 0)
            require(not (isinstance(size, int) and isinstance(start, int)) or -size <= start < size)
        else:
            from_first, to_last = attr["begin_mask"] & bit, attr["end_mask"] & bit
            size = remaining.pop(0)
            if (start is None and not from_first) or (stop is None and not to_last):
                require(size != 0)
                result.append(None)
            else:
                result.append(_sliced(size, None if from_first else start, None if to_last else stop, step))
    return shape_from(result + remaining)


def _sliced(size: Size, start: Size | None, stop: Size | None, step: int) -> Size:
    """How many elements `[start:stop:step]` takes."""
    if isinstance(size, int) and not isinstance(start, Symbolic) and not isinstance(stop, Symbolic):
        return len(range(size)[start:stop:step])
    if step == 1 and start in (None, 0) and stop in (None, size):
        return size
    if step == -1 and start is None and stop is None:
        return size
    require(size != 0)
    return derived("slice", size, start, stop, step)
