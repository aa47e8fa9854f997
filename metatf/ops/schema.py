"""An `OpDef`, read once into plain Python, with the op's traits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.core.framework.op_def_pb2 import OpDef

from metatf import limits
from metatf.errors import LoadError
from metatf.ops import traits, values
from metatf.ops.synonyms import ALSO_COMMUTATIVE


class Argument(NamedTuple):
    """One input or output of an op. It stands for several tensors if `is_list`."""

    name: str
    dtype: tf.DType | None
    type_attr: str
    number_attr: str
    type_list_attr: str
    is_ref: bool
    is_list: bool

    @classmethod
    def of(cls, arg: OpDef.ArgDef) -> Argument:
        dtype = values.decode(values.AttrValue(type=arg.type))
        is_list = bool(arg.number_attr or arg.type_list_attr)
        return cls(arg.name, dtype, arg.type_attr, arg.number_attr, arg.type_list_attr, arg.is_ref, is_list)

    def dtypes(self, attr: Callable[[str], Any]) -> list[Any] | None:
        """One dtype per tensor, `None` where it is open; `None` if even their number is."""
        if self.type_list_attr:
            listed = attr(self.type_list_attr)
            return list(listed) if isinstance(listed, tuple) else None
        dtype = attr(self.type_attr) if self.type_attr else self.dtype
        count = attr(self.number_attr) if self.number_attr else 1
        if not isinstance(count, int):
            return None
        if count > limits.OUTPUTS_PER_OP:
            raise LoadError(f"An op declares {count:,} tensors; the limit is {limits.OUTPUTS_PER_OP:,}.")
        return [dtype] * count


class Schema:
    """What is known of one op type. A type that TensorFlow does not know has a name, and may do anything."""

    def __init__(self, name: str, proto: OpDef | None, is_function: bool = False) -> None:
        self.name = name
        self.proto = proto
        self.known = proto is not None
        self.is_function = is_function
        proto = proto or OpDef()
        self.inputs = tuple(map(Argument.of, proto.input_arg))
        self.outputs = tuple(map(Argument.of, proto.output_arg))
        self.has_list_input = any(arg.is_list for arg in self.inputs)
        self.gives_reference = any(arg.is_ref for arg in self.outputs)
        self.attrs = {attr.name: attr for attr in proto.attr}
        self.kinds = {attr.name: attr.type for attr in proto.attr}
        self.defaults = {
            attr.name: values.decode(attr.default_value)
            for attr in proto.attr
            if attr.HasField("default_value")
        }
        self.inferred = frozenset(
            key for arg in self.inputs for key in (arg.type_attr, arg.number_attr, arg.type_list_attr) if key
        )
        self.choices = {
            attr.name: values.decode(attr.allowed_values)
            for attr in proto.attr
            if attr.type in ("type", "string") and attr.HasField("allowed_values")
            if attr.name not in self.inferred
        }
        """The values that each written attr may have, where the op lists them."""
        self.function_attrs = tuple(key for key, kind in self.kinds.items() if "func" in kind)
        self.may_call = bool(self.function_attrs) or is_function or not self.known
        self.commutative = proto.is_commutative or name in ALSO_COMMUTATIVE
        self.is_input, self.is_table = name in traits.INPUTS, name in traits.TABLES
        self.is_flow, self.only_reads = name in traits.FLOW, name in traits.READS
        self.random = traits.has_seeds(proto)
        takes_reference = any(arg.is_ref for arg in self.inputs)
        may_hide_state = name in traits.UNDECLARED_STATE or not self.known
        self.stateful = proto.is_stateful or self.random or takes_reference or may_hide_state
        self.pure = not (self.stateful or self.is_input or self.is_flow)
        """Two such ops with the same attrs and inputs give the same value, so one may be copied or merged."""
        gives_state = self.gives_reference or any(arg.dtype is tf.resource for arg in self.outputs)
        only_draws = self.random and not takes_reference and not gives_state
        changes_nothing = only_draws or self.only_reads or self.is_table
        self.has_effect = self.is_flow or not self.known or (self.stateful and not changes_nothing)
        """It matters that the op runs, even if nothing uses its value."""

    def allows(self, key: str, dtype: tf.DType) -> bool:
        """Whether the type attr `key` may be `dtype`."""
        allowed = self.attrs[key].allowed_values.list.type
        return not allowed or dtype.as_datatype_enum in allowed

    def output_dtypes(self, attr: Callable[[str], Any]) -> tuple[tf.DType | None, ...] | None:
        """The dtype of each output, `None` where it is open; `None` if even their number is."""
        if not self.known:
            return None
        result: list[tf.DType | None] = []
        for arg in self.outputs:
            dtypes = arg.dtypes(attr)
            if dtypes is None:
                return None
            for dtype in dtypes:
                if not isinstance(dtype, tf.DType):
                    result.append(None)
                else:
                    result.append(tf.as_dtype(dtype.base_dtype.as_datatype_enum + 100 * arg.is_ref))
        return tuple(result)

    def group(self, flat: Sequence[Any], attr: Callable[[str], Any]) -> tuple[Any, ...]:
        """Flat inputs as one entry per argument, with a tuple for each list argument."""
        if not self.has_list_input:
            return tuple(flat)
        lists = sum(arg.is_list for arg in self.inputs)
        grouped: list[Any] = []
        start = 0
        for arg in self.inputs:
            count = 1
            if arg.is_list:
                count = len(flat) - len(self.inputs) + 1 if lists == 1 else len(arg.dtypes(attr) or ())
            if count < 0 or start + count > len(flat):
                break
            grouped.append(tuple(flat[start : start + count]) if arg.is_list else flat[start])
            start += count
        if start != len(flat) or len(grouped) != len(self.inputs):
            raise LoadError(f"A {self.name} has {len(flat)} inputs, which its attrs contradict.")
        return tuple(grouped)

    def ports(self, attr: Callable[[str], Any]) -> list[str]:
        """How a function's body names each output: `argument:index`."""
        return [f"{arg.name}:{i}" for arg in self.outputs for i in range(len(arg.dtypes(attr) or ()))]
