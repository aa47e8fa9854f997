"""The terms for operations and tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import tensorflow as tf
from etuples import etuple
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from unification import Var

from metatf import _hooks
from metatf.errors import TermError
from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.node_def import TFlowMetaNodeDef, make_node_def
from metatf.meta.terms.symbol import Dims, TFlowMetaOpDef, TFlowMetaSymbol, TFlowMetaTensorShape, remember
from metatf.meta.terms.variables import TensorOperators, is_var

hooks: _hooks.Hooks[TFlowMetaOp, TFlowMetaTensor] = _hooks.hooks
_OP = attrgetter("op")


class _OpFields:
    """The fields of an op. `make_op` sets them here, and then switches to the immutable class."""

    __slots__ = (
        "op_def", "node_def", "type", "flat", "control_inputs", "deps", "ground", "guarded",
        "source", "became", "origin", "shapes", "facts", "family", "_inputs", "_outputs", "_hash",
    )  # fmt: skip
    op_def: TFlowMetaOpDef | Var
    node_def: TFlowMetaNodeDef | Var
    type: str | Var
    """The op's type, such as `"MatMul"`."""
    flat: tuple[TFlowMetaTensor | Var, ...]
    """The inputs, with list arguments spliced in."""
    control_inputs: tuple[TFlowMetaOp | Var, ...]
    """The ops that must run first."""
    deps: tuple[TFlowMetaOp, ...]
    """The ops behind `flat` and `control_inputs`."""
    ground: bool
    """Whether there is no logic variable in the op or anything that it depends on."""
    guarded: bool
    """Whether it, or anything that it depends on, has a control input, an effect or a custom gradient."""
    source: Any
    """The `tf.Operation` that it was read from, or a tuple of the eager values that it stands for."""
    became: Any
    """The operation, or the tuple of eager values, that `reify` made of it."""
    origin: tf.Operation | None
    """The operation that it is a rebuilt copy of. That operation's static shapes still apply."""
    shapes: tuple[Dims, ...] | None
    """Static shapes that are recorded for it, where no attr or live operation has them."""
    facts: tuple[Any, ...] | None
    """What `facts/` has inferred of its outputs. A copy of the op starts without."""
    family: Any
    """The op as its family has decoded it. It is unset until `family_of` is called."""
    _inputs: tuple[object, ...] | Var | None
    _outputs: tuple[TFlowMetaTensor, ...] | Var | None
    _hash: int | None


class TFlowMetaOp(_OpFields, TFlowMetaSymbol):
    """A `tf.Operation`. `inputs` has one entry per `OpDef` argument, a tuple for a list argument."""

    __slots__ = ()
    base = tf.Operation

    def __new__(
        cls,
        op_def: TFlowMetaOpDef | OpDef | str | Var,
        node_def: TFlowMetaNodeDef | NodeDef | Var,
        inputs: Sequence[object] | Var,
        outputs: Sequence[TFlowMetaTensor] | Var | None = None,
        *,
        control_inputs: Sequence[Value | tf.Operation | Var] = (),
    ) -> TFlowMetaOp:
        op = hooks.build_op(op_def, node_def, inputs, control_inputs)
        if outputs is not None:
            remember(op, "_outputs", outputs if is_var(outputs) else tuple(outputs))
        return op

    @property
    def inputs(self) -> Any:
        """One entry per `OpDef` argument, a tuple for a list argument."""
        if self._inputs is None:
            remember(self, "_inputs", self.op_def.schema.group(self.flat, self.node_def.attr.get))
        return self._inputs

    @property
    def name(self) -> Any:
        """The name that TensorFlow gave the op in `reify`, or else the written name, or `None`."""
        if self.became is not None and isinstance(self.became, tf.Operation):  # the second test is slow
            return self.became.name
        return getattr(self.node_def, "name", None)

    @property
    def dtypes(self) -> tuple[tf.DType | None, ...] | None:
        """The dtype of each output, `None` where it is open; `None` if even their number is."""
        attr = getattr(self.node_def, "attr", None)
        if type(attr) is Attrs and attr.op_def is self.op_def:
            return attr.output_dtypes()
        return None if is_var(self.op_def) else self.op_def.schema.output_dtypes(lambda _: None)

    @property
    def has_one_output(self) -> bool:
        """Whether the op is known to give exactly one tensor."""
        return len(self.dtypes or ()) == 1

    @property
    def outputs(self) -> tuple[TFlowMetaTensor, ...]:
        """The op's tensors. An op of unknown type has as many as its graph uses: see `output`."""
        if self._outputs is None:
            count = 1 if self.dtypes is None else len(self.dtypes)
            return tuple(make_tensor(self, index) for index in range(count))
        return self._outputs

    def output(self, index: int) -> TFlowMetaTensor:
        """The output at `index`. Unlike `outputs`, it works when the number of outputs is unknown."""
        return TFlowMetaTensor(self, index, None)

    @property
    def default_output(self) -> Any:
        """What the op's Python function returns: one tensor, a tuple of them, or the op if it has none."""
        arguments: tuple[Any, ...] = () if is_var(self.op_def) else self.op_def.schema.outputs
        if len(arguments) == 1 and not arguments[0].is_list:
            return make_tensor(self, 0)
        if self.dtypes is None:
            return self if arguments else make_tensor(self, 0)
        return self.outputs or self

    @property
    def obj(self) -> tf.Operation | None:
        made = self.source or self.became
        return made if isinstance(made, tf.Operation) else None

    def reify(self) -> tf.Operation | TFlowMetaOp:
        return hooks.reify_all([self])[0]

    def reset(self) -> None:
        remember(self, "source", None)
        remember(self, "became", None)

    def validate_objs(self) -> None:
        hooks.validate(self)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, TFlowMetaOp) and hooks.equal(self, other))

    def __hash__(self) -> int:
        return hooks.hash_of(self) if self._hash is None else self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return hooks.reduce_op(self)

    def __repr__(self) -> str:
        return hooks.term_repr(self)


class _TensorFields:
    __slots__ = ("op", "value_index", "given_dtype", "ground")
    op: TFlowMetaOp | Var
    """The operation that computes it."""
    value_index: int | Var
    """Which of that operation's outputs it is."""
    given_dtype: tf.DType | Var | None
    ground: bool


class TFlowMetaTensor(_TensorFields, TensorOperators, TFlowMetaSymbol):
    """A `tf.Tensor`: one output of an operation. Python's operators give the ops that they give there."""

    __slots__ = ()
    base = tf.Tensor

    def __new__(
        cls,
        op: TFlowMetaOp | tf.Operation | Var | None = None,
        value_index: int | Var = 0,
        dtype: tf.DType | Var | None = None,
    ) -> TFlowMetaTensor:
        if op is None:
            return etuple()  # kanren's `nullo` asks a list's class for its empty form
        op = hooks.read_operation(op) if isinstance(op, tf.Operation) else op
        if not (isinstance(op, TFlowMetaOp) or is_var(op)):
            raise TermError(f"A tensor's op is an operation or a logic variable, not a {type(op).__name__}.")
        if dtype is not None and not is_var(dtype):
            dtype = tf.as_dtype(dtype)
        dtypes = None if is_var(op) or is_var(value_index) else op.dtypes
        if dtypes is not None:
            if not 0 <= value_index < len(dtypes):
                raise TermError(f"{op.type} has {len(dtypes)} outputs, so none has index {value_index}.")
            if isinstance(dtype, tf.DType) and (own := dtypes[value_index]) is not None:
                if dtype.base_dtype != own.base_dtype:
                    raise TermError(f"This {op.type} gives {own.name}, not {dtype.name}.")
                dtype = None
        tensor: Any = _TensorFields()
        tensor.op, tensor.value_index, tensor.given_dtype = op, value_index, dtype
        tensor.ground = not (is_var(op) or is_var(value_index) or is_var(dtype)) and op.ground
        tensor.__class__ = cls
        return tensor

    @property
    def dtype(self) -> Any:
        """The `tf.DType`, or `None` while it depends on a logic variable."""
        if self.given_dtype is not None:
            return self.given_dtype
        if self.ground:
            dtypes = self.op.node_def.attr.output_dtypes()
        else:
            dtypes = None if is_var(self.op) or is_var(self.value_index) else self.op.dtypes
        return dtypes[self.value_index] if dtypes else None

    @property
    def name(self) -> str | None:
        """`op_name:index`, or `None` while either is open."""
        name = None if is_var(self.op) or is_var(self.value_index) else self.op.name
        return None if name is None or is_var(name) else f"{name}:{self.value_index}"

    @property
    def shape(self) -> TFlowMetaTensorShape:
        """The static shape, as far as it is known."""
        return TFlowMetaTensorShape(hooks.dims_of(self))

    @property
    def base_operator(self) -> Callable[..., TFlowMetaTensor]:
        """The operator that, applied to `base_arguments`, gives this tensor."""
        return hooks.operator_of(self)

    @property
    def base_arguments(self) -> tuple[Any, ...]:
        """The inputs of the tensor's op."""
        if is_var(self.op):
            raise TermError(f"The op of {self} is a logic variable, so it has no arguments yet.")
        return self.op.inputs

    @property
    def obj(self) -> Any:
        made = None if is_var(self.op) or is_var(self.value_index) else self.op.source or self.op.became
        return None if made is None else getattr(made, "outputs", made)[self.value_index]

    def reify(self) -> tf.Tensor:
        return hooks.reify_all([self])[0]

    def reset(self) -> None:
        if not is_var(self.op):
            self.op.reset()

    def validate_objs(self) -> None:
        if not is_var(self.op):
            self.op.validate_objs()

    def evaluate(self) -> np.ndarray:
        """The NumPy value of a term over constants. It adds nothing to any graph, so a rule may call it."""
        return hooks.evaluate(self)

    def __length_hint__(self) -> int:
        # To `cons`, a tensor with inputs is the list (operator, *inputs), and any other is an atom.
        if is_var(self.op) or is_var(self.op.inputs) or not self.op.inputs:
            return NotImplemented
        return 1 + len(self.op.inputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TFlowMetaTensor) and hooks.equal(self, other)

    def __hash__(self) -> int:
        return hash((self.op, self.value_index))

    def __reduce__(self) -> tuple[Any, ...]:
        return TFlowMetaTensor, (self.op, self.value_index, self.given_dtype)

    def __repr__(self) -> str:
        return hooks.term_repr(self)


Op = TFlowMetaOp
Tensor = TFlowMetaTensor
Value = TFlowMetaTensor | TFlowMetaOp
"""What a graph can be asked for: a tensor, or an op that is run for its effect."""


def make_tensor(op: Op, index: int, dtype: tf.DType | None = None) -> Tensor:
    """An output of `op`, unchecked. `dtype` is for ops of unknown type."""
    tensor: Any = _TensorFields()
    tensor.op = op
    tensor.value_index = index
    tensor.given_dtype = dtype
    tensor.ground = op.ground
    tensor.__class__ = TFlowMetaTensor
    return tensor


def make_op(
    op_def: TFlowMetaOpDef,
    node_def: TFlowMetaNodeDef,
    flat: tuple[Tensor, ...],
    controls: tuple[Op, ...] = (),
    source: tf.Operation | tuple[tf.Tensor, ...] | None = None,
    origin: tf.Operation | None = None,
    shapes: tuple[Dims, ...] | None = None,
) -> Op:
    """An op over tensors, unchecked: its attrs must already fit them."""
    ground = node_def.ground
    guarded = op_def.schema.has_effect or node_def.attr.custom_gradient
    for tensor in flat:
        if tensor.op.guarded:
            guarded = True
        if not tensor.ground:
            ground = False
    deps: tuple[Op, ...]
    if len(flat) == 1:  # spelling out the usual cases is several times as fast
        deps = (flat[0].op,)
    elif len(flat) == 2:
        deps = (flat[0].op, flat[1].op)
    else:
        deps = tuple(map(_OP, flat))
    if controls:
        guarded = True
        ground = ground and all(dep.ground for dep in controls)
        deps += controls
    op: Any = _OpFields()
    op.op_def = op_def
    op.node_def = node_def
    op.type = op_def.name
    op.flat = flat
    op.control_inputs = controls
    op.deps = deps
    op.ground = ground
    op.guarded = guarded
    op.source = source
    op.origin = origin
    op.shapes = shapes
    op.became = op.facts = op._inputs = op._outputs = op._hash = None
    op.__class__ = TFlowMetaOp
    return op


def make_leaf(attr: Attrs, name: str | None = None, token: int | None = None, source: Any = None) -> Tensor:
    """The output of a new op without inputs, such as a constant or a placeholder."""
    node_def = make_node_def(attr.op_def.name, name, attr, token=token)
    return make_tensor(make_op(attr.op_def, node_def, (), source=source), 0)


def assemble_op(
    op_def: TFlowMetaOpDef | Var,
    node_def: TFlowMetaNodeDef | Var,
    inputs: tuple[Any, ...] | Var,
    controls: tuple[Op | Var, ...],
) -> Op:
    """An op in which any field may be a logic variable, with `inputs` grouped by argument."""
    flat: tuple[Any, ...] = (inputs,) if is_var(inputs) else inputs
    if any(type(entry) is tuple for entry in flat):
        flat = tuple(item for entry in flat for item in (entry if type(entry) is tuple else (entry,)))
    if all(type(part) in _TERMS and part.ground for part in (op_def, node_def, *flat, *controls)):
        op: Any = make_op(op_def, node_def, flat, controls)
        remember(op, "_inputs", inputs)
        return op
    op = _OpFields()
    op.op_def, op.node_def, op.flat, op.control_inputs, op._inputs = op_def, node_def, flat, controls, inputs
    op.type = getattr(node_def, "op", op_def) if is_var(op_def) else op_def.name
    op.deps = tuple(dep for dep in map(op_of, (*flat, *controls)) if dep is not None)
    op.ground, op.guarded = False, bool(controls)
    op.source = op.became = op.origin = op.shapes = op.facts = op._outputs = op._hash = None
    op.__class__ = TFlowMetaOp
    return op


_TERMS = frozenset([TFlowMetaOpDef, TFlowMetaNodeDef, TFlowMetaOp, TFlowMetaTensor])


def op_of(value: Value | Var) -> Any:
    """The op behind a tensor or an op; `None` for anything else, such as a logic variable."""
    if type(value) is TFlowMetaTensor:
        value = value.op
    return value if type(value) is TFlowMetaOp else None


def attrs_of(op: Op | None) -> Attrs | None:
    """An op's attrs; `None` if a logic variable stands for all of them, or for its node."""
    attr = getattr(op.node_def, "attr", None) if op is not None else None
    return attr if type(attr) is Attrs else None


def original_of(op: Op) -> tf.Operation | None:
    """The operation that `op` was read from, or that it is a rebuilt copy of."""
    return op.origin if op.source is None or type(op.source) is tuple else op.source


def with_node(op: Op, node_def: TFlowMetaNodeDef) -> Op:
    """`op` with another name, device or attrs. The change must not affect its shapes."""
    eager = op.source if type(op.source) is tuple and not op.flat else None
    return make_op(op.op_def, node_def, op.flat, op.control_inputs, eager, original_of(op), op.shapes)
