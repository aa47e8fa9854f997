"""Products of tensors that are summed over some indices: matrix products and `Einsum`."""

from __future__ import annotations

import functools
import math
import re
import string
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

from metatf.ops.examples import Draft
from metatf.ops.families.base import Axes, Family, Variant
from metatf.ops.families.operands import count, decoded, fixed, known, ranked, require
from metatf.ops.sizes import Size, Sizes, agreed, broadcast_size, broadcast_sizes

_SUBSCRIPT = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class Subscripts(NamedTuple):
    """An equation as `tf.einsum` takes it, split into its parts. Each may have an ellipsis."""

    operands: tuple[str, ...]
    result: str


class Labels(NamedTuple):
    """A label for each axis: a letter, or for an axis of an ellipsis its negative place from the end.

    Only the axes of an ellipsis broadcast.
    """

    operands: tuple[tuple[str | int, ...], ...]
    result: tuple[str | int, ...]


class Contraction(Family):
    """Products in index notation: `MatMul`, every `BatchMatMul`, and `Einsum`."""

    data = slice(None)
    linear_in = (0, 1)
    flags: ClassVar[tuple[str, ...]] = ()
    """For a matrix product, the attrs that transpose its first and its second operand."""
    is_batched: ClassVar[bool] = False
    """Whether it is a matrix product of any rank."""

    @decoded
    def transposed(self) -> tuple[bool, bool]:
        """Whether a matrix product transposes each operand. It is `None` for an `Einsum`."""
        first, second = self.flags
        return self.attr[first], self.attr[second]

    @decoded
    def subscripts(self) -> Subscripts:
        """The product's equation. It is known at any rank."""
        if not self.flags:
            return _parsed(self.attr["equation"])
        batch, (first, second) = "..." * self.is_batched, known(self.transposed)
        operands = batch + ("ji" if first else "ij"), batch + ("kj" if second else "jk")
        return Subscripts(operands, f"{batch}ik")

    @decoded
    def labels(self) -> Labels:
        """The equation with a label for each axis. It needs the operands' ranks."""
        return _expanded(known(self.subscripts), tuple([len(ranked(operand)) for operand in self.inputs]))

    @property
    def is_plain(self) -> bool:
        """Whether `labels` says all that it does: it neither conjugates nor changes a dtype."""
        dtype = self.outputs[0].dtype
        conjugates = self.is_batched and any(self.transposed or ()) and (dtype is None or dtype.is_complex)
        return not conjugates and all(operand.dtype == dtype for operand in self.inputs)

    def _label_sizes(self) -> dict[str | int, Size]:
        sizes: dict[str | int, Size] = {}
        for labels, operand in zip(known(self.labels).operands, self.inputs, strict=True):
            for label, size in zip(labels, ranked(operand), strict=True):
                join = broadcast_size if isinstance(label, int) else agreed
                sizes[label] = join(sizes.get(label, size), size)
        return sizes

    def shape(self) -> Sizes:
        sizes = self._label_sizes()
        return tuple([sizes[label] for label in known(self.labels).result])

    def flops(self) -> int:
        """TensorFlow first sums each operand over the indices that only it has, and then multiplies."""
        operands, result = known(self.labels)
        sizes: dict[str | int, int] = {}
        for labels, operand in zip(operands, self.inputs, strict=True):
            for label, size in zip(labels, fixed(operand), strict=True):
                sizes[label] = max(size, sizes.get(label, 0))
        summed = set(sizes) - set(result)
        contracted = summed.intersection(*operands) if len(operands) == 2 else set()
        sums = sum(
            math.prod(sizes[label] for label in set(labels))
            for labels in operands
            if summed.intersection(labels) - contracted
        )
        products = math.prod(sizes[label] for label in {*result, *contracted}) if len(operands) == 2 else 0
        return sums + products * (2 if contracted else 1)

    def axis_map(self, axis: int) -> Axes | None:
        operands, result = known(self.labels)
        label = result[axis]
        if any(labels.count(label) > 1 for labels in (result, *operands)):
            return None
        return [labels.index(label) if label in labels else None for labels in operands]

    @classmethod
    def example(cls, draft: Draft) -> None:
        equations = "ij,jk->ik", "ij,kj->ki", "bij,bjk->bik", "ij,ij->i", "i,j->ij", "ij,j->"
        equation = draft.attr("equation", *equations)
        sizes = {letter: draft.choices.size() for letter in sorted(set(equation)) if letter.isalpha()}
        shapes = [
            tuple(sizes.get(letter, 2) for letter in subscript.replace("...", "."))
            for subscript in _parsed(equation).operands
        ]
        draft.operands(0, shapes[0], lambda built: shapes[len(built) % len(shapes)])

    @staticmethod
    def einsum(
        mt: Any, operands: Sequence[Any], labels: Sequence[Sequence[Hashable]], result: Sequence[Hashable]
    ) -> Any:
        """The `Einsum` of terms, built by `mt`, whose axes have `labels`. None of them broadcasts."""
        distinct = dict.fromkeys(label for own in labels for label in own)
        letters = dict(zip(distinct, string.ascii_letters, strict=False))
        *inputs, output = ("".join(map(letters.__getitem__, own)) for own in (*labels, result))
        return mt.Einsum(list(operands), equation=f"{','.join(inputs)}->{output}")

    @staticmethod
    def matmul(mt: Any, a: Any, b: Any, transposed: Sequence[Any], is_batched: bool) -> Any:
        """The matrix product of two terms, built by `mt`. A batched one conjugates what it transposes."""
        if is_batched:
            return mt.BatchMatMulV2(a, b, adj_x=transposed[0], adj_y=transposed[1])
        return mt.MatMul(a, b, transpose_a=transposed[0], transpose_b=transposed[1])


@functools.lru_cache(maxsize=1024)
def _parsed(equation: str) -> Subscripts:
    inputs, result = equation.split("->")
    operands = tuple(inputs.split(","))
    require(len(operands) <= 2 and all(map(_SUBSCRIPT.fullmatch, (*operands, result))))
    return Subscripts(operands, result)


@functools.lru_cache(maxsize=1024)
def _expanded(subscripts: Subscripts, ranks: tuple[int, ...]) -> Labels:
    def labels(subscript: str, batch_rank: int) -> tuple[str | int, ...]:
        before, ellipsis, after = subscript.partition("...")
        require(batch_rank == 0 or (batch_rank > 0 and ellipsis))
        return (*before, *range(-batch_rank, 0), *after)

    pairs = zip(subscripts.operands, ranks, strict=True)
    batch_ranks = [rank - len(subscript.replace("...", "")) for subscript, rank in pairs]
    operands = tuple(map(labels, subscripts.operands, batch_ranks))
    result = labels(subscripts.result, max(batch_ranks))
    require(set(result) <= set().union(*operands))
    return Labels(operands, result)


class MatrixProduct(Contraction):
    """Products of matrices, or of batches of them."""

    symbol = "@"
    is_computable = allocates = True

    def shape(self) -> Sizes:
        """The shape that `Contraction.shape` gives, found several times as fast."""
        rank, (first, second) = None if self.is_batched else 2, self.flags
        left, right = ranked(self.inputs[0], rank), ranked(self.inputs[1], rank)
        rows, inner = left[:-3:-1] if self.attr[first] else left[-2:]
        other_inner, columns = right[:-3:-1] if self.attr[second] else right[-2:]
        agreed(inner, other_inner)
        return (*broadcast_sizes(left[:-2], right[:-2]), rows, columns)

    def flops(self) -> int:
        """The count that `Contraction.flops` gives, also where the second operand's rank is unknown."""
        return 2 * count(self.outputs[0]) * fixed(self.inputs[0])[-2 if known(self.transposed)[0] else -1]

    @classmethod
    def example(cls, draft: Draft) -> None:
        first, second = (-1 if draft.attr(flag, False, True) else 1 for flag in cls.flags)
        *batch, rows, columns = draft.shape(2, 4 if cls.is_batched else 2)
        inner, dtype = draft.choices.size(), draft.want.dtype
        if draft.freedom(1) < draft.freedom(0):
            dtype = draft.operand(1, (*batch, *(inner, columns)[::second]), dtype=dtype).dtype
            inner = draft.dims(1)[-2:][::second][0]
        dtype = draft.operand(0, (*batch, *(rows, inner)[::first]), dtype=dtype).dtype
        found = draft.dims(0)
        draft.attr("Tout", dtype)
        partner = draft.choices.broadcast_partner([found[:-2]]) if cls.is_batched else ()
        other_batch = draft.random.choice([found[:-2], found[:-2], (), partner])
        draft.operand(1, (*other_batch, *(found[-2:][::first][1], columns)[::second]), dtype=dtype)


MatrixProduct.register("MatMul", flags=("transpose_a", "transpose_b"))
MatrixProduct.register("BatchMatMulV2 BatchMatMulV3", flags=("adj_x", "adj_y"), is_batched=True)
# The first version does not broadcast its batch axes, which TensorFlow's inference checks.
MatrixProduct.register("BatchMatMul", flags=("adj_x", "adj_y"), is_batched=True, shape=Family.shape)
Contraction.register("Einsum")
Variant.register("SparseMatMul _FusedMatMul", like="MatMul")
