"""Attr values: from `AttrValue` to Python and NumPy and back, and when two are the same."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue, NameAttrList
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto

from metatf import _tf, limits
from metatf.errors import LoadError

WEIGHT_ELEMENTS = 4096
"""A tensor attr with more elements is a weight: it is not read to hash it, nor copied to make a term."""
_SPLAT_ELEMENTS = 2**16


class AttrList(tuple[Any, ...]):
    """An immutable list attr. It equals the list of its items as well as the tuple."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


@dataclass(frozen=True)
class FunctionRef:
    """The value of an attr that names a library function."""

    name: str
    attr: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class AttrPlaceholder:
    """In a function's body, a value that the caller supplies."""

    name: str


Attr: TypeAlias = (
    str | int | float | tf.DType | tf.TensorShape | np.ndarray | TensorProto | FunctionRef | AttrPlaceholder
) | (tuple["Attr", ...] | None)
"""The decoded value of an attr."""


def decode(value: AttrValue) -> Any:
    """The Python or NumPy value of an attr."""
    field = value.WhichOneof("value")
    if field is None:
        return None
    try:
        if field != "list":
            return _DECODERS[field](getattr(value, field))
        return AttrList(_DECODERS[f.name](item) for f, items in value.list.ListFields() for item in items)
    except (TypeError, ValueError, KeyError, IndexError, OverflowError) as error:
        raise LoadError(f"An attr holds a damaged {field}: {error}") from error


def is_of_kind(value: AttrValue, kind: str) -> bool:
    """Whether an attr holds what the registry's type, such as `list(int)`, says."""
    field = value.WhichOneof("value")
    if field == "list":
        fields = {listed.name for listed, _ in value.list.ListFields()}
        return kind.startswith("list(") and fields <= {_FIELDS.get(kind[5:-1])}
    return field in (_FIELDS.get(kind), "placeholder")  # an old producer left an empty list unset


def encode(value: Attr, kind: str | None) -> AttrValue:
    """The `AttrValue` of what `coerce` returned. `kind` is the registry's type, such as `list(int)`."""
    if isinstance(value, AttrPlaceholder):
        return AttrValue(placeholder=value.name)
    if isinstance(value, np.ndarray):
        encoded = AttrValue()
        write_tensor(encoded.tensor, value)
        return encoded
    if not isinstance(value, tuple):
        found = _kind(kind, value)
        return AttrValue(**{found.field: found.encode(value)})
    if not value:
        return AttrValue(list={})
    found = _kind(kind and kind[5:-1], value[0])
    return AttrValue(list={found.field: list(map(found.encode, value))})


def coerce(value: Any, kind: str | None, is_open: Callable[[object], bool]) -> Any:
    """`value` in the form that `decode` gives. Parts for which `is_open` holds pass unchanged."""
    if is_open(value) or isinstance(value, AttrPlaceholder):
        return value
    if isinstance(value, AttrValue):
        return decode(value)
    if kind.startswith("list(") if kind else isinstance(value, list | tuple):
        if isinstance(value, str | bytes):
            raise TypeError("expected a list")
        return AttrList(coerce(item, kind and kind[5:-1], is_open) for item in value)
    if kind == "shape" and isinstance(value, list | tuple) and any(map(is_open, value)):
        return AttrList(value)
    return _kind(kind, value).coerce(value)


def same(a: object, b: object) -> bool:
    """Whether two attr values are the same. Arrays agree in dtype, shape and every bit; -0.0 is not 0.0."""
    if a is b:
        return True
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and _same_array(a, b)
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, tf.DType) != isinstance(b, tf.DType):
        return False
    if isinstance(a, float) and isinstance(b, float) and a == b:
        return math.copysign(1, a) == math.copysign(1, b)
    return bool(a == b) or (a != a and b != b)


def hash_key(value: Attr | AttrValue) -> Hashable:
    """A hashable key that is equal for values that are `same`. It reads no large tensor."""
    if isinstance(value, AttrValue):
        if element_count(value) > WEIGHT_ELEMENTS:
            return tuple(dim.size for dim in value.tensor.tensor_shape.dim)
        value = decode(value)
    if isinstance(value, np.ndarray):
        if value.size > WEIGHT_ELEMENTS:
            return value.shape
        return tuple(value.flat) if value.dtype == object else value.tobytes()
    if isinstance(value, tuple):
        return tuple(map(hash_key, value))
    if isinstance(value, TensorProto | FunctionRef):
        return getattr(value, "name", None)
    return value if value == value else "nan"


def element_count(value: AttrValue) -> int:
    """How many elements a tensor attr declares; 1 for any other attr."""
    return math.prod([dim.size for dim in value.tensor.tensor_shape.dim])


def compact(array: np.ndarray) -> np.ndarray:
    """`array` with one element left along each axis that only repeats it."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None) if step else slice(1) for step in array.strides)]


def frozen_array(value: np.ndarray | np.generic | tf.Tensor) -> np.ndarray:
    """A read-only array that no later change to `value` reaches. One that is so already is not copied."""
    given = np.asarray(value)
    if _is_immutable(given):
        return given
    array = compact(given).copy()
    if array.dtype.kind in "USO":
        array = np.array([tf.compat.as_bytes(item) for item in array.flat], object).reshape(array.shape)
    array.flags.writeable = False
    return array if array.shape == given.shape else np.broadcast_to(array, given.shape)


def _is_immutable(array: np.ndarray) -> bool:
    """Whether an array of numbers is read-only, and so is every array that it is a view of."""
    base: object = array
    while isinstance(base, np.ndarray) and not base.flags.writeable:
        base = base.base
    return (base is None or isinstance(base, bytes)) and array.dtype.kind not in "USO"


def _same_array(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.size > WEIGHT_ELEMENTS:
        a, b = np.broadcast_arrays(compact(a), compact(b))
    return bool(np.all(a == b)) if a.dtype == object else a.tobytes() == b.tobytes()


def _decode_tensor(proto: TensorProto) -> np.ndarray | TensorProto:
    if tf.as_dtype(proto.dtype) in (tf.variant, tf.resource):
        return proto
    shape = [dim.size for dim in proto.tensor_shape.dim]
    count = math.prod(shape)
    content = proto.tensor_content  # each read of the field copies it
    if content and proto.dtype != tf.string.as_datatype_enum:
        return np.frombuffer(content, tf.as_dtype(proto.dtype).as_numpy_dtype).reshape(shape)
    if content:
        return _parsed_strings(proto)
    if count > _SPLAT_ELEMENTS:
        listed = sum(len(items) for f, items in proto.ListFields() if f.name.endswith("_val"))
        if listed <= 1 + tf.as_dtype(proto.dtype).is_complex:
            one = TensorProto()
            one.CopyFrom(proto)
            one.tensor_shape.Clear()
            return np.broadcast_to(tf.make_ndarray(one), shape)
        if count > max(listed, limits.PADDED_CONSTANT_ELEMENTS):
            raise LoadError(
                f"A constant declares {count:,} elements but lists {listed:,}; "
                f"the limit for such padding is {limits.PADDED_CONSTANT_ELEMENTS:,}."
            )
    array = tf.make_ndarray(proto)
    array.flags.writeable = False
    return array


def _parsed_strings(proto: TensorProto) -> np.ndarray:
    """Strings as TensorFlow's kernels pack them, which `tf.make_ndarray` cannot read."""
    try:
        with _tf.eager_mode():
            return frozen_array(
                np.asarray(tf.io.parse_tensor(proto.SerializeToString(), tf.string).numpy(), object)
            )
    except tf.errors.OpError as error:
        raise ValueError(error.message) from error


def is_stored_as_bytes(array: np.ndarray) -> bool:
    """Whether a `TensorProto` holds an array as its plain bytes."""
    dtype = tf.as_dtype(array.dtype)
    return compact(array).size > 1 and (dtype.is_floating or dtype.is_integer) and dtype.size > 2


def write_tensor(proto: TensorProto, array: np.ndarray) -> None:
    """Fill an empty message with an array. One that repeats a number is stored as that number."""
    dtype, stored = tf.as_dtype(array.dtype), compact(array)
    if is_stored_as_bytes(array):
        proto.dtype, proto.tensor_content = dtype.as_datatype_enum, array.tobytes()
    else:
        proto.CopyFrom(tf.make_tensor_proto(stored.reshape(()) if stored.size == 1 else array, dtype))
    proto.tensor_shape.CopyFrom(TensorShapeProto(dim=[{"size": size} for size in array.shape]))


def _encode_tensor(value: np.ndarray | TensorProto) -> TensorProto:
    if isinstance(value, TensorProto):
        return value
    proto = TensorProto()
    write_tensor(proto, value)
    return proto


def _decode_function(proto: NameAttrList) -> FunctionRef:
    return FunctionRef(proto.name, tuple((key, decode(proto.attr[key])) for key in sorted(proto.attr)))


def _encode_function(ref: FunctionRef) -> NameAttrList:
    return NameAttrList(name=ref.name, attr={key: encode(value, None) for key, value in ref.attr})


def _coerce_string(value: str | bytes) -> str:
    return tf.compat.as_bytes(value).decode(errors="surrogateescape") if type(value) is not str else value


def _coerce_bool(value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError("expected True or False")
    return bool(value)


def _coerce_float(value: float | str | bytes) -> float:
    if isinstance(value, str | bytes):
        raise TypeError("expected a number")
    with np.errstate(over="ignore"):
        rounded = float(np.float32(value))
    if math.isinf(rounded) and not math.isinf(value):
        raise ValueError("it overflows float32")
    return rounded


def _coerce_tensor(value: object) -> np.ndarray | TensorProto:
    if isinstance(value, TensorProto):
        return _decode_tensor(value)
    if isinstance(value, np.ndarray | np.generic | tf.Tensor):
        return frozen_array(value)
    return _decode_tensor(tf.make_tensor_proto(value))


def _coerce_function(value: FunctionRef | NameAttrList | str) -> FunctionRef:
    if isinstance(value, FunctionRef):
        return value
    if isinstance(value, NameAttrList):
        return _decode_function(value)
    return FunctionRef(tf.compat.as_str(value))


def _coerce_shape(value: object) -> tf.TensorShape:
    return tf.TensorShape(getattr(value, "obj", value))


def _encode_shape(shape: tf.TensorShape | tuple[int | None, ...]) -> TensorShapeProto:
    return tf.TensorShape(shape).as_proto()


def _encode_string(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _decode_dtype(enum: int) -> tf.DType | None:
    return tf.as_dtype(enum) if enum else None


class _Kind(NamedTuple):
    """One kind of attr: its field in an `AttrValue`, the Python types that imply it, and its conversions."""

    field: str
    types: Any
    coerce: Callable[[Any], Any]
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


_KINDS = {
    "bool": _Kind("b", bool | np.bool_, _coerce_bool, bool, bool),
    "int": _Kind("i", int | np.integer, operator.index, int, int),
    "float": _Kind("f", float | np.floating, _coerce_float, float, float),
    "string": _Kind("s", str | bytes, _coerce_string, _encode_string, _coerce_string),
    "type": _Kind("type", tf.DType, tf.as_dtype, operator.attrgetter("as_datatype_enum"), _decode_dtype),
    "shape": _Kind("shape", tf.TensorShape, _coerce_shape, _encode_shape, tf.TensorShape),
    "tensor": _Kind("tensor", (np.ndarray, TensorProto), _coerce_tensor, _encode_tensor, _decode_tensor),
    "func": _Kind("func", (FunctionRef, NameAttrList), _coerce_function, _encode_function, _decode_function),
}
_FIELDS = {name: kind.field for name, kind in _KINDS.items()}
_DECODERS = {kind.field: kind.decode for kind in _KINDS.values()} | {"placeholder": AttrPlaceholder}


def _kind(name: str | None, value: object) -> _Kind:
    """The kind that the registry names, or else the first that fits the value's Python type."""
    if name:
        return _KINDS[name]
    for kind in _KINDS.values():
        if isinstance(value, kind.types):
            return kind
    raise TypeError(f"a {type(value).__name__} cannot be an attr")
