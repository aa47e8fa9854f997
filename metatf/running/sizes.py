"""Chooses the sizes that a signature leaves open."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import tensorflow as tf

from metatf.meta.terms import Op
from metatf.ops.examples import Shape
from metatf.ops.families import MatrixProduct

Specs = Mapping[str, tf.TensorSpec]
Shapes = dict[str, Shape]
Axis = tuple[str, int]
"""An input's name, and the position of one of its axes."""

_BATCH = 2
_IMAGE_SIDE = 32
_SIZES = (_IMAGE_SIDE, 1, 3, 224)
_RANKS = (2, 0, 1, 4, 3)
_MOST_ELEMENTS, _MOST_COMPUTED = 2**22, 2**28
_SINGLE_AXES = 8
_LONG = 19
_VERY_LONG = 131
_FEW_OPS = 200
_REAL_ROWS, _REAL_BATCH = 32, 4
_REAL_SIDES, _REAL_LENGTHS = (224, 128, 64), (128, 64, 32, 16)


def candidates(specs: Specs, ops: Sequence[Op], lengths: Iterable[int]) -> Iterator[Shapes]:
    """Full shapes that fit `specs`, the likeliest first. `lengths` are sizes of other inputs."""
    ranks = _rank_choices([name for name, spec in specs.items() if spec.shape.rank is None])
    lengths = list(lengths)
    first = _IMAGE_SIDE if _has_windows(ops) else _BATCH
    likely = (first, *lengths, *_widths(ops), _BATCH, *_SIZES)
    choices = (
        {name: _filled(spec.shape, batch, size, rank_of.get(name, 0)) for name, spec in specs.items()}
        for batch, size, rank_of in itertools.product((_BATCH, 1, *lengths), likely, ranks)
    )
    yield (likeliest := next(choices))
    yield from _new_and_small(choices, likeliest, specs, ops)


def fit(shapes: Shapes, specs: Specs) -> bool:
    """Whether there is a shape for each of `specs`, and one that it allows."""
    return shapes.keys() == specs.keys() and all(specs[n].shape.is_compatible_with(shapes[n]) for n in specs)


def _rank_choices(unranked: Sequence[str]) -> list[dict[str, int]]:
    """Ranks to try for the inputs of unknown rank. An input that a choice leaves out is a scalar."""
    # Of several such inputs, one is often the data, and the others scalars such as a rate.
    groups = [unranked, *([name] for name in unranked[:3])]
    choices = [dict.fromkeys(group, rank) for rank in _RANKS for group in groups]
    # Or one is a vector, such as a bias, beside matrices or images.
    return choices + [dict.fromkeys(unranked, rank) | {name: 1} for rank in (2, 4) for name in unranked[:3]]


def _filled(shape: tf.TensorShape, batch: int, size: int, rank: int) -> Shape:
    dims = [None] * rank if shape.rank is None else shape.as_list()
    # The first of several axes is mostly the batch, which any size suits.
    first = batch if len(dims) > 1 else size
    return tuple((size if axis else first) if dim is None else dim for axis, dim in enumerate(dims))


def _widths(ops: Iterable[Op]) -> list[int]:
    """The sizes that the first few matrix products and reshapes expect, for inputs of unknown width."""
    widths = []
    for op in [op for op in ops if op.type in MatrixProduct.types or op.type == "Reshape"][:3]:
        dims = (op.outputs[0] if op.type == "Reshape" else op.flat[1]).shape.dims or ()
        sizes = dims[1:] if op.type == "Reshape" else dims[-2:-1]
        if sizes and all(sizes):
            widths.append(math.prod(sizes))
    return widths


def _has_windows(ops: Iterable[Op]) -> bool:
    """Whether an op slides a window. oneDNN reads stray memory where the window exceeds the image."""
    return any("padding" in op.op_def.schema.attrs for op in ops)


def realistic(specs: Specs, small: Shapes, ops: Sequence[Op]) -> Iterator[Shapes]:
    """Shapes such as a model meets in use, the largest first. `small` are shapes that it accepts."""
    are_images = _has_windows(ops)
    # Resize only the axes that took a default size. The graph must fix the others further on.
    axes = [
        (name, axis) for name, axis in _open_axes(specs, small) if small[name][axis] in (_BATCH, _IMAGE_SIDE)
    ]
    has_lengths = any(axis or len(small[name]) == 1 for name, axis in axes)
    batch = _REAL_BATCH if has_lengths or are_images else _REAL_ROWS
    lengths = _REAL_SIDES if are_images else _REAL_LENGTHS
    # The first axis is a batch, or else tied to the others, as in a square matrix.
    choices: list[tuple[int | None, int | None]]
    choices = [(first, size) for size in lengths for first in (batch, *([] if are_images else [size]))]
    choices += [(None, size) for size in lengths] + [(batch, None)]
    larger = []
    for first, other in choices:
        wanted = {(name, axis): other if axis or len(small[name]) == 1 else first for name, axis in axes}
        larger.append(_resized(small, {axis: size for axis, size in wanted.items() if size}))
    return _new_and_small(larger, small, specs, ops)


def _open_axes(specs: Specs, shapes: Shapes) -> list[Axis]:
    return [
        (name, axis)
        for name, shape in shapes.items()
        for axis in range(len(shape))
        if specs[name].shape.rank is None or specs[name].shape[axis] is None
    ]


def _resized(shapes: Shapes, changes: Mapping[Axis, int]) -> Shapes:
    return {
        name: tuple(changes.get((name, axis), size) for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }


def variations(specs: Specs, shapes: Shapes, ops: Sequence[Op], most: int) -> Iterator[Shapes]:
    """Other shapes that fit `specs`, with at most `most` elements each.

    Each open size grows and becomes 1, alone and with the same axis of the other inputs. An open rank falls
    and rises.
    """
    axes = _open_axes(specs, shapes)
    positions = sorted({axis for _, axis in axes})
    groups = [[each for each in axes if each[1] == position] for position in positions]
    groups += [[each] for each in axes[:_SINGLE_AXES]]
    # Axes of one size at different positions may be tied, as are the sides of a square matrix.
    groups.append(axes)
    are_images = _has_windows(ops)
    resized = functools.partial(_resized, shapes)

    def grown(group: Iterable[Axis], by: int) -> dict[Axis, int]:
        return {(name, axis): shapes[name][axis] + by for name, axis in group}

    others = [resized(grown(group, 1 + 2 * (index % 2))) for index, group in enumerate(groups)]
    others += [
        resized({(name, axis): 1 for name, axis in group if axis == 0 or not are_images}) for group in groups
    ]
    others += [resized(grown(group, _LONG - _BATCH)) for group in groups[: len(positions)]]
    if len(ops) <= _FEW_OPS and not are_images:  # A large model would take too long.
        others += [resized(grown(group, _VERY_LONG - _BATCH)) for group in groups[: len(positions)]]
    if not are_images:
        unranked = [name for name in shapes if specs[name].shape.rank is None]
        others.append(shapes | {name: shapes[name][1:] for name in unranked})
        others.append(shapes | {name: (3, *shapes[name]) for name in unranked})
    return _new_and_small(others, shapes, specs, ops, most)


def _new_and_small(
    choices: Iterable[Shapes], known: Shapes, specs: Specs, ops: Sequence[Op], most: int = _MOST_ELEMENTS
) -> Iterator[Shapes]:
    """Each choice but `known`, once, if such inputs and what is computed from them fit in memory."""
    # An outer product has more open sizes than its operands, and grows with that power of their size.
    power = max(((t.shape.dims or ()).count(None) for op in ops for t in op.outputs), default=0)
    seen = [known]
    for shapes in choices:
        longest = max((shapes[name][axis] for name, axis in _open_axes(specs, shapes)), default=0)
        fits = power <= max(map(len, shapes.values()), default=0) or longest**power <= _MOST_COMPUTED
        if fits and shapes not in seen and all(math.prod(shape) <= most for shape in shapes.values()):
            seen.append(shapes)
            yield shapes
