"""Operators: an op with its attrs, apart from its inputs. Calling one writes a term."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef

from metatf.errors import TermError, printable
from metatf.meta.convert.conversion import as_op, as_tensor, metatize
from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.core import Op, Tensor, make_tensor
from metatf.meta.terms.dtypes import typed_op
from metatf.meta.terms.keys import is_same
from metatf.meta.terms.node_def import TFlowMetaNodeDef, checked_name, make_node_def, new_token
from metatf.meta.terms.printer import attr_keywords
from metatf.meta.terms.symbol import TFlowMetaOpDef, TFlowMetaSymbol, remember
from metatf.meta.terms.types import Input, TensorLike, Term, Var
from metatf.meta.terms.variables import LVAR_DEFAULTS, default_var, is_var, var
from metatf.ops import values
from metatf.ops.library import MetaOpDefLibrary, argument_names, suggestion
from metatf.ops.schema import Schema
from metatf.ops.synonyms import HINT_ATTRS

OpType: TypeAlias = TFlowMetaOpDef | OpDef | str | Var


def build_op(
    op_def: OpType,
    node_def: TFlowMetaNodeDef | NodeDef | Var,
    inputs: Sequence[TensorLike] | Var,
    controls: Sequence[Term] = (),
) -> Op:
    """An op from fields as a user gives them: checked, converted and typed."""
    op_def = op_def if is_var(op_def) else TFlowMetaOpDef(op_def)
    node_def = metatize(node_def)
    if not (is_var(op_def) or is_var(node_def)):
        if not is_var(node_def.op) and node_def.op != op_def.name:
            raise TermError(f"The OpDef is {op_def.name}'s, but the NodeDef is a {node_def.op}.")
        if type(node_def.attr) is Attrs and node_def.attr.op_def is not op_def:
            node_def = node_def.replace(attr=Attrs.of(op_def, node_def.attr.given, node_def.attr.rest))
    if not is_var(inputs):
        inputs = _converted(None if is_var(op_def) else op_def.schema, inputs)
    return typed_op(op_def, node_def, inputs, tuple(map(as_op, controls)))


def _converted(schema: Schema | None, inputs: Sequence[TensorLike]) -> tuple[Input, ...]:
    if schema is None or not schema.known:
        return tuple(tuple(map(as_tensor, e)) if type(e) is tuple else as_tensor(e) for e in inputs)
    if len(inputs) != len(schema.inputs):
        names = ", ".join(_keywords(schema))
        raise TermError(
            f"{schema.name} takes {len(schema.inputs)} inputs, but got {len(inputs)}: {schema.name}({names})."
        )
    converted = []
    for arg, entry in zip(schema.inputs, inputs, strict=True):
        if not arg.is_list or is_var(entry):
            converted.append(as_tensor(entry))
        elif isinstance(entry, Sequence) and not isinstance(entry, str | bytes):
            converted.append(tuple(map(as_tensor, entry)))
        else:
            names = ", ".join(_keywords(schema))
            raise TermError(f"{arg.name!r} must be a list of tensors in the raw op {schema.name}({names}).")
    return tuple(converted)


@functools.lru_cache(maxsize=2048)
def _keywords(schema: Schema) -> dict[str, str]:
    """Each Python parameter of an op, with the name that its `OpDef` gives it."""
    signature, _ = MetaOpDefLibrary.get_op_info(schema.proto)
    return dict(zip(signature.parameters, argument_names(schema), strict=False))


def with_others(attr: Attrs, others: Mapping[str, object] | Var) -> Attrs:
    """`attr`, completed by what `attrs=` supplies: a variable, or the attrs of this or another op."""
    if is_var(others):
        return Attrs(attr.op_def, attr.given, attr.free, others)
    if not isinstance(others, Mapping):
        raise TermError(f"attrs= takes a mapping or a logic variable, not a {type(others).__name__}.")
    kept = {key: value for key, value in others.items() if key not in attr.given}
    if isinstance(others, Attrs) and others.op_def != attr.op_def:
        theirs = others.schema
        for key, value in list(kept.items()):
            says_nothing = key in HINT_ATTRS or values.same(value, theirs.defaults.get(key))
            if key[0] == "_" or key in theirs.inferred or (key not in attr.schema.attrs and says_nothing):
                del kept[key]
    return Attrs(attr.op_def, Attrs.of(attr.op_def, kept).given | attr.given, attr.free.difference(kept))


def token_for(schema: Schema) -> int | None:
    """A new token for an op that has an identity; `None` for any other."""
    return None if schema.pure or schema.is_flow else new_token()


class TFlowMetaOperator(TFlowMetaSymbol):
    """An op with its attrs, apart from its inputs.

    Call it as the function in `tf.raw_ops`, with terms, tensors, numbers or logic variables. It also takes
    `attrs=` for all unwritten attrs, `device=` and `control_inputs=`. Operators are equal if they compute
    the same function, whatever their nodes' names.
    """

    __slots__ = ("op_def", "node_def", "value_index", "_applied", "_blank")
    op_def: TFlowMetaOpDef | Var
    node_def: TFlowMetaNodeDef | Var | None
    value_index: int | None
    """Which output a call returns; `None` for all."""
    _applied: Op | None
    _blank: Attrs | None

    def __init__(
        self,
        op_def: OpType,
        node_def: TFlowMetaNodeDef | NodeDef | Var | None = None,
        value_index: int | None = None,
    ) -> None:
        if isinstance(op_def, str):
            op_def = TFlowMetaOpDef.named(op_def) or op_def
        op_def = op_def if is_var(op_def) else TFlowMetaOpDef(op_def)
        remember(self, "op_def", op_def)
        remember(self, "node_def", None if node_def is None else metatize(node_def))
        remember(self, "value_index", value_index)
        remember(self, "_applied", None)
        remember(self, "_blank", None if is_var(op_def) or node_def is not None else Attrs(op_def, {}))

    @classmethod
    def of(cls, tensor: Tensor) -> TFlowMetaOperator:
        """The operator that gives `tensor` when applied to its op's inputs."""
        op = tensor.op
        if is_var(op):
            raise TermError(f"The op of {tensor} is a logic variable, so it has no operator yet.")
        is_only_output = type(op.default_output) is Tensor and tensor.value_index == 0
        operator = cls(op.op_def, op.node_def, None if is_only_output else tensor.value_index)
        remember(operator, "_applied", op)
        return operator

    @classmethod
    def get_metaopdef(cls, name: str) -> TFlowMetaOpDef:
        """The definition of the op with this name, in any letter case."""
        op_def = TFlowMetaOpDef.named(name)
        if op_def is None:
            hint = suggestion(name, MetaOpDefLibrary.lower_op_name_to_raw.values())
            raise TermError(f"TensorFlow has no op named {name!r}.{hint}")
        return op_def

    @property
    def ground(self) -> bool:
        return all(part is None or getattr(part, "ground", False) for part in (self.op_def, self.node_def))

    @property
    def __signature__(self) -> inspect.Signature | None:
        # etuples passes a signature's defaults explicitly, which would undo the attrs of a node.
        if self._blank is None or not self._blank.schema.known:
            return None
        parameters = list(MetaOpDefLibrary.get_op_info(self.op_def.obj)[0].parameters.values())
        return inspect.Signature([*parameters, inspect.Parameter("more", inspect.Parameter.VAR_KEYWORD)])

    def input_args(self, *args: object, apply_defaults: bool = True, **kwargs: object) -> dict[str, Any]:
        """A call's arguments by parameter name; or, while the op is a logic variable, its keywords."""
        if is_var(self.op_def):
            return kwargs
        try:
            bound = MetaOpDefLibrary.get_op_info(self.op_def.obj)[0].bind(*args, **kwargs)
        except TypeError as error:
            raise TermError(f"{self.op_def.name}: {error}.") from error
        if apply_defaults:
            bound.apply_defaults()
        return dict(bound.arguments)

    def op_args_to_operation_inputs(self, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        """The op's `inputs`, from what `input_args` returned."""
        schema = self.op_def.schema
        return _converted(schema, [arguments[name] for name in list(_keywords(schema))[: len(schema.inputs)]])

    def output_meta_types(
        self, inputs: Mapping[str, TensorLike] | Sequence[TensorLike] | None = None
    ) -> tuple[tuple[type, tf.DType | Var], ...] | None:
        """A `(class, dtype)` pair per output. A dtype that `inputs` do not decide is a logic variable.

        It is `None` while the op is a logic variable.
        """
        if is_var(self.op_def):
            return None
        schema = self.op_def.schema
        if isinstance(inputs, Mapping):
            op = self._apply((), dict(inputs))
        else:
            op = self._apply(tuple(var() for _ in schema.inputs) if inputs is None else tuple(inputs), {})
        dtypes = op.dtypes if op.dtypes is not None else [arg.dtype for arg in schema.outputs]
        return tuple((Tensor, var() if dtype is None else dtype) for dtype in dtypes)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        try:
            op = self._apply(args, dict(kwargs))
        except TermError as error:
            is_bare = self._blank is not None and self.value_index is None
            name = _function_that_takes(self.op_def.name, args, kwargs) if is_bare else None
            if name is None:
                raise
            raise TermError(f"{error} For the function tf.{name}, write mt(tf.{name})(...).") from None
        return op.default_output if self.value_index is None else make_tensor(op, self.value_index)

    def _apply(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        schema = None if is_var(self.op_def) else self.op_def.schema
        if schema is not None and schema.known and (kwargs or len(args) != len(schema.inputs)):
            args, kwargs = _bind(schema, args, kwargs)
        inputs = _converted(schema, args)
        applied = self._applied
        if applied is not None and not kwargs and _identical(inputs, applied.inputs):
            return applied
        controls = kwargs.pop("control_inputs", None)
        if controls is None:
            controls = () if applied is None else applied.control_inputs
        elif not isinstance(controls, Sequence):
            raise TermError(f"control_inputs= takes a list of ops, not {controls!r}.")
        return typed_op(self.op_def, self._node(kwargs), inputs, tuple(map(as_op, controls)))

    def _node(self, written: dict[str, Any]) -> TFlowMetaNodeDef | Var:
        node = self.node_def
        if is_var(node) or is_var(self.op_def):
            return var() if node is None else node
        name, device, others = (written.pop(key, None) for key in ("name", "device", "attrs"))
        attr = node.attr if node is not None else self._blank
        assert attr is not None
        if node is None and LVAR_DEFAULTS.get():
            name = default_var() if name is None and "names" in LVAR_DEFAULTS.get() else name
            others = default_var() if others is None and "node_attrs" in LVAR_DEFAULTS.get() else others
        written = {key: value for key, value in written.items() if value is not None}
        if is_var(attr) and written:
            attr = Attrs.of(self.op_def, written, rest=attr)
        elif written:
            attr = attr.updated(Attrs.of(self.op_def, written).given, attr.free.difference(written))
        if others is not None:
            attr = others if is_var(others) and attr is self._blank else with_others(attr, others)
        if node is None:
            token = token_for(self.op_def.schema)
            return make_node_def(self.op_def.name, checked_name(name), attr, device or "", token)
        name = node.name if name is None else checked_name(name)
        return node.replace(name=name, attr=attr, device=node.device if device is None else device)

    def _key(self) -> tuple[Any, ...]:
        node = self.node_def
        if type(node) is not TFlowMetaNodeDef or not node.ground:
            return self.op_def, self.value_index, node
        written = {key: node.attr.given[key] for key in node.attr.settings()}
        return self.op_def, self.value_index, Attrs(node.attr.op_def, written) if written else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TFlowMetaOperator) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[Any, ...]:
        return TFlowMetaOperator, (self.op_def, self.node_def, self.value_index)

    def __repr__(self) -> str:
        name = getattr(self.op_def, "name", self.op_def)
        index = "" if self.value_index is None else f":{self.value_index}"
        attrs = [] if self.node_def is None else attr_keywords(self.node_def)
        return printable(f"TFlowMetaOperator({', '.join([f'{name}{index}', *attrs])})")


def _bind(schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A call as its inputs and its other arguments, these under their `OpDef` names."""
    keywords = _keywords(schema)
    usage = f"{schema.name}({', '.join(keywords)})"
    keys = [*keywords.values(), "name"]
    if len(args) > len(keys) or (len(args) == len(keys) and not isinstance(args[-1], str | None)):
        raise TermError(f"{schema.name} takes {len(schema.inputs)} inputs, but got {len(args)}: {usage}.")
    given = dict(zip(keys, args, strict=False))
    for name, value in kwargs.items():
        if keywords.get(name, name) in given:
            raise TermError(f"{usage} got {name!r} twice.")
        given[keywords.get(name, name)] = value
    missing = [name for name, arg in zip(keywords, schema.inputs, strict=False) if arg.name not in given]
    if missing:
        raise TermError(f"{schema.name} takes {len(schema.inputs)} inputs; {usage} lacks {missing[0]!r}.")
    return tuple(given.pop(arg.name) for arg in schema.inputs), given


def _function_that_takes(op_type: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """The function that has a raw op's name and fits a call, as `tf.concat` fits `mt.concat([a, b], 0)`."""
    for name in op_type.lower(), f"nn.{op_type.lower()}":
        with contextlib.suppress(AttributeError, TypeError):
            given = inspect.signature(attrgetter(name)(tf)).bind(*args, **kwargs).arguments
            if isinstance(given.get("name"), str | None):
                return name
    return None


def _identical(a: Input, b: Input) -> bool:
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(_identical, a, b))
    return a is b or (type(a) is type(b) is Tensor and is_same(a, b))
