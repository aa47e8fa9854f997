"""Builds small random graphs that a pattern matches."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any, TypeVar, cast

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from metatf.errors import TermError
from metatf.meta import TFlowMetaNodeDef, TFlowMetaOp, TFlowMetaOpDef, mt, var
from metatf.meta.convert import as_tensor
from metatf.meta.facts import Rejected, shapes_of
from metatf.meta.terms import (
    Attr,
    Input,
    Op,
    Tensor,
    Term,
    constant,
    constant_value,
    is_form,
    is_var,
    op_of,
    type_problem,
    weak_attr,
    with_dtype,
)
from metatf.ops import HINT_ATTRS, Undecided, versions_of
from metatf.ops.examples import Choices, Draft, Partner, Shape, Unfit, Want, fixed_dims
from metatf.ops.families import Family
from metatf.rewriting.forms import AnyOf, Approx, Bind, Chain, Const, Form, OfType, ProductOf, Rest, SumOf
from metatf.running import changes_state, reaches_outside
from metatf.verification.values import draw_constant, draw_matrices

T = TypeVar("T")

_STAND_IN_OPS = {1: ("Neg", "Exp", "Relu", "Identity"), 2: ("AddV2", "Mul", "Sub", "Maximum")}


class Instantiation(Choices):
    """One attempt at an instance of a pattern."""

    def __init__(self, *choices: Any, **options: Any) -> None:
        super().__init__(*choices, **options)
        self.bound: dict[Hashable, Any] = {}
        """What each logic variable stands for: a tensor, a list of patterns, an attr or an op type."""
        self.shapes: dict[str, Shape] = {}
        """The shape of each placeholder, by name."""
        self._built: dict[int, tuple[Op, Op]] = {}

    def outputs(self, patterns: Sequence[Term], operand_types: Set[str] = frozenset()) -> list[Tensor]:
        """A tensor for each pattern. Raises `Unfit` if this attempt fails.

        A pattern that only names op types, as that of `@rule` may, gives an op of one of them. Most often,
        some of its operands then come from ops of `operand_types`.
        """
        want = Want(self.dtype, self.shape())
        patterns = [self._op_of(it.types, operand_types) if type(it) is OfType else it for it in patterns]
        try:
            return [with_dtype(self.tensor(pattern, want), self.dtype) for pattern in patterns]
        except TermError as error:
            raise Unfit(str(error)) from error

    def _op_of(self, types: Set[str], operand_types: Set[str] = frozenset()) -> Op:
        """The pattern for any op of one of `types`."""
        op_types = sorted(
            op_type for op_type in types if op_type in Family.types or op_type in vars(tf.raw_ops)
        )
        if not op_types:
            raise Unfit("the rule is for no op type that TensorFlow lists")
        op_def, inputs = TFlowMetaOpDef(self.random.choice(op_types)), var()
        if operand_types:
            holds_data = range(len(op_def.schema.inputs))[Family.of(op_def.name).data]
            self.bound[inputs] = tuple(
                self._op_of(operand_types)
                if position in holds_data and not arg.is_list and self.random.random() < 0.7
                else var()
                for position, arg in enumerate(op_def.schema.inputs)
            )
        return TFlowMetaOp(op_def, var(), inputs)

    def tensor(self, pattern: Term, want: Want) -> Tensor:
        if type(pattern) is Op and not pattern.outputs:
            raise Unfit(f"{pattern.type} gives no value to compare")
        pattern = pattern.outputs[0] if type(pattern) is Op else as_tensor(pattern)
        if is_form(pattern):
            return self._form(pattern, want)
        if is_var(pattern) or is_var(pattern.op):
            return self._leaf(pattern, want, self.largest_rank > 0 and self.random.random() < 0.15)
        if pattern.ground:
            return with_dtype(pattern, want.dtype)
        if pattern.op.type == "Const":
            return self._leaf(pattern, want, is_constant=True)
        if id(pattern.op) not in self._built:
            self._built[id(pattern.op)] = pattern.op, _PatternDraft(self, pattern.op, want).build()
        index = 0 if is_var(pattern.value_index) else pattern.value_index
        return self._built[id(pattern.op)][1].output(index)

    def tensors(self, patterns: Input, want: Want, like: Partner) -> list[Tensor]:
        """The tensors of a list, a sum or a product."""
        parts: list[Term] = []
        if not isinstance(patterns, tuple):
            patterns = self.bound.setdefault(patterns, (var(), var()))
        for pattern in patterns:
            if type(pattern) is Rest:
                extra = tuple(var() for _ in range(self.random.choice([0, 1, 1, 2])))
                parts += self.bound.setdefault(pattern.variable, extra)
            else:
                parts.append(pattern)
        built: dict[int, Tensor] = {}
        for position in sorted(range(len(parts)), key=lambda position: self.freedom(parts[position])):
            built[position] = tensor = self.tensor(parts[position], want)
            if not weak_attr(tensor):
                shapes = [fixed_dims(t) for t in built.values() if not weak_attr(t)]
                want = Want(tensor.dtype, like(shapes), style=want.style)
        return [built[position] for position in range(len(parts))]

    def freedom(self, pattern: Term) -> int:
        """How freely a pattern's shape can be chosen. The least free are built first."""
        if is_form(pattern):
            return {Const: 2, Approx: 3}.get(type(pattern), 0)
        if is_var(pattern):
            return int(pattern not in self.bound)
        return 3 if weak_attr(as_tensor(pattern)) and as_tensor(pattern).ground else 0

    def _form(self, form: Form, want: Want) -> Tensor:
        if type(form) is AnyOf:
            return self.tensor(self.random.choice(form.options), want)
        if type(form) is Bind:
            if form.variable not in self.bound:
                self.bound[form.variable] = self.tensor(form.pattern, want)
            return self.bound[form.variable]
        if type(form) is Const:
            return self._leaf(form.variable, want, is_constant=True)
        if type(form) is Approx:
            return self.tensor(form.value, want)
        if type(form) is SumOf or type(form) is ProductOf:
            return self._chain(form, want)
        raise Unfit(
            f"the pattern {form.kind} suggests none, as it stands for many different graphs. "
            "Give those that you mean, as in examples=[(layer_function, tf.TensorSpec([2, 4]))]"
        )

    def _chain(self, form: Chain, want: Want) -> Tensor:
        terms = self.tensors(form.terms, want, self.broadcast_partner)
        if len(terms) < 2:
            raise Unfit(f"{form.kind} needs two operands")
        self.random.shuffle(terms)
        while len(terms) > 1:
            at = self.random.randrange(len(terms) - 1)
            terms[at : at + 2] = [type(form).join(*terms[at : at + 2])]
            _check(terms[at].op)
        return terms[0]

    def _leaf(self, key: Term, want: Want, is_constant: bool) -> Tensor:
        if key in self.bound:
            if type(self.bound[key]) is not Tensor:
                raise Unfit(f"{key} stands both for a tensor and for something else")
            return self.bound[key]
        dtype = want.dtype
        if not (dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype in (tf.bool, tf.string)):
            raise Unfit(f"no {dtype.name} can be generated")
        if want.value is not None:
            leaf = constant(np.asarray(want.value, dtype.as_numpy_dtype))
        elif dtype != tf.string and (is_constant or want.style):
            style = want.style or self.random.choice(self.styles)
            draw = draw_matrices if want.is_invertible else draw_constant
            leaf = constant(draw(dtype, want.shape, style, self.rng))
        else:
            name = str(getattr(key, "token", "_"))
            if not (name.isascii() and name.isidentifier()) or name[0] == "_" or name in self.shapes:
                name = f"input_{len(self.shapes)}"
            leaf, self.shapes[name] = mt.placeholder(dtype, want.shape, name=name), want.shape
        self.bound[key] = leaf
        return leaf

    def attr_value(self, written: Attr, proposal: Attr) -> Attr:
        """An attr value that matches the pattern `written`. Where the pattern is open, it is `proposal`."""
        if type(written) is AnyOf:
            return self.attr_value(self.random.choice(written.options), proposal)
        if type(written) is Bind:
            return self.bound.setdefault(written.variable, self.attr_value(written.pattern, proposal))
        if is_var(written):
            return self.bound.setdefault(written, proposal)
        if isinstance(written, tuple):
            if not (isinstance(proposal, list | tuple) and len(proposal) == len(written)):
                proposal = (1,) * len(written)
            return list(map(self.attr_value, written, proposal))
        return written if getattr(written, "ground", True) else proposal


class _PatternDraft(Draft):
    """The draft of one op of a pattern. What its family's `example` skips gets a plain choice."""

    def __init__(self, instance: Instantiation, pattern: Op, want: Want) -> None:
        self.instance, self._pattern = instance, pattern
        op_type = pattern.type
        if not isinstance(op_type, str):
            choices = _STAND_IN_OPS.get(len(pattern.flat), _STAND_IN_OPS[2])
            op_type = instance.bound.setdefault(pattern.op_def, instance.random.choice(choices))
        attr = pattern.node_def if is_var(pattern.node_def) else pattern.node_def.attr
        self._rest = attr if is_var(attr) else attr.rest
        self._written = {} if is_var(attr) else {key: attr[key] for key in attr.given if key not in attr.free}
        version = TFlowMetaOpDef(instance.random.choice(sorted(versions_of(op_type))))
        differs = instance.random.random() < 0.3 and self._written.keys() <= version.schema.attrs.keys()
        self._op_def = version if differs else TFlowMetaOpDef(op_type)
        super().__init__(self._op_def.schema, instance, want)
        if not self.schema.known or self.schema.may_call or reaches_outside(self.type, self._written.get):
            raise Unfit(f"{self.type} cannot be generated")
        if changes_state(self.type, self._written.get) and self.schema.stateful:
            raise Unfit(f"{self.type} changes state")
        fresh = tuple(var() for _ in self.schema.inputs)
        self.patterns = (
            instance.bound.setdefault(pattern.inputs, fresh) if is_var(pattern.inputs) else pattern.inputs
        )
        self._operands: dict[int, tuple[Tensor, ...]] = {}
        self._attrs: dict[str, Attr] = {}
        self._types: dict[str, tf.DType] = {}

    def attr(self, key: str, *proposals: T) -> T:
        if key in self.schema.attrs and key not in self._attrs:
            proposal = self.random.choice(cast(Sequence[Attr], proposals) or self._plain_values(key))
            if key in self._written:
                proposal = self.instance.attr_value(self._written[key], proposal)
            elif self._rest is not None:
                proposal = self.instance.bound.setdefault((self._rest, key), proposal)
            elif key in self.schema.defaults:
                proposal = self.schema.defaults[key]
            self._attrs[key] = proposal
        return cast(T, self._attrs.get(key))

    def _plain_values(self, key: str) -> Sequence[Attr]:
        kind, definition = self.schema.kinds[key], self.schema.attrs[key]
        default = [self.schema.defaults[key]] if key in self.schema.defaults else []
        if kind == "type":
            return [self._dtype_for(key)]
        is_seed = key in ("seed", "seed2")
        if key in HINT_ATTRS or is_seed or (default and kind not in ("bool", "float", "int", "string")):
            return default
        least = definition.minimum if definition.has_minimum else -1 if "axis" in key else 0
        choices: Mapping[str, list[Attr]] = {
            "bool": [False, True],
            "float": [*default, 0.1, 0.5, 0.0, 1.0, 2.0, -0.5, -2.0, 1e-3, 7.5, 40.0],
            "int": [*default * 3, *(max(value, least) for value in (-1, 0, 1, 2, 3, 4, 7))],
            "string": [text.decode() for text in definition.allowed_values.list.s] or default,
            "shape": [self.want.shape],
            "list(int)": [[1] * max(definition.minimum, 1)],
        }
        if not choices.get(kind):
            raise Unfit(f"{self.type}'s attr {key!r} cannot be generated")
        return choices[kind]

    def _dtype_for(self, key: str) -> tf.DType:
        if key not in self._types:
            is_result = any(arg.type_attr == key for arg in self.schema.outputs[:1])
            main = self.want.dtype if is_result else self.instance.dtype
            choices = [main, tf.int32, tf.float32, tf.complex64]
            if self.schema.defaults.get(key) in (tf.int32, tf.int64) and not is_result:
                choices.insert(0, self.random.choice([tf.int32, tf.int32, tf.int64]))
            choices += map(tf.as_dtype, self.schema.attrs[key].allowed_values.list.type)
            proposal = next(dtype for dtype in choices if self.schema.allows(key, dtype))
            written = self._written.get(key, proposal)
            self._types[key] = tf.as_dtype(self.instance.attr_value(written, proposal))
        return self._types[key]

    def freedom(self, position: int) -> int:
        return self.instance.freedom(self.patterns[position])

    def operand(self, position: int, shape: Sequence[int] | None = None, **wanted: Any) -> Tensor:
        if position not in self._operands:
            dtype = wanted.pop("dtype", None) or self._dtype_at(position)
            shape = shape if wanted.get("value") is None else np.shape(wanted["value"])
            want = Want(dtype, self._shape(shape), **wanted)
            self._keep(position, [self.instance.tensor(self.patterns[position], want)])
        return self._operands[position][0]

    def operands(self, position: int, shape: Sequence[int] | None = None, like: Partner | None = None) -> Any:
        if position not in self._operands:
            want, like = Want(self._dtype_at(position), self._shape(shape)), like or operator.itemgetter(0)
            self._keep(position, self.instance.tensors(self.patterns[position], want, like))
        return self._operands[position]

    def constant(self, position: int, value: npt.ArrayLike) -> np.ndarray | None:
        return constant_value(self.operand(position, value=value))

    def _shape(self, shape: Sequence[int] | None) -> Shape:
        return self.want.shape if shape is None else tuple(shape)

    def _dtype_at(self, position: int) -> tf.DType:
        arg = self.schema.inputs[position]
        return arg.dtype or (self._dtype_for(arg.type_attr) if arg.type_attr else self.instance.dtype)

    def _keep(self, position: int, built: list[Tensor]) -> None:
        type_attr = self.schema.inputs[position].type_attr
        if type_attr and built and not weak_attr(built[0]):
            self._types[type_attr] = built[0].dtype
        self._operands[position] = tuple(built)

    def build(self) -> Op:
        try:
            Family.of(self.type).example(self)
        except (IndexError, ValueError, Undecided) as error:  # an operand has a shape that the op cannot take
            raise Unfit(f"the operands of {self.type} do not fit") from error
        inputs = [
            self.operands(position) if arg.is_list else self.operand(position)
            for position, arg in enumerate(self.schema.inputs)
        ]
        attrs: dict[str, Attr] = {
            key: self.attr(key) for key in self.schema.attrs if key not in self.schema.inferred
        }
        attrs |= {key: self.instance.attr_value(v, "") for key, v in self._written.items() if key[0] == "_"}
        fields = (getattr(self._pattern.node_def, field, None) for field in ("name", "device"))
        name, device = (value if isinstance(value, str) else None for value in fields)
        node_def = TFlowMetaNodeDef(self.type, name, attrs, device or "")
        controls = [op_of(self.instance.tensor(dep, self.want)) for dep in self._pattern.control_inputs]
        op = TFlowMetaOp(self._op_def, node_def, inputs, control_inputs=controls)
        _check(op)
        if self.type == "Placeholder":
            raise Unfit("a placeholder in a pattern cannot be generated")
        return op


def _check(op: Op) -> None:
    if problem := type_problem(op):
        raise Unfit(problem)
    if isinstance(shapes := shapes_of(op), Rejected):
        raise Unfit(f"{op.type}: {shapes.reason}")
    if any(0 in (shape or ()) for shape in shapes) and "padding" in op.op_def.schema.attrs:
        raise Unfit(f"the window of {op.type} is larger than its input")
