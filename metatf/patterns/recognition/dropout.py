"""Recognizes dropout: a formula of a uniform draw that zeroes some elements, and scales the others up."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from metatf.ops import traits
from metatf.patterns.recognition import sampling
from metatf.patterns.recognition.nodes import FoundLayer, ValueNode, nearby
from metatf.rewriting.subject import Subject

ROOTS = frozenset(["Mul", "RealDiv", "Select", "SelectV2"])

_DRAWS = frozenset(["RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2"])
_ANY_THRESHOLDS = 0.3, 0.6
"""The values to try for a threshold that is not a constant. The scale has to fit each."""
_X = np.array([[-300.0], [-1], [0], [0.5], [7]])
_MARGIN = 1e-6
_CONVENTIONS = (True, True), (False, True), (False, False)
"""Whether the threshold is the rate or its complement, and whether the large draws are kept."""


def recognize(root: ValueNode) -> FoundLayer | None:
    """The dropout that ends at `root`. Its operands are `x` and the rate, and its last node is the draw."""
    around = list(nearby(root, sampling.is_elementwise))
    for draw, threshold in _decisions(around):
        fixed = sampling.number(threshold)
        levels = _ANY_THRESHOLDS if fixed is None else [fixed]
        for (is_rate, keeps_above), x in itertools.product(_CONVENTIONS, around[1:]):
            operands = {x: _X, draw: _X} | ({threshold: _X} if fixed is None else {})
            if x.type == "Const" or not all(
                _drops(root, x, draw, threshold, level, is_rate, keeps_above) for level in levels
            ):
                continue
            if sampling.reaches(x, draw):  # then the mean of the result is not `x`
                continue
            inner = sampling.formula_of(root, operands)
            if sum(node.type in sampling.STEPS for node in set(inner)) == 1:
                rate = threshold if is_rate else _complement(threshold) if fixed is None else 1 - fixed
                return FoundLayer(root, (x, rate), [*inner, draw])
    return None


def _drops(
    root: ValueNode,
    x: ValueNode,
    draw: ValueNode,
    threshold: ValueNode,
    level: float,
    is_rate: bool,
    keeps_above: bool,
) -> bool:
    """Whether `root` is the dropout of `x` when the threshold is `level`."""
    rate = level if is_rate else 1 - level
    if not 0 <= rate < 1:
        return False
    edge = rate if keeps_above else 1 - rate
    draws = np.clip(
        [0, edge / 2, edge - _MARGIN, edge + _MARGIN, (1 + edge) / 2, 1], _MARGIN / 2, 1 - _MARGIN / 2
    )
    expected = np.where((draws > edge) == keeps_above, _X / (1 - rate), 0)
    given = {x: _X, draw: draws, threshold: np.asarray(level)}
    return sampling.computes(root, given, expected, sampling.ROUNDED_CONSTANTS, (draw, threshold))


def is_drawn_anew(draw: ValueNode, subject: Subject) -> bool:
    """Whether a draw differs from run to run. With a constant seed, it is a fixed mask.

    A seed counts as constant if it is a function's argument, for which the caller may pass a constant, or if
    it is computed from float inputs, which are data.
    """
    if draw.type == "RandomUniform":
        return True
    seeds = (node for seed in draw.inputs[1:] for node in nearby(seed, sampling.reads_values))
    for node in seeds:
        op = node.tensor.op
        if op.op_def.schema.random or op.type == "RngReadAndSkip":
            return True
        if op.type in traits.VARIABLES or node.tensor.dtype == tf.resource:
            users = [use.op for use in subject.users(op) if use.op and use.output is not None]
            if any(user.op_def.schema.has_effect for user in users):
                return True
        elif op.type in traits.INPUTS and subject.body.function is None and node.tensor.dtype.is_integer:
            return True
    return False


def _decisions(nodes: list[ValueNode]) -> Iterator[tuple[ValueNode, ValueNode]]:
    """Each draw with what it is compared to. Version 1 compares by `floor(keep_probability + draw)`."""
    for node in nodes:
        if node.type in sampling.COMPARISONS:
            sides = node.inputs
        elif node.type == "Floor" and node.inputs[0].type in ("Add", "AddV2"):
            sides = node.inputs[0].inputs
        else:
            continue
        for side, threshold in sides, sides[::-1]:
            yield from (
                (draw, threshold) for draw in nearby(side, sampling.is_arithmetic) if draw.type in _DRAWS
            )


def _complement(node: ValueNode) -> ValueNode | None:
    """`rate`, if `node` is `1 - rate`."""
    return node.inputs[1] if node.type == "Sub" and sampling.number(node.inputs[0]) == 1 else None
