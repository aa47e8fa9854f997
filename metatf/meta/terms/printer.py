"""The one printer of terms. A notation, such as `repr` or the infix of proofs, is a subclass of `Printer`.

Terms that differ print differently. What is too long to show is cut to `...#` and a checksum of what was left
out, and a second operand with the name of an earlier one is numbered: `x - x#2`.
"""

from __future__ import annotations

import re
import sys
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from metatf.errors import printable
from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.core import Op, Tensor, Value, attrs_of, op_of
from metatf.meta.terms.node_def import TFlowMetaNodeDef
from metatf.meta.terms.traversal import postorder
from metatf.meta.terms.types import Attr, Term, Var
from metatf.meta.terms.variables import is_default_var, is_var
from metatf.ops.families import Family, MatrixProduct
from metatf.ops.values import FunctionRef

_MAX_OPERANDS = 6
_MAX_CONSTANT_SIZE = 8
_MAX_ARRAY_SIZE = 24
_DEFAULT_DTYPES = ("float32", "int32", "bool", "object")
"""The dtypes that TensorFlow gives Python's values. A constant need not name them."""


class Printer:
    """Writes terms as nested calls, `Log(AddV2(1.0, Exp(x)))`, with inputs and variables by name."""

    max_characters = 400

    def __init__(self, terms: Sequence[Term]) -> None:
        self.terms = terms
        self._texts: dict[int, str] = {}
        self._namesakes: dict[str, list[Op]] = {}

    def lines(self) -> list[str]:
        """The text of each term. One name means one operand in all of them."""
        for op in postorder(self.terms, self.is_leaf):
            operands = list(map(self.operand, op.flat))
            self._texts[id(op)] = self.shortened(op, self.constant(op) or self.call(op, operands))
        return [printable(self.operand(term)) for term in self.terms]

    def operand(self, term: Term) -> str:
        """The text of a term whose op is a leaf, or is already written."""
        op = op_of(term)
        if op is None:
            return f"{term.op}:{term.value_index}" if isinstance(term, Tensor) else repr(term)
        return self.leaf(term, op) if self.is_leaf(op) else self._texts[id(op)] + self.output_index(term, op)

    def ordinal(self, name: str, op: Op) -> str:
        """Nothing for the first op that is printed as `name`, `#2` for the second, and so on."""
        namesakes = self._namesakes.setdefault(name, [])
        if op not in namesakes:
            namesakes.append(op)
        return "" if op == namesakes[0] else f"#{namesakes.index(op) + 1}"

    def is_leaf(self, op: Op) -> bool:
        """Whether the op is shown by its name, without its inputs."""
        return (not op.flat or op.type == "ReadVariableOp") and self.constant(op) is None

    def leaf(self, value: Value, op: Op) -> str:
        name = op.name or op.type.lower()
        return name + self.ordinal(name, op) + self.output_index(value, op) + self.shape(op)

    def shape(self, op: Op) -> str:
        """The shape of a large constant, or of an input that leaves a size open."""
        if op.type not in ("Const", "Placeholder"):
            return ""
        dims = op.outputs[0].shape.dims
        if dims is None:
            return "<unknown rank>"
        return f"<{', '.join(map(str, dims))}>" if op.type == "Const" or None in dims else ""

    def constant(self, op: Op) -> str | None:
        """The value of a small constant."""
        value = _small_constant(op)
        return None if value is None or op.node_def.fed else array_text(value)

    def call(self, op: Op, operands: list[str]) -> str:
        text = f"{op.type}({', '.join([*operands, *attr_keywords(op.node_def)])})"
        is_stateful = op.ground and not op.op_def.schema.pure  # two draws may be written alike
        return text + self.ordinal(text, op) if is_stateful else text

    def output_index(self, value: Value, op: Op) -> str:
        return f"[{value.value_index}]" if isinstance(value, Tensor) and not op.has_one_output else ""

    def shortened(self, op: Op, text: str) -> str:
        return text if len(text) <= self.max_characters else f"{op.type}({_elided(printable(text).encode())})"


class InfixPrinter(Printer):
    """Writes Python's operators, `(a @ b) @ c.T`. Every inner one has brackets, to show the grouping."""

    def call(self, op: Op, operands: list[str]) -> str:
        family = Family.of(op.type)
        if family.symbol is None:
            return super().call(op, operands)
        is_infix = [Family.of(getattr(op_of(term), "type", "")).symbol for term in op.flat]
        sides = [f"({text})" if nested else text for text, nested in zip(operands, is_infix, strict=True)]
        if issubclass(family, MatrixProduct):
            # Only a batched product conjugates what it transposes.
            mark = ".H" if family.is_batched and getattr(op.outputs[0].dtype, "is_complex", False) else ".T"
            flags = map(op.node_def.attr.get, family.flags)
            sides = [side + mark if flag else side for side, flag in zip(sides, flags, strict=True)]
        return f" {family.symbol} ".join(sides)

    def shape(self, op: Op) -> str:
        return ""


class _ReprPrinter(Printer):
    """Writes one term as a call with all of its fields. Named operands without variables are leaves."""

    max_characters = 100

    def _is_root(self, op: Op) -> bool:
        return op is op_of(self.terms[0])

    def is_leaf(self, op: Op) -> bool:
        return not self._is_root(op) and op.ground and op.name is not None and self.constant(op) is None

    def leaf(self, value: Value, op: Op) -> str:
        return repr(value.name or op.name) + self.ordinal(op.name, op)

    def constant(self, op: Op) -> str | None:
        value = _small_constant(op)
        if value is None or not value.size:
            return None
        number = op.node_def.attr.number  # a Python number has no dtype of its own to show
        return _attr_text(value) if number is None else array_text(number)

    def call(self, op: Op, operands: list[str]) -> str:
        if len(operands) > _MAX_OPERANDS:
            operands[_MAX_OPERANDS:] = [_elided(repr(operands[_MAX_OPERANDS:]).encode())]
        node, attr = op.node_def, attrs_of(op)
        fields = [*operands, *attr_keywords(node)]
        if attr is not None:
            fields += [attr_keyword(key, attr[key]) for key in _explicit_type_attrs(op, attr)]
        if op.control_inputs:
            fields.append(f"control_inputs=[{', '.join(map(self.operand, op.control_inputs))}]")
        if getattr(node, "device", ""):
            fields.append(f"device={node.device!r}")
        if op.name is not None:
            fields.append(f"name={op.name!r}")
        elif getattr(node, "token", None) is not None:  # tells apart inputs or draws that are written alike
            fields.append(_checksum(str(node.token).encode()))
        return f"{op.type}({', '.join(fields)})"

    def output_index(self, value: Value, op: Op) -> str:
        if not isinstance(value, Tensor):
            return ".op" if op.dtypes else ""
        index = "" if value.value_index == 0 and len(op.dtypes or ()) <= 1 else f":{value.value_index}"
        return index if value.given_dtype is None else f"{index}<{_attr_text(value.given_dtype)}>"

    def shortened(self, op: Op, text: str) -> str:
        return text if self._is_root(op) else super().shortened(op, text)


def term_repr(term: Term) -> str:
    return _ReprPrinter([term]).lines()[0]


def attr_keywords(node: TFlowMetaNodeDef | Var) -> list[str]:
    """A node's settings, each as `key=value`, and the variable that stands for its other attrs."""
    attr = node if is_var(node) else node.attr
    rest = attr if is_var(attr) else attr.rest
    shown = [] if is_var(attr) else [attr_keyword(key, attr[key]) for key in attr.settings()]
    return shown if rest is None or is_default_var(rest) else [*shown, f"attrs={rest}"]


def attr_keyword(key: str, value: Attr) -> str:
    """One attr, as `key=value`."""
    return printable(f"{key}={_attr_text(value)}")


def array_text(value: np.ndarray) -> str:
    """An array on one line, with every digit that matters. A large one shows only its two ends."""
    value = np.ravel(value) if np.size(value) > _MAX_ARRAY_SIZE else np.asarray(value)
    formatter: Any = {"all": str, "object": repr}
    text = np.array2string(value, sys.maxsize, separator=", ", threshold=_MAX_ARRAY_SIZE, formatter=formatter)
    return re.sub(r"\n\s*", " ", text)


def _small_constant(op: Op) -> np.ndarray | None:
    attr = attrs_of(op)
    if op.type != "Const" or attr is None or not op.ground or attr.holds_weights():
        return None
    value = attr.get("value")
    return value if isinstance(value, np.ndarray) and value.size <= _MAX_CONSTANT_SIZE else None


def _explicit_type_attrs(op: Op, attr: Attrs) -> list[str]:
    """The type attrs that were written, and that no input implies, since the inputs are logic variables."""
    if op.ground or is_var(op.inputs) or not attr.schema.known:
        return []
    keys = {arg.type_attr for arg in attr.schema.inputs if attr.has(arg.type_attr)} - attr.free
    for arg, entry in zip(attr.schema.inputs, op.inputs, strict=True):
        if any(getattr(item, "dtype", None) is not None for item in tf.nest.flatten(entry)):
            keys.discard(arg.type_attr)
    return sorted(keys)


def _attr_text(value: object) -> str:
    if isinstance(value, np.ndarray):
        if not 0 < value.size <= _MAX_CONSTANT_SIZE:
            content = repr(value.tolist()).encode() if value.dtype == object else value.tobytes()
            return f"{list(value.shape)} {_elided(content)}"
        text = array_text(value)
        return text if value.dtype.name in _DEFAULT_DTYPES else f"{value.dtype.name}({text})"
    if isinstance(value, tuple):
        return f"({', '.join(map(_attr_text, value))}{',' * (len(value) == 1)})"
    if isinstance(value, FunctionRef) and not value.attr:
        return value.name
    return value.name if isinstance(value, tf.DType) else str(value)


def _elided(content: bytes) -> str:
    return f"...{_checksum(content)}"


def _checksum(content: bytes) -> str:
    return f"#{zlib.crc32(content):08x}"
