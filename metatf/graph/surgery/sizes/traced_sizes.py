"""Decides whether a graph may have other sizes than it was traced for, after `set_shapes` or `substitute`.

Each op that meets a changed axis must be one that `resized_ops` knows to be safe, and each plain number one
that `plain_numbers` knows from a layer. Even then a constant is refused if it looks like the size, or meets a
sum over a changed axis.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

import tensorflow as tf

from metatf.errors import TargetError
from metatf.graph.program.body import Body, Editor
from metatf.graph.program.calls import CALLERS, arguments_of
from metatf.graph.program.dataflow import Consumers, consumers_in, downstream
from metatf.graph.program.plain_numbers import (
    RESIDUAL_SCALES,
    is_among,
    is_input,
    magnitude_of,
    plain_numbers,
)
from metatf.graph.program.size_history import SizeHistory
from metatf.graph.program.tensors import is_numeric, may_have_one_shape, shape_of
from metatf.graph.program.workarounds.barriers import barrier_ending_in
from metatf.graph.surgery.sizes.resized_ops import size_dependence
from metatf.graph.surgery.sizes.size_changes import Resized, ResizedOp
from metatf.meta.convert.building import describe
from metatf.meta.facts import dims_of, elements_of, fill_of, sizes_of
from metatf.meta.terms import Op, Tensor, behind_identities, loops, postorder
from metatf.ops import traits
from metatf.ops.families import BiasAdd, Contraction, Elementwise, Gather, Reduction, Slice, Softmax

_MADE_OF_A_SHAPE = re.compile(r"(?:.*/)?(Shape|Size|shape_as_tensor|zeros_like|ones_like)(?:_\d+)*")
_VECTORIZED = re.compile(r"(?:.*/)?(?:loop_body|pfor)(?:_\d+)?/.*")
_RANK = re.compile(r"(?:.*/)?Rank(?:_\d+)*")
_OF_ANY_RANK = Elementwise.types | Contraction.where(is_batched=True) | Softmax.types | BiasAdd.types
_PASS_ANY_RANK_ON = {*CALLERS, "IdentityN"}
_TOTALS, _AVERAGES = Reduction.where(totals=True), Reduction.where(totals=False)
_COUNTS_STEPS = ("While", "StatelessWhile", "TensorListReserve")
_LENGTHS = frozenset(["BroadcastTo", "Fill", "LinSpace", "OneHot", "Range", "Tile", "TopKV2"])
_SLOPES = (0, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3)

_COPIES = ("Cast", "Identity")
_INDEXING = Gather.types | Slice.types | {"ResourceGather"}


class SizeCheck:
    """Checks the bodies of one program, for one change of sizes."""

    def __init__(self, sources: Iterable[Resized], reaches_all: bool = True) -> None:
        self.reaches_all = reaches_all
        """Whether ops that do not depend on the sources are suspect too, as they are for a model's inputs."""
        self.sizes: set[int] = set()
        """The old sizes that Python may have read: of the changed inputs, and of what was reduced."""
        self.products: set[int] = set()
        self.steps: set[int] = set()
        """The lengths that loops run over, where those stay."""
        self.were_open = True
        """Whether tracing had each changed size open, so that Python made no number of it."""
        for source in sources:
            self._note(source)
            self.were_open &= source.changes.keys() <= {*SizeHistory.of(source.old.op).open_axes}
        self.given = frozenset(self.sizes)
        """The old sizes of the sources alone."""

    def _note(self, tensor: Resized) -> None:
        self.sizes |= {old for old, _ in tensor.changes.values() if isinstance(old, int)}
        self.products |= _products(tensor)

    def note_lists(self, op: Op) -> None:
        """Record the lengths of the lists that a loop is given. Call this before checking its functions."""
        lists = [each.op for each in op.flat if each.op.type == "TensorListFromTensor"]
        self.steps |= {size for each in lists for size in (dims_of(each.flat[0]) or ())[:1] if size}

    def is_shown_by(self, tensor: Tensor) -> bool:
        """Whether an old size is among a tensor's sizes or entries, or is its one value."""
        numbers = [*(dims_of(tensor) or ()), *(elements_of(tensor) or ()), magnitude_of(tensor)]
        return not self.sizes.isdisjoint(numbers)

    def problems(self, pairs: Iterable[tuple[Op, Op]]) -> Iterator[tuple[Op, str]]:
        """Each op that may rest on an old size, and how. `pairs` has each op of a body, before and after."""
        ops = list(itertools.starmap(ResizedOp, pairs))
        consumers, upstream = consumers_in(op.new for op in ops), postorder(op.new for op in ops)
        fed = downstream(upstream, filter(is_input, upstream))
        for op in ops:
            self.note_lists(op.new)
        barriers = {id(each) for op in ops for each in barrier_ending_in(op.new)}
        yield from _traced_constants(ops, barriers)
        for op in ops:
            if op.new.type in _AVERAGES and not op.passes_on(op.inputs[0]):
                self._note(op.inputs[0])
            is_exempt = op.new.type in CALLERS or id(op.new) in barriers
            reason = None if is_exempt else size_dependence(op, consumers, fed)
            if reason := reason or self._count_in(op) or self._size_in(op, consumers):
                yield op.new, reason
        suspected = [op for op in ops if self.reaches_all or op.new is not op.old or id(op.new) not in fed]
        yield from self._plain_numbers(suspected, ops)
        yield from ((op.new, reason) for op in suspected if (reason := self._folded_into(op)))
        yield from _scaled_totals(ops, fed)

    def _count_in(self, op: ResizedOp) -> str | None:
        """Why a length or an index of `op` is suspect: along any axis, it may be the changed axis's size."""
        kind, operands = op.new.type, op.inputs
        if kind in traits.RANDOM or kind.startswith("StatelessRandom"):
            operands, suspects = operands[:1], self.sizes  # even a 1: one draw would serve all the rows
        elif kind in _LENGTHS:
            suspects = self.sizes - {1}
        elif kind in _INDEXING and elements_of(op.old.flat[0]) is None:  # an index into a shape is an axis
            operands = operands[1:3] if kind in Slice.types else operands[1:2]
            suspects = {*self.sizes, *(size - 1 for size in self.sizes)} - {0, 1}
        else:
            return None
        counts = {number for each in operands for number in each.constants} & suspects
        return f"its constant {min(counts)} may come from the old size" if counts else None

    def _suspects(self, op: ResizedOp) -> list[float]:
        """The numbers that look like an old size, where `op` stands."""
        own = {old for each in op.inputs for old, _ in each.changes.values() if isinstance(old, int)}
        return [
            *self.products.union(*map(_products, op.inputs)),
            *(math.sqrt(size) for size in own if size > 1),
            *(number for size in self.sizes for number in _made_of(size)),
        ]

    def _plain_numbers(
        self, suspected: Sequence[ResizedOp], ops: Sequence[ResizedOp]
    ) -> Iterator[tuple[Op, str]]:
        by_old = {id(op.old): op for op in suspected}
        for number in plain_numbers(Body(kept=tuple(op.old for op in ops))):
            op = by_old.get(id(number.op))
            if op is None or number.value not in map(_fixed_fill, op.inputs):
                continue
            counts_steps = op.old.type == "Less" and number.dtype.is_integer and number.value in self.steps
            is_known = number.is_usual or counts_steps or self.were_open
            if not is_known or self._is_like_a_size(number.value, number.dtype, op):
                yield op.new, f"its constant {number.value:g} may come from the old size"

    def _is_like_a_size(self, number: float, dtype: tf.DType, op: ResizedOp) -> bool:
        if number == 0:
            return 1 in self.sizes
        if number == 1:
            counts_steps = dtype.is_integer and all(dims_of(each) == () for each in op.old.flat)
            return not (counts_steps or self.sizes.isdisjoint({1, 2}))
        if number < 1 and is_among(number, dtype, RESIDUAL_SCALES):  # compare only with the inputs' sizes
            return is_among(number, dtype, [each for size in self.given for each in _made_of(size)])
        return is_among(number, dtype, self._suspects(op))

    def _folded_into(self, op: ResizedOp) -> str | None:
        history = SizeHistory.of(op.old)
        like = [each for each in history.numbers if self._is_like_a_size(each, tf.float32, op)]
        loss = history.loss or (like and f"the number {like[0]:g}")
        return f"{loss}, which may rest on the old size, was folded away by a rewrite" if loss else None

    def _size_in(self, op: ResizedOp, consumers: Consumers) -> str | None:
        """Why a constant of `op` that is no plain number is suspect: a tensor of one value, or a shape."""
        kind = op.new.type
        if kind == "LeakyRelu" and round(op.new.node_def.attr["alpha"], 6) not in _SLOPES:
            return "its slope may come from the old size"
        if kind not in Elementwise.types and kind not in Contraction.types and kind not in CALLERS:
            return None
        fills = [_fixed_fill(each) for each in op.inputs]
        if kind != "Cast" and None not in fills and all(elements_of(each) for each in op.old.outputs):
            return None if consumers(op.new) or not {*fills} & self.sizes else "it gives the old size"
        for operand, number in zip(op.old.flat, fills, strict=True):
            if number in (None, 1) or (dims_of(operand) == () and not operand.dtype.is_integer):
                continue
            if is_among(number, operand.dtype, self._suspects(op)):
                return f"its constant {number:g} may come from the old size"
        return None


def _products(tensor: Resized) -> set[int]:
    """The counts of elements over any axes of a tensor that include a changed one."""
    changed = [old for old, _ in tensor.changes.values() if isinstance(old, int) and old > 1]
    others = list(tensor.kept_sizes.elements())
    return {mine * theirs for mine in _subproducts(changed) - {1} for theirs in _subproducts(others)}


def _subproducts(sizes: Sequence[int]) -> set[int]:
    products = {1}
    for size in sizes:
        products |= {each * size for each in products}
    return products


def _made_of(size: int) -> list[float]:
    """The numbers that formulas commonly make of a size."""
    if size <= 2:
        return [size, math.sqrt(size)] if size == 2 else []
    near = [size - 1, size + 1, size / (size - 1), size * (size - 1)]
    return [size, 2 * size, size / 2, size**2, math.sqrt(size), math.log(size), *near]


def _fixed_fill(tensor: Resized) -> float | None:
    """The magnitude of a real constant that has one value throughout, at both sizes."""
    if not is_numeric(tensor.old):
        return None
    before, after = fill_of(tensor.old), fill_of(tensor.new)
    return None if before is None or after is None or before != after else float(abs(before))


def _scaled_totals(ops: Sequence[ResizedOp], fed: Collection[int]) -> Iterator[tuple[Op, str]]:
    """The ops that combine a sum over a changed axis with a constant, which was chosen for the old size."""
    totals: set[int] = set()
    for op in ops:
        new = op.new
        summed = [tensor for tensor in new.flat if id(tensor.op) in totals]
        # Another op's small integer operands are axes.
        operands = [each for each in op.inputs if new.type in Elementwise.types or not each.constants]
        stored = [each for each in operands if id(each.new.op) not in fed]
        if summed and any(_fixed_fill(each) != 0 for each in stored if each.new.dtype != tf.resource):
            reason = "it combines a sum over a changed axis with a constant, which may come from the old size"
            yield new, reason
        elif new.type in CALLERS and any(id(tensor.op) in totals for tensor in arguments_of(new)):
            yield new, "it takes a sum over a changed axis, which it may divide by the old size"
        is_a_ratio = "Div" in new.type and id(new.flat[1].op) in fed
        if (summed and new.type not in CALLERS and not is_a_ratio) or _sums_a_changed_axis(op, fed):
            totals.add(id(new))


def _sums_a_changed_axis(op: ResizedOp, fed: Collection[int]) -> bool:
    if op.new.type not in _TOTALS | Contraction.types or all(map(op.passes_on, op.inputs)):
        return False
    # A product is no such sum if its weights were resized too, or come from a softmax, and so average.
    return op.new.type in _TOTALS or not any(
        (id(each.new.op) not in fed and each.changes)
        or behind_identities(each.new, _COPIES).op.type == "Softmax"
        for each in op.inputs
    )


def _traced_constants(ops: Sequence[ResizedOp], barriers: Collection[int]) -> Iterator[tuple[Op, str]]:
    """The ops that TensorFlow's tracing made from a fixed shape. Their names or uses show it."""
    outputs = [each for op in ops for each in op.outputs]
    shapes = {dims_of(each.old) for each in outputs if each.changes}
    unstacked = [op.inputs[0].changes for op in ops if op.new.type == "TensorListFromTensor"]
    lengths = {changes[0].old for changes in unstacked if 0 in changes}
    changes_rank = any(each.has_another_rank for each in outputs)
    for op in ops:
        new, name = op.new, str(op.new.name)
        takes_any_rank = new.type in _OF_ANY_RANK or new.type in _PASS_ANY_RANK_ON or id(new) in barriers
        if not takes_any_rank and any(each.has_another_rank for each in op.inputs):
            yield new, "its axes were chosen for the old rank"
        elif changes_rank and new.type == "Const" and _RANK.fullmatch(name):
            yield new, "tracing made that constant from the old rank"
        elif _VECTORIZED.fullmatch(name) and any(0 in each.changes for each in op.inputs):
            yield new, "it was vectorized for the old size"
        elif new.type == "Const" and any(_is_made_of(new, dims) for dims in shapes if dims is not None):
            yield new, "tracing made that constant from the old shape"
        elif new.type in _COUNTS_STEPS:
            scalars = {number for each in op.inputs if sizes_of(each.old) == () for number in each.constants}
            if counts := lengths & scalars:
                yield new, f"the loop was traced for {counts.pop()} steps"


def _is_made_of(constant: Op, dims: tuple[int | None, ...]) -> bool:
    named = _MADE_OF_A_SHAPE.fullmatch(str(constant.name))
    sizes = [size for size in dims if size is not None]
    if named is None or len(sizes) < len(dims):
        return False
    if named[1].endswith("_like"):
        return dims_of(constant.output(0)) == dims
    return constant.node_def.attr["value"].tolist() == (math.prod(sizes) if named[1] == "Size" else sizes)


def check_resized_replacements(body: Body, editor: Editor, replaced: Iterable[Tensor]) -> None:
    """Refuse to give the `replaced` tensors other sizes, unless the rest of `body` shows that to be safe."""
    sources = list(filter(_is_resized, (Resized(old, editor.tensor(old)) for old in replaced)))
    if not sources:
        return
    staying = set(map(id, postorder(map(editor.value, body.outputs))))
    kept = [op for op in loops.without_markers(body.ops) if id(op) not in editor.replaced]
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
