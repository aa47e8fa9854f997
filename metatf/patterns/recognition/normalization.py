"""Recognizes layer and RMS normalization: first the statistics, and then the formula that applies them."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from metatf.meta.facts import value_of
from metatf.ops.families import BatchNorm, decode
from metatf.patterns.recognition import sampling
from metatf.patterns.recognition.nodes import FoundLayer, ValueNode, nearby

ROOTS = frozenset(["Add", "AddV2", "BiasAdd", "Mul", "RealDiv", "Reshape", "Sub"])

_MAGNITUDES = np.logspace(-15, 6, 8)
"""The smallest reveal an epsilon that is added in the wrong place."""
_X, _MEAN, _DEVIATION = np.random.default_rng(0).uniform(0.5, 2, (3, 8)) * _MAGNITUDES
_SCALE, _OFFSET = np.random.default_rng(1).uniform(0.5, 2, (2, 8))
_X[4] = _MEAN[4] = _OFFSET[4] = 0  # a result of 0 reveals an epsilon that is added to the whole layer


@dataclasses.dataclass(frozen=True)
class _Statistics:
    """The part of a normalization that reduces `x`."""

    x: ValueNode
    axes: list[int] | None
    """Counted from the back, if the rank is known."""
    epsilon: ValueNode | float
    is_centred: bool
    """Whether the mean is taken off."""
    samples: dict[ValueNode, np.ndarray]
    """Values for the nodes that the formula reads."""
    inner: list[ValueNode]


def layer_norm(root: ValueNode) -> FoundLayer | None:
    """The layer norm that ends at `root`, with the operands `x`, scale, offset, epsilon and the axes."""
    return _normalization(root, is_centred=True)


def rms_norm(root: ValueNode) -> FoundLayer | None:
    """The RMS norm that ends at `root`, with the operands `x`, scale, epsilon and the axes."""
    return _normalization(root, is_centred=False)


def _normalization(root: ValueNode, is_centred: bool) -> FoundLayer | None:
    for node in nearby(root, sampling.is_arithmetic):
        statistics = _fused(node) or _under_square_root(node)
        if statistics and statistics.is_centred == is_centred and (layer := _layer_around(root, statistics)):
            return layer
    return None


def _layer_around(root: ValueNode, statistics: _Statistics) -> FoundLayer | None:
    """The layer, if `root` is the normalized `x` with at most one scale and one offset."""
    x, samples = statistics.x, dict(statistics.samples)

    def is_inside(node: ValueNode) -> bool:
        return node not in samples and sampling.is_elementwise(node) and not sampling.is_weight(node)

    parameters, means = [], []
    for node in nearby(root, is_inside):
        if node in samples or is_inside(node):
            continue
        if statistics.is_centred and _is_mean(node, x, statistics.axes):
            means.append(node)
        elif node.dims != () or sampling.number(node) is None:
            parameters.append(node)
    if len(parameters) > 2 or not _is_per_example(statistics, parameters):
        return None
    samples.update(dict.fromkeys(means, _MEAN))
    normalized = (_X - _MEAN if statistics.is_centred else _X) / _DEVIATION
    for scale, offset in itertools.permutations([*parameters, None, None][:2]):
        given = samples | {node: value for node, value in [(scale, _SCALE), (offset, _OFFSET)] if node}
        expected = normalized * (_SCALE if scale else 1) + (_OFFSET if offset else 0)
        if (statistics.is_centred or not offset) and sampling.computes(
            root, given, expected, sampling.EXACT_CONSTANTS
        ):
            affine = (scale or 1.0, offset or 0.0) if statistics.is_centred else (scale or 1.0,)
            operands = x, *affine, statistics.epsilon, statistics.axes
            return FoundLayer(root, operands, [*sampling.formula_of(root, given), *means, *statistics.inner])
    return None


def _is_per_example(statistics: _Statistics, parameters: list[ValueNode]) -> bool:
    """Tells the layer from batch, instance and group normalization, and its parameters from other tensors.

    Its parameters vary only along the axes that it normalizes. Without any, those must be the last ones.
    """
    axes, dims = statistics.axes, statistics.x.dims
    for parameter in parameters:
        is_smaller = parameter.dims is not None and dims is not None and len(parameter.dims) < len(dims)
        if not is_smaller and not sampling.is_weight(parameter):
            return False
    if axes is None or (dims is None and axes[-1] > 0):
        return axes is None or 0 not in axes
    if dims is not None and len(dims) > 1 and -len(dims) in axes:
        return False
    varying = {
        -position
        for parameter in parameters
        for position, size in enumerate(reversed(parameter.dims or ()), 1)
        if size != 1
    }
    return varying <= set(axes) and (bool(varying) or axes == list(range(-len(axes), 0)))


def _under_square_root(node: ValueNode) -> _Statistics | None:
    """The statistics, if `node` is a root or a power of `variance + epsilon`."""
    if node.type not in ("Rsqrt", "Sqrt", "Pow"):
        return None
    total = node.inputs[0]
    splits: list[tuple[ValueNode, ValueNode | float]] = [(total, 0.0)]
    if total.type in ("Add", "AddV2"):
        splits = [(a, b) for a, b in itertools.permutations(total.inputs) if not b.dims]
    for variance, epsilon in splits:
        for x, axes, is_centred in _variances(variance):
            inner = _between(variance, x)
            return _Statistics(x, axes, epsilon, is_centred, {x: _X, total: _DEVIATION**2}, [total, *inner])
    return None


def _variances(node: ValueNode) -> Iterator[tuple[ValueNode, list[int], bool]]:
    """Each `(x, axes, is_centred)` for which `node` is the variance of `x`, or else its mean square."""
    if node.type == "Maximum":  # a difference of means may round to below 0
        node = next((a for a, b in itertools.permutations(node.inputs) if sampling.number(b) == 0), node)
    mean_square, correction = node.inputs if node.type == "Sub" else (node, None)
    axes = _axes_of_mean(mean_square)
    if axes is None:
        return
    square = mean_square.inputs[0]
    base = _base_of_square(square)
    if correction is not None:
        mean = _base_of_square(correction)
        if base is None or mean is None or not _is_mean(mean, base, axes):
            return
    difference = square if square.type == "SquaredDifference" else base
    if difference is not None and difference.type in ("Sub", "SquaredDifference"):
        for x, mean in itertools.permutations(difference.inputs):
            if _is_mean(mean, x, axes):
                yield x, axes, True
    if base is not None:
        yield base, axes, correction is not None


def _base_of_square(node: ValueNode) -> ValueNode | None:
    is_square = (
        node.type == "Square"
        or (node.type == "Mul" and node.inputs[0] == node.inputs[1])
        or (node.type == "Pow" and sampling.number(node.inputs[1]) == 2)
    )
    return node.inputs[0] if is_square else None


def _axes_of_mean(node: ValueNode) -> list[int] | None:
    if node.type != "Mean" or not node.attr["keep_dims"]:
        return None
    axes = value_of(node.inputs[1].tensor)
    if axes is None or not axes.size:
        return None
    rank = len(node.inputs[0].dims or ())
    return sorted({axis - rank if axis >= 0 else axis for axis in axes.ravel().tolist()})


def _is_mean(node: ValueNode, x: ValueNode, axes: list[int] | None) -> bool:
    return node.type == "Mean" and node.inputs[0] == x and _axes_of_mean(node) == axes


def _between(variance: ValueNode, x: ValueNode) -> list[ValueNode]:
    return [node for node in nearby(variance, lambda node: node != x) if node != x and node.inputs]


def _fused(node: ValueNode) -> _Statistics | None:
    """The statistics of Keras 2's layer, which runs a training batch norm with each example as a channel."""
    norm = node.inputs[0] if node.type == "Reshape" else node
    if norm is node or norm.type not in BatchNorm.types or norm.tensor.value_index:
        return None
    squeezed, ones, zeros = norm.inputs[:3]
    is_channels_first = decode(norm.type, norm.attr).channels_first
    if not norm.attr["is_training"] or not is_channels_first or squeezed.type != "Reshape":
        return None
    x, shape = squeezed.inputs[0], node.inputs[1]
    keeps_dims = x.dims is not None and node.dims == x.dims and x.dims.count(None) < 2
    keeps_shape = shape.inputs[0] == x if shape.type == "Shape" else keeps_dims
    is_one_batch = squeezed.dims is not None and squeezed.dims[::3] == (1, 1)
    if not (keeps_shape and is_one_batch and sampling.number(ones) == 1 and sampling.number(zeros) == 0):
        return None
    axes = _last_axes(x, squeezed)
    if axes is None and x.dims and (squeezed.dims or ())[2] is not None:
        return None  # it normalizes groups of channels
    samples = {node: (_X - _MEAN) / _DEVIATION}
    epsilon = float(norm.attr["epsilon"])
    return _Statistics(x, axes, epsilon, True, samples, [node, norm, squeezed])


def _last_axes(x: ValueNode, squeezed: ValueNode) -> list[int] | None:
    """The axes of `x` that make up the third axis of `squeezed`."""
    dims, wanted = x.dims or (), (squeezed.dims or ())[2]
    for count in range(1, len(dims) + 1):
        if math.prod(size or 0 for size in dims[-count:]) == wanted:
            return list(range(-count, 0))
    return None
