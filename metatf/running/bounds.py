"""Finds where the values of inputs decide how long a run takes, or how much memory it needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import tensorflow as tf

from metatf.graph.program import Body
from metatf.graph.program.dataflow import producers
from metatf.meta.terms import Op, Tensor, behind_identities, postorder, reachable
from metatf.ops import traits
from metatf.ops.facts import Facts
from metatf.ops.families import (
    BROADCASTING,
    Contraction,
    Elementwise,
    Pad,
    Reshape,
    ShapeReader,
    Slice,
    decode,
)
from metatf.ops.schema import Argument
from metatf.running.control_flow import Functions, Loop

_SHAPES = ("shape", "dims", "multiples", "size", "output_shape", "dense_shape", "input_sizes", "crop_size")
_COUNTS = ("depth", "num", "num_segments", "num_elements", "num_samples", "nbins", "fft_length", "arr")
"""The names of the operands whose product, and of those whose largest element, sizes an op's result."""
_NO_LARGER_THAN_INPUT = Reshape.types | Slice.types | {"SparseSlice"}
_POISSON = ("RandomPoisson", "RandomPoissonV2", "StatelessRandomPoisson")
_CALLED_FOR_EACH_ELEMENT = ("For", "ReduceDataset", "FilterDataset")
_POSITIONS = frozenset(
    """indices axis perm begin end strides labels keys branch_index reduction_indices dimension dim split_dim
    concat_dim element_shape""".split()  # noqa: SIM905
)
"""The names of operands that say where to read. A huge one is an error, and allocates nothing."""
_DATA_TYPE_ATTRS = ("T", "Ta", "Tb", "Tparams", "SrcT", "Tcond", "Tout", "U", "dtype")
_CONVERTS = Elementwise.where(compares=True) | {"Cast", "Bitcast", "AsString", "IsFinite", "IsInf", "IsNan"}


class Allocation(NamedTuple):
    """How to tell the size of an op's result before it runs, or else the work that it takes."""

    values: Sequence[Tensor]
    shapes: Sequence[Tensor]
    elements: Callable[..., float | np.number]
    """Gives it from the values of `values`, followed by the shapes of `shapes`."""


def allocating(body: Body) -> list[Op]:
    """The ops of a body whose results' sizes depend on values, and those that multiply such sizes."""
    from_values: set[int] = set()
    sized_by_values: set[int] = set()
    found = []
    for op in body.ops:
        follows = any(id(t.op) in sized_by_values for t in op.flat)
        reads_values = op.type not in ShapeReader.types and any(id(t.op) in from_values for t in op.flat)
        if follows or reads_values or _brings_values(op):
            from_values.add(id(op))
        allocation = _allocation(op) if reads_values else None
        is_sized = allocation is not None and any(id(t.op) in from_values for t in allocation.values)
        # An update of a large table by a few of its rows has the table's size, whatever the values.
        follows = follows and any(t.shape.dims is None or None in t.shape.dims for t in op.outputs)
        if is_sized or follows:
            sized_by_values.add(id(op))
        if is_sized or (follows and _outer_product(op) is not None):
            found.append(op)
    return found


def allocation_of(op: Op) -> Allocation:
    """How to size one of the `allocating` ops."""
    return _allocation(op) or _outer_product(op) or Allocation((), (), float)


def _allocation(op: Op) -> Allocation | None:
    schema = op.op_def.schema
    if not schema.known or op.type in _NO_LARGER_THAN_INPUT or op.type.endswith("SliceGrad"):
        return None
    if op.type in ("Range", "RaggedRange"):
        return Allocation(op.flat, (), lambda start, limit, step: np.sum(np.abs((limit - start) / step)))
    if op.type in ("Zeta", "Polygamma"):  # The kernel counts up from a negative operand, one by one.
        return Allocation(op.flat[1:], (), lambda values: np.nansum(np.maximum(-values, 0)))
    if op.type in _POISSON:  # The kernel draws until it has a count that its dtype can hold.
        most = float(op.outputs[0].dtype.max) / 2
        return Allocation(
            [op.flat[0], op.flat[-1]],
            (),
            lambda shape, rates: np.prod(shape) * rates.size if (rates < most).all() else math.inf,
        )
    if op.type in Pad.types:
        return Allocation(op.flat[1:2], op.flat[:1], lambda pads, shape: np.prod(shape + pads.sum(-1)))
    if op.type in ("Tile", "OneHot"):
        return Allocation(op.flat[1:2], op.flat[:1], lambda times, shape: np.prod(times) * np.prod(shape))
    counts = (*_COUNTS, "segment_ids") if op.type.startswith(("Segment", "SparseSegment")) else _COUNTS
    for arg, entry in zip(schema.inputs, op.inputs, strict=True):
        if isinstance(entry, Tensor) and entry.dtype.is_integer:
            if arg.name in _SHAPES:
                return Allocation([entry], (), np.prod)
            if arg.name in counts:
                return Allocation([entry], (), lambda values: values.max(initial=0))
    return None


def _outer_product(op: Op) -> Allocation | None:
    """For an op whose result may be as large as the product of its operands' sizes."""
    multiplies_sizes = op.type in BROADCASTING or op.type in Contraction.types
    if not multiplies_sizes or len(op.flat) < 2 or any(t.shape.dims == () for t in op.flat[-2:]):
        return None

    def elements(*shapes: np.ndarray) -> float:
        operands = [Facts(t.dtype, tuple(map(int, shape))) for t, shape in zip(op.flat, shapes, strict=True)]
        return math.prod(cast(Sequence[int], decode(op.type, op.node_def.attr, operands).shape()))

    return Allocation((), op.flat, elements)


def inputs_that_set_sizes(ops: Sequence[Op], inputs: Mapping[str, tf.TensorSpec]) -> set[str]:
    """The inputs that may reach any integer operand which is not known to be data or a position.

    This is wider than `allocating`, which knows only some ops. Inputs are not followed into functions: if a
    function's argument sets a size, each input counts that could.
    """
    operands = [t for op in ops for t in _possible_sizes(op)]
    reached = postorder(operands, lambda op: op.type in ShapeReader.types)
    names = {op.name for op in reached if op.type in traits.INPUTS and op.outputs[0].dtype != tf.resource}
    if names <= inputs.keys() and not (names and any(op.op_def.schema.may_call for op in ops)):
        return names
    floats_count = any(t.dtype.is_floating for t in operands) or any(map(_converts_a_float, ops))
    return {name for name, spec in inputs.items() if floats_count or not spec.dtype.is_floating}


def _possible_sizes(op: Op) -> Sequence[Tensor]:
    if op.type.startswith("_"):
        return op.flat
    operands = zip(op.op_def.schema.inputs, op.inputs, strict=False)
    return tf.nest.flatten([entry for arg, entry in operands if _may_be_a_size(op, arg)])


def _may_be_a_size(op: Op, arg: Argument) -> bool:
    if arg.name in _POSITIONS or op.type in Reshape.types:
        return False
    if arg.name == "index" and op.type.startswith("TensorList"):
        return bool(op.node_def.attr.get("resize_if_index_out_of_bounds"))
    if arg.dtype is not None:
        return arg.dtype.is_integer
    return arg.name == "shape" or not (arg.type_list_attr or arg.type_attr in _DATA_TYPE_ATTRS)


def _converts_a_float(op: Op) -> bool:
    """Whether an op may make an integer, a boolean or a string of a floating-point value."""
    if not op.op_def.schema.known or "PyFunc" in op.type:
        return True
    return op.type in _CONVERTS and op.flat[0].dtype.is_floating and not op.outputs[0].dtype.is_floating


def repeated_functions(body: Body, functions: Functions) -> Iterator[str | None]:
    """A function of each loop in `body` whose number of steps may depend on values."""
    for op in body.callers:
        if op.type in _CALLED_FOR_EACH_ELEMENT:
            yield from op.node_def.callees()
        elif op.type in traits.LOOPS and set(op.node_def.callees()) <= functions.keys():
            loop = Loop(op, functions)
            if not _only_counts(loop):
                yield loop.condition.function


def _only_counts(loop: Loop) -> bool:
    """Whether constants and shapes alone decide when a loop ends, as they do in a recurrent layer."""
    deciding = loop.deciding_ops(_value_sources)
    starts = [loop.op.flat[loop.positions[id(op)]] for op in deciding if id(op) in loop.positions]
    others = [op for op in deciding if id(op) not in loop.positions]
    if any(map(_brings_values, (*others, *reachable([t.op for t in starts], _value_sources)))):
        return False
    # Sizes are generated too, and on a small one `i += size // 4` never advances.
    ops = (*postorder(starts), *loop.condition.ops, *loop.step.ops)
    return not any(op.type in ShapeReader.types for op in ops) or _has_a_limit(loop)


def _has_a_limit(loop: Loop) -> bool:
    """Whether a loop ends once a variable that grows by a constant reaches a value that stays the same."""
    tests = [behind_identities(cast(Tensor, loop.condition.results[0])).op]
    for test in tests:
        if test.type == "LogicalAnd":
            tests += [behind_identities(t).op for t in test.flat]
        elif test.type in ("Less", "LessEqual") and test.flat[0].dtype.is_integer:
            counter, limit = behind_identities(test.flat[0]).op, postorder([test.flat[1]])
            is_fixed = all(loop.increment(op) == 0 for op in limit if id(op) in loop.positions)
            if is_fixed and id(counter) in loop.positions and loop.increment(counter) > 0:
                return True
    return False


def _value_sources(op: Op) -> list[Op]:
    return [] if op.type in ShapeReader.types else producers(op)


def _brings_values(op: Op) -> bool:
    """Whether an op is an input, a read or a call, whose result the graph does not fix."""
    schema = op.op_def.schema
    return not schema.pure or schema.may_call
