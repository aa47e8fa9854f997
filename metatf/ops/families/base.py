"""`Family`: the questions that every layer may ask of an op, and how an op type gets its answers."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import tensorflow as tf

from metatf import _tf
from metatf.errors import MetaTFError, TermError
from metatf.ops.examples import Draft
from metatf.ops.facts import Elements, Facts
from metatf.ops.families.operands import count, decoded, known, none_if_undecided, ranked, require
from metatf.ops.families.registry import FAMILIES, OpTypes, forget_members
from metatf.ops.library import suggestion
from metatf.ops.sizes import Shape, Undecided, Unranked, shape_from

Axes: TypeAlias = list[int | None]
"""An axis of each operand, or `None` where the whole operand bears on every index of the result's axis."""

_QUESTIONS = ("shape", "flops", "axis_map")
_KINDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(_QUESTIONS, (Callable, "a method")),
    "example": (classmethod | staticmethod, "a classmethod, since it is called before the op exists"),
    "flops_per_element": (int | float | None, "a number"),
    "linear_in": (tuple, "a tuple of positions"),
}
"""What a subclass may override these with. A mistake in one would otherwise only leave ops unanswered."""

_MISSPELT = 0.87
"""A name that is this like one of `_KINDS` differs from it by about one letter."""

_cpu_kernels = functools.cache(_tf.cpu_kernels)


class Family:
    """Ops that are decoded alike. The class states what holds of their types, and an instance is one op.

    A subclass overrides what it knows: `shape`, `flops`, `axis_map`, `example` and the class attributes.
    Each default claims nothing. `class Cross(Family, ops="Cross")` defines a family and registers its ops.

    Attributes:
        type: The op's type.
        attr: Its attrs.
        inputs: The `Facts` of its operands, with lists spliced in.
        outputs: The `Facts` of its results. They are not yet there when `shape` is called.
    """

    types: ClassVar[OpTypes]
    """The op types of this family and of its subclasses."""
    arity: ClassVar[int | None] = None
    """The number of operands, from TensorFlow's registry; `None` for an op that takes a list."""
    data: ClassVar[slice] = slice(1)
    """The operands that hold the elements that it works on. The others are settings, such as axes."""
    flops_per_element: ClassVar[float | None] = None
    """The operations for each element of the result: 0 for an op that only moves, makes or converts data."""
    linear_in: ClassVar[tuple[int, ...]] = ()
    """Each operand in which it is linear while the others are held fixed."""
    moves_elements: ClassVar[bool] = False
    """Whether each element of the result is a copy of one in the `data` operands, or zero."""
    keeps_order: ClassVar[bool] = False
    """Whether the result is the first operand's elements, in their order."""
    keeps_fill: ClassVar[bool] = False
    """Whether the result repeats one scalar if the `data` operand does."""
    fills_with: ClassVar[int | None] = None
    """The number that every element of the result is."""
    reads_only_shapes: ClassVar[bool] = False
    """Whether the values of its operands have no bearing on the result."""
    never_negative: ClassVar[bool] = False
    """Whether no floating-point element of the result is below zero."""
    needs_positive: ClassVar[bool] = False
    """Whether a negative element in an operand may give `nan`."""
    symbol: ClassVar[str | None] = None
    """The Python operator that writes it."""
    is_computable: ClassVar[bool] = False
    """Whether it may be run to fold constants. Its cost must follow from its shapes."""
    allocates: ClassVar[bool] = False
    """Whether its result is sure to have memory that nothing else uses."""
    max_rank: ClassVar[int | None] = 5
    """The most axes that its CPU kernel is known to take; `None` if it takes any tensor of any dtype."""
    fails_on_empty: ClassVar[bool] = False
    """Whether a kernel raises on an operand without elements, or gives its result the wrong shape."""
    runs_channels_first: ClassVar[bool] = False
    """Whether its CPU kernel takes a channels-first `data_format`."""

    def __init__(
        self, op_type: str, attr: Mapping[str, Any], inputs: Sequence[Facts], outputs: Sequence[Facts]
    ) -> None:
        self.type, self.attr, self.inputs, self.outputs = op_type, attr, inputs, outputs

    # Registration

    def __init_subclass__(cls, ops: str | Iterable[str] | None = None) -> None:
        for name, (kind, description) in _KINDS.items():
            if not isinstance(inspect.getattr_static(cls, name), kind):
                raise TermError(f"{cls.__name__}.{name} must be {description}, not {getattr(cls, name)!r}.")
        for name in vars(cls).keys() - dir(cls.__mro__[1]):
            if meant := difflib.get_close_matches(name, _KINDS, n=1, cutoff=_MISSPELT):
                raise TermError(f"{cls.__name__}.{name} would never be asked. Did you mean {meant[0]!r}?")
        for name in vars(cls).keys() & _QUESTIONS:
            method = vars(cls)[name]
            if inspect.isfunction(method) and not str(method.__module__).startswith(f"{__package__}."):
                setattr(cls, name, _reporting_bugs(method, name))
        cls.types = cls.where()
        if ops is not None:
            cls.register(ops)

    @classmethod
    def register(cls, ops: str | Iterable[str], **properties: object) -> None:
        """Add op types to this family. `properties` override its attributes for these types alone.

        `ops` is a list of types, or one string of them with spaces between.
        """
        cls._check_properties(properties)
        op_defs = {op_type: _new_op_def(op_type) for op_type in _listed(ops)}
        stateful = [op_type for op_type, op_def in op_defs.items() if op_def.is_stateful]
        if stateful and properties.get("is_computable", cls.is_computable):
            raise TermError(
                f"{stateful[0]} is stateful, and the ops of {cls.__name__} are run to fold constants. "
                "Register it with is_computable=False."
            )
        for op_type, op_def in op_defs.items():
            takes_a_list = any(arg.number_attr or arg.type_list_attr for arg in op_def.input_arg)
            own = {"arity": None if takes_a_list else len(op_def.input_arg), "__module__": cls.__module__}
            FAMILIES[op_type] = type(cls.__name__, (cls,), own | properties)
        forget_members()

    @classmethod
    def unregister(cls, ops: str | Iterable[str]) -> None:
        """Take op types out of this family, so that nothing is known of them, or another may have them."""
        op_types = _listed(ops)
        if missing := [op_type for op_type in op_types if op_type not in cls.types]:
            raise TermError(f"{missing[0]} is not registered in {cls.__name__}, so it cannot be taken out.")
        for op_type in set(op_types):
            del FAMILIES[op_type]
        forget_members()

    @classmethod
    def _check_properties(cls, properties: Iterable[str]) -> None:
        for name in properties:
            if not hasattr(cls, name):
                raise TermError(f"{cls.__name__} has no property {name!r}.{suggestion(name, dir(cls))}")

    @classmethod
    def where(cls, **properties: object) -> OpTypes:
        """The op types of this family whose class attributes have these values."""
        cls._check_properties(properties)

        def has_them(family: type) -> bool:
            return issubclass(family, cls) and all(getattr(family, k) == v for k, v in properties.items())

        return OpTypes(lambda: (op_type for op_type, family in FAMILIES.items() if has_them(family)))

    @staticmethod
    def of(op_type: str) -> type[Family]:
        """The class that decodes an op type; `Family` itself if the type is in none."""
        return FAMILIES.get(op_type, Family)

    # What a subclass overrides

    def shape(self) -> Shape | list[Shape] | None:
        """The sizes of the result as a tuple, or a list of those for several results.

        `None` or `Undecided` leaves the case to TensorFlow's inference, which also words any error.
        """
        return None

    def entries(self) -> list[Elements] | None:
        """The entries of each result, which is a short integer scalar or vector, as a shape is."""
        return None

    def flops(self) -> float | None:
        """The arithmetic operations that it does. All sizes of `inputs` and `outputs` are numbers here.

        A multiply-add counts as 2. Any function of one element counts as 1, and so does a comparison.
        """
        return self.flops_per_element and self.flops_per_element * count(self.outputs[0])

    def axis_map(self, axis: int) -> Axes | None:
        """The axis of each operand that runs along `axis` of the result; `None` if the op mixes that axis.

        To pick some indices along those axes, and then run the op, must be to pick them from its result.
        All ranks are known here. Operands at the end that have no such axis may be left out.
        """
        return None

    @classmethod
    def example(cls, draft: Draft) -> None:
        """Choose operands and attrs that suit the op, for `check_rule`. What it skips gets a plain choice."""
        draft.guess_operands()

    @property
    def signs(self) -> tuple[int, ...] | None:
        """1 or -1 for each operand, if the op adds and subtracts them, broadcast as in NumPy."""
        return None

    @property
    def is_elementwise(self) -> bool:
        """Whether it applies one function to each element of its operands, broadcast as in NumPy."""
        return False

    @property
    def rank_limit(self) -> int | None:
        """`max_rank`, for these operands."""
        return self.max_rank

    # What follows from the above

    def facts(self, dtypes: Sequence[tf.DType | None]) -> Sequence[Facts]:
        """The facts of the results, which have these dtypes. It may raise any of `UNDECIDED`."""
        shapes = self.shape()
        if shapes is None:
            raise Undecided
        if isinstance(shapes, list):
            require(len(shapes) == len(dtypes))
            self.outputs = outputs = list(map(Facts, dtypes, map(shape_from, shapes)))
        else:
            (dtype,) = dtypes
            self.outputs = outputs = [Facts(dtype, shape_from(shapes))]
        if outputs and outputs[0].length is not None and all(it.length is not None for it in outputs):
            try:
                for facts, entries in zip(outputs, known(self.entries()), strict=True):
                    facts.set_entries(entries)
            except Undecided:
                pass
        return outputs

    @none_if_undecided
    def operand_axes(self, axis: int) -> Axes:
        """`axis_map`, checked against the sizes. An operand that is broadcast along the axis gets `None`."""
        length, operands = ranked(self.outputs[0])[axis], list(map(ranked, self.inputs))
        axes = list(known(self.axis_map(axis % len(ranked(self.outputs[0])))))
        axes += [None] * (len(operands) - len(axes))
        for position, (own, sizes) in enumerate(zip(axes, operands, strict=True)):
            if own is not None:
                # Any other open size is undecided, since it may or may not turn out to be 1.
                require(sizes[own] in (length, 1))
                axes[position] = own % len(sizes) if sizes[own] == length else None
        return axes

    @property
    def data_inputs(self) -> range:
        """The positions of the `data` operands."""
        return range(len(self.inputs))[self.data]

    @decoded
    def channels_first(self) -> bool:
        """Whether its `data_format` has the channels on axis 1. An op without that attr has them last."""
        return self.attr.get("data_format", "").startswith(("NC", "CHANNELS_FIRST"))

    @property
    def has_cpu_kernel(self) -> bool:
        """Whether TensorFlow can run it on the CPU without XLA, as far as that is known."""
        if self.channels_first and not self.runs_channels_first:
            return False
        attr = self.attr
        return any(
            all(attr[key] in allowed for key, allowed in kernel.items() if not isinstance(attr[key], tuple))
            for kernel in _cpu_kernels(self.type)
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.type}>"


Family.types = Family.where()


class Variant(Family):
    """An op that has the shapes, FLOPs and operands of the op type `like`, but computes something else."""

    like: ClassVar[str] = ""

    def shape(self) -> Shape | list[Shape] | None:
        return decode(self.like, self.attr, self.inputs[:2]).shape()

    def flops(self) -> float | None:
        return decode(self.like, self.attr, self.inputs[:2], self.outputs).flops()

    @classmethod
    def example(cls, draft: Draft) -> None:
        Family.of(cls.like).example(draft)


def decode(
    op_type: str, attr: Mapping[str, Any], inputs: Sequence[Facts] = (), outputs: Sequence[Facts] = ()
) -> Family:
    """An op, as its family reads it. For a term, use `family_of`."""
    return FAMILIES.get(op_type, Family)(op_type, attr, inputs, outputs)


@none_if_undecided
def op_flops(
    op_type: str,
    attr: Mapping[str, Any],
    inputs: Sequence[tuple[int, ...] | None],
    outputs: Sequence[tuple[int, ...] | None],
) -> int | None:
    """The operations of one op on tensors of these shapes; `None` without a formula, or a shape it needs."""
    operands, results = (
        [Facts(None, Unranked() if shape is None else shape) for shape in side] for side in (inputs, outputs)
    )
    return round(known(decode(op_type, attr, operands, results).flops()))


def _reporting_bugs(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A user's method, whose `TypeError` or `KeyError` counts as no answer only at an unknown rank."""

    @functools.wraps(method)
    def checked(op: Family, *args: object) -> object:
        try:
            return method(op, *args)
        except (TypeError, KeyError) as error:
            if any(facts.sizes is None for facts in (*op.inputs, *op.outputs)):
                raise
            raise MetaTFError(
                f"{type(op).__name__}.{name} raised {error!r} for a {op.type} of the shapes "
                f"{[facts.dims for facts in op.inputs]}. Have it return None where it has no answer."
            ) from error

    return checked


def _listed(ops: str | Iterable[str]) -> list[str]:
    listed = ops.split() if isinstance(ops, str) else list(ops) if isinstance(ops, Iterable) else []
    if not listed or not all(isinstance(op_type, str) for op_type in listed):
        raise TermError(f"A family's ops are given by their types, as in 'Sinh Cosh', not as {ops!r}.")
    return listed


def _new_op_def(op_type: str) -> Any:
    """The definition of an op type that no family has yet."""
    if op_type in FAMILIES:
        name = FAMILIES[op_type].__name__
        raise TermError(f"{op_type} is registered in {name}. Call Family.unregister({op_type!r}) first.")
    op_def = _tf.registered_op_def(op_type)
    if op_def is None:
        hint = suggestion(op_type, dir(tf.raw_ops)) or " Load a custom op's library before you register it."
        raise TermError(f"TensorFlow has no op named {op_type!r}.{hint}")
    return op_def
