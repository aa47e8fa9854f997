"""Ops that apply one function to each element of their operands."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import ClassVar

import tensorflow as tf

from metatf.ops import shape_arithmetic
from metatf.ops.examples import Draft
from metatf.ops.facts import Elements, Facts, Rejected
from metatf.ops.families.base import Axes, Family
from metatf.ops.families.operands import count, entries, known, ranked, require
from metatf.ops.sizes import Shape, Size, Undecided, agreed_shape, broadcast, shape_from, static_dims


class Elementwise(Family):
    """Ops that apply one function to each element of their operands, which broadcast as in NumPy."""

    data = slice(None)
    flops_per_element = 1
    is_computable = allocates = True
    max_rank: ClassVar[int | None] = 8
    max_broadcast_rank: ClassVar[int] = 5
    """The most axes over which a kernel broadcasts. Neighbouring axes that broadcast alike count as one."""
    broadcasts: ClassVar[bool] = True
    """Whether any shapes that broadcast will do. Otherwise the operands have one shape, or are scalars."""
    is_total: ClassVar[bool] = False
    """Whether its value and gradient are finite everywhere, so that it may run on unwanted elements."""
    has_pole: ClassVar[bool] = False
    """Whether its value or slope is not finite at some round number, such as 0 or 1."""
    is_associative: ClassVar[bool] = False
    """Whether `f(f(a, b), c)` is `f(a, f(b, c))`, but for rounding."""
    adds: ClassVar[bool] = False
    """Whether it is the sum of its operands."""
    compares: ClassVar[bool] = False
    """Whether it tests its operands for equality or order."""
    clips: ClassVar[bool] = False
    """Whether it gives the larger or smaller operand. At a tie, the whole gradient goes to the first."""
    rounds: ClassVar[bool] = False
    """Whether it rounds to a whole number."""
    on_sizes: ClassVar[Callable[[Size, Size], Size | None] | None] = None
    """The op as a function of two entries of shapes, if open sizes are followed through it."""

    def shape(self) -> Shape:
        shapes = [facts.shape for facts in self.inputs]
        if len(shapes) > 2:  # two may clash, though the third has an unknown rank
            for pair in itertools.combinations(shapes, 2):
                broadcast(*pair)
        return functools.reduce(broadcast, shapes)

    def entries(self) -> list[Elements]:
        function = known(type(self).on_sizes)
        first, second = (entries(operand, None) for operand in self.inputs)
        if len(first) == 1:
            first *= len(second)
        elif len(second) == 1:
            second *= len(first)
        pairs = zip(first, second, strict=True)
        return [tuple(None if a is None or b is None else function(a, b) for a, b in pairs)]

    def axis_map(self, axis: int) -> Axes | None:
        behind = len(ranked(self.outputs[0])) - axis
        ranks = [len(ranked(operand)) for operand in self.inputs]
        return [rank - behind if rank >= behind else None for rank in ranks]

    @property
    def is_elementwise(self) -> bool:
        return True

    @property
    def rank_limit(self) -> int | None:
        is_aligned = all(operand.shape in ((), self.outputs[0].shape) for operand in self.inputs)
        return self.max_rank if is_aligned or self.arity == 1 else self.max_broadcast_rank

    @property
    def has_cpu_kernel(self) -> bool:
        shapes = {operand.dims for operand in self.inputs if operand.dims}
        is_too_deep = self.broadcasts and len(shapes) > 1 and max(map(len, shapes)) > self.max_broadcast_rank
        return not is_too_deep and super().has_cpu_kernel

    @classmethod
    def example(cls, draft: Draft) -> None:
        if not cls.broadcasts:
            return draft.guess_operands()
        shapes: list[tuple[int, ...]] = []
        for position in sorted(range(len(draft.schema.inputs)), key=draft.freedom):
            shape = draft.choices.broadcast_partner(shapes) if shapes else None
            draft.operand(position, shape, style=draft.want.style)
            shapes.append(draft.dims(position))


Elementwise.register(
    """Acos Acosh Asin Asinh Atan ComplexAbs Cosh Elu Erfc Expm1 Invert IsFinite IsInf IsNan LeakyRelu
    LogicalNot Ndtri Selu Sign Sinh Square Tan"""
)
Elementwise.register("Atan2 Atanh Digamma Erfinv Inv Lgamma Log1p Reciprocal Xdivy Xlogy", has_pole=True)
Elementwise.register("Cos Erf Sin Softsign Tanh", is_total=True)
Elementwise.register("Abs Relu Relu6 Sigmoid Softplus", is_total=True, never_negative=True)
Elementwise.register("Exp SquaredDifference", never_negative=True)
Elementwise.register("Rsqrt Sqrt", never_negative=True, needs_positive=True, has_pole=True)
Elementwise.register("Log", needs_positive=True, has_pole=True)
Elementwise.register("Ceil Floor Rint Round", rounds=True)
Elementwise.register("Complex Conj Imag Real", flops_per_element=0)
Elementwise.register("ZerosLike", flops_per_element=0, reads_only_shapes=True, fills_with=0)
Elementwise.register("OnesLike", flops_per_element=0, reads_only_shapes=True, fills_with=1)
Elementwise.register("Neg", signs=(-1,))
Elementwise.register(
    "Add AddV2", symbol="+", signs=(1, 1), adds=True, is_associative=True, on_sizes=shape_arithmetic.add
)
Elementwise.register("Sub", symbol="-", signs=(1, -1), on_sizes=shape_arithmetic.subtract)
Elementwise.register(
    "Mul", symbol="*", linear_in=(0, 1), is_associative=True, on_sizes=shape_arithmetic.multiply
)
Elementwise.register("RealDiv", symbol="/", linear_in=(0,), has_pole=True)
Elementwise.register("Div", linear_in=(0,), has_pole=True)
Elementwise.register("DivNoNan", linear_in=(0,))
Elementwise.register("Pow", symbol="**", needs_positive=True, has_pole=True)
Elementwise.register("FloorDiv", on_sizes=shape_arithmetic.divide)
Elementwise.register("FloorMod", on_sizes=shape_arithmetic.remainder)
Elementwise.register("Maximum", clips=True, is_associative=True, on_sizes=shape_arithmetic.maximum)
Elementwise.register("Minimum", clips=True, is_associative=True, on_sizes=shape_arithmetic.minimum)
Elementwise.register("BitwiseAnd BitwiseOr BitwiseXor LogicalAnd LogicalOr", is_associative=True)
Elementwise.register("LeftShift Mod MulNoNan RightShift TruncateDiv TruncateMod Xlog1py")
Elementwise.register("Greater GreaterEqual Less LessEqual", compares=True)
Elementwise.register("SelectV2", flops_per_element=0, moves_elements=True, data=slice(1, 3))


class Equality(Elementwise, ops="Equal NotEqual"):
    """Without `incompatible_shape_error`, as `==` writes it, shapes that do not broadcast give a scalar."""

    compares = True

    def shape(self) -> Shape:
        require(self.is_elementwise)
        return super().shape()

    @property
    def is_elementwise(self) -> bool:
        a, b = self.inputs
        if self.attr["incompatible_shape_error"] or a.shape == b.shape or () in (a.shape, b.shape):
            return True
        if a.sizes is None or b.sizes is None:
            return False
        return all(m == n or 1 in (m, n) for m, n in zip(a.sizes[::-1], b.sizes[::-1], strict=False))


class AddN(Elementwise, ops="AddN"):
    adds = True
    broadcasts = allocates = False

    def shape(self) -> Shape:
        return functools.reduce(agreed_shape, [operand.shape for operand in self.inputs])

    def flops(self) -> int:
        return (len(self.inputs) - 1) * count(self.outputs[0])

    @property
    def signs(self) -> tuple[int, ...]:
        return (1,) * len(self.inputs)


class Clip(Elementwise, ops="ClipByValue"):
    flops_per_element = 2
    clips = True
    broadcasts = False

    def shape(self) -> Shape:
        return self.inputs[0].shape


class Cast(Elementwise, ops="Cast"):
    flops_per_element = 0
    allocates = False

    def entries(self) -> list[Elements]:
        return [entries(self.inputs[0], None)]

    @classmethod
    def example(cls, draft: Draft) -> None:
        choices, random = draft.choices, draft.random
        draft.attr("DstT", draft.want.dtype, draft.want.dtype, random.choice(choices.dtypes))
        draft.operand(0, dtype=random.choice([choices.dtype, random.choice(choices.dtypes)]))


class Copy(Elementwise, ops="PreventGradient Snapshot StopGradient"):
    """Ops that give their operand as it is."""

    flops_per_element = 0
    moves_elements = keeps_order = True
    is_computable = allocates = False

    def facts(self, dtypes: Sequence[tf.DType | None]) -> Sequence[Facts]:
        return self.inputs


Copy.register("Identity", max_rank=None)
Family.register("IdentityN", flops_per_element=0, facts=Copy.facts)


class CheckNumerics(Copy, ops="CheckNumerics"):
    """A copy that has to run on every element, so no value is followed through it, and no slice passes it."""

    facts = Family.facts
    axis_map = Family.axis_map


class EnsureShape(Family, ops="EnsureShape"):
    flops_per_element = 0
    moves_elements = keeps_order = True

    def facts(self, dtypes: Sequence[tf.DType | None]) -> Sequence[Facts]:
        (operand,), wanted = self.inputs, self.attr["shape"]
        try:
            shape = agreed_shape(operand.shape, shape_from(static_dims(wanted)))
        except Undecided:
            return Rejected.because(f"EnsureShape needs the shape {wanted}, not {operand.dims}")
        return [dataclasses.replace(operand, shape=shape)]


class Select(Family, ops="Select"):
    """The first `Select`, which does not broadcast, and lays a vector of conditions along the first axis."""

    data = slice(1, 3)
    flops_per_element = 0
    moves_elements = is_computable = True

    def shape(self) -> Shape:
        condition, a, b = self.inputs
        shape = agreed_shape(ranked(a), ranked(b))
        return agreed_shape(shape, condition.shape) if ranked(condition) else shape

    def axis_map(self, axis: int) -> Axes | None:
        return [axis] * 3 if self.is_elementwise else None

    @property
    def is_elementwise(self) -> bool:
        return all(operand.shape == self.outputs[0].shape for operand in self.inputs)

    @classmethod
    def example(cls, draft: Draft) -> None:
        shape, choice = draft.want.shape, draft.random.choice
        if draft.freedom(0) == 0:
            shape = draft.dims(0, choice([shape, shape[:1]]))
            shape = choice([shape, shape, shape * 2 if len(shape) == 1 else shape or draft.want.shape])
        for position in sorted((1, 2), key=draft.freedom):
            shape = draft.dims(position, shape)
        draft.operand(0, choice([shape, shape[:1], shape[:1], ()]))


UNARY = Elementwise.where(arity=1)
BROADCASTING = Elementwise.where(broadcasts=True) - UNARY
SUMS = Elementwise.where(adds=True)
