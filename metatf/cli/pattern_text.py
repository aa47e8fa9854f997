"""Patterns and rules as text. The syntax is Python's, but the text is only parsed, and never evaluated."""

from __future__ import annotations

import ast
import contextlib
import math
import operator
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from numbers import Number
from typing import TypeAlias

import tensorflow as tf

from metatf import limits, patterns
from metatf._text import truncated
from metatf.errors import MetaTFError, TermError
from metatf.meta import MetaOpDefLibrary, TFlowMetaOp, TFlowMetaOpDef, TFlowMetaOperator, mt, var
from metatf.meta.convert import as_tensor
from metatf.meta.terms import Attr, TensorTerm, Term, op_of
from metatf.ops import suggestion
from metatf.rewriting import Rule

OpTypes = Mapping[str, TFlowMetaOpDef]
"""The op types of a model, among which may be some that this TensorFlow does not know."""

_DTYPES = """bool string bfloat16 float16 float32 float64 complex64 complex128 int8 int16 int32 int64
    uint8 uint16 uint32 uint64 qint8 qint16 qint32 quint8 quint16"""
_CONSTANTS = {"inf": math.inf, "nan": math.nan} | {name: tf.as_dtype(name) for name in _DTYPES.split()}
_OPERATORS: dict[type, Callable[..., _Built]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.MatMult: operator.matmul, ast.BitAnd: operator.and_, ast.BitOr: operator.or_,
    ast.BitXor: operator.xor, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt,
    ast.GtE: operator.ge, ast.USub: operator.neg, ast.Invert: operator.invert,
}  # fmt: skip
_ARROW_OR_STRING = re.compile(r"""->|"(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?""")
_NOT_A_VARIABLE = re.compile(r"true|false|none|[A-Z][A-Z_]{2,}")
_INTEGER_BITS = 64


_Built: TypeAlias = "Term | Attr | complex | list[_Built]"
"""What a piece of the text stands for."""


def _gelu(x: TensorTerm, in_pattern: bool, options: dict[str, _Built]) -> Term:
    approximate = options.pop("approximate", None)
    if options or not (in_pattern or isinstance(approximate, bool | None)):
        raise TermError("gelu() has one option, approximate=True.")
    return patterns.gelu(x, approximate) if in_pattern else mt.nn.gelu(x, approximate=bool(approximate))


def _silu(x: TensorTerm, in_pattern: bool, options: dict[str, _Built]) -> Term:
    """A pattern also matches `tf.nn.silu`. A replacement cannot use it: files hold no custom gradients."""
    if options:
        raise TermError("silu() and swish() have no options.")
    return patterns.any_of(mt.nn.silu(x), x * mt.sigmoid(x)) if in_pattern else x * mt.sigmoid(x)


_ACTIVATIONS = {"gelu": _gelu, "silu": _silu, "swish": _silu}
"""The common activations that are several ops. A replacement can build these."""
_FORMS = {name: getattr(patterns, name) for name in patterns.__all__ if name not in _ACTIVATIONS}


def parse_pattern(text: str, op_types: OpTypes) -> Term | tuple[Term, ...]:
    """The term, or tuple of terms, that `text` spells. A bare op type stands for every op of that type."""
    with _reading(text):
        if len(_sides(text)) > 1:
            raise TermError("this is a rule. Give only what is left of '->'.")
        return _Builder(op_types).pattern(_parsed(text))


def parse_rule(text: str, op_types: OpTypes) -> Rule:
    """The rule that `PATTERN -> REPLACEMENT` spells, named by its text."""
    with _reading(text):
        sides = _sides(text)
        if len(sides) != 2:
            raise TermError("a rule has one arrow, as in 'log(exp(x)) -> x'. Quote it for the shell.")
        before, after = map(_parsed, sides)
        if isinstance(before, ast.Name) and isinstance(after, ast.Name):
            raise TermError("give the ops their inputs, as in 'relu(x) -> elu(x)'.")
        builder = _Builder(op_types)
        return Rule(builder.pattern(before), builder.outputs(after), name=" ".join(text.split()))


@contextlib.contextmanager
def _reading(text: str) -> Iterator[None]:
    shown = repr(truncated(text, 80))
    try:
        if len(text) > limits.PATTERN_CHARACTERS:
            raise TermError(f"it may have {limits.PATTERN_CHARACTERS:,} characters at most.")
        yield
    except (MetaTFError, TypeError, ValueError, ArithmeticError) as error:
        raise TermError(f"Cannot read {shown}: {error}") from error


def _sides(text: str) -> list[str]:
    arrows = [found.start() for found in _ARROW_OR_STRING.finditer(text) if found[0] == "->"]
    return [text[start + 2 : end] for start, end in zip([-2, *arrows], [*arrows, len(text)], strict=True)]


def _parsed(text: str) -> ast.expr:
    too_deep = TermError(f"it may nest {limits.PATTERN_NESTING} deep at most.")
    text = " ".join(text.strip().splitlines())
    if not text:
        raise TermError("a pattern, and each side of a rule, must not be empty.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text, mode="eval").body
    except (RecursionError, MemoryError):  # how Python's parser says that its own stack is full
        raise too_deep from None
    except SyntaxError as error:
        if "too many nested" in error.msg:
            raise too_deep from None
        place = text[error.offset - 1 :][:20] if error.offset else ""
        raise TermError(f"{error.msg.rstrip('.?')}, at {repr(place) if place else 'the end'}.") from None
    level: list[ast.AST] = [tree]
    for _ in range(limits.PATTERN_NESTING + 1):
        below = (child for node in level for child in ast.iter_child_nodes(node))
        level = [child for child in below if isinstance(child, ast.expr | ast.keyword)]
    if level:
        raise too_deep
    return tree


class _Builder:
    """Turns a syntax tree, whose depth is already checked, into terms."""

    def __init__(self, op_types: OpTypes) -> None:
        self.op_types = op_types
        self.in_pattern = False
        self.output_count = 0

    def pattern(self, node: ast.expr) -> Term | tuple[Term, ...]:
        if isinstance(node, ast.Name):  # a lone variable would match everything, which nobody means
            node = ast.Call(node, [ast.Constant(...)], [])
        self.in_pattern = True
        built = self.outputs(node)
        self.in_pattern = False
        return built

    def outputs(self, node: ast.expr) -> Term | tuple[Term, ...]:
        if isinstance(node, ast.Tuple):
            return tuple(as_tensor(self.value(item)) for item in node.elts)
        value = self.value(node)
        return value if isinstance(value, TFlowMetaOp) else as_tensor(value)

    def value(self, node: ast.expr) -> _Built:
        match node:
            case ast.Constant(value) if value is not Ellipsis:
                return _bounded(value)
            case ast.Name(name):
                return _CONSTANTS[name] if name in _CONSTANTS else var(None if name == "_" else name)
            case ast.Attribute(ast.Name("tf"), name) if name in _CONSTANTS:
                return _CONSTANTS[name]
            case ast.List(items) | ast.Tuple(items):
                return [self.value(item) for item in items]
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.value(operand)
            case ast.UnaryOp(symbol, operand) if type(symbol) in _OPERATORS:
                return _applied(_OPERATORS[type(symbol)], self.value(operand))
            case ast.BinOp(a, sign, b) | ast.Compare(a, [sign], [b]) if type(sign) in _OPERATORS:
                return _applied(_OPERATORS[type(sign)], self.value(a), self.value(b))
            case ast.Compare(_, [ast.Eq() | ast.NotEq()]):
                raise TermError("write equal(a, b) or not_equal(a, b), not == or !=.")
            case ast.Call():
                return self.call(node, 0)
            case ast.Subscript(ast.Call() as call, ast.Constant(int(index))) if not isinstance(index, bool):
                return self.call(call, index, is_indexed=True)
            case ast.Subscript():
                raise TermError("an index picks an op's output, as in unpack(x, num=2)[1]. It cannot slice.")
        raise TermError(
            f"{ast.unparse(node)[:40]!r} is not an op call, an operator, a variable, a number or a list."
        )

    def call(self, node: ast.Call, index: int, is_indexed: bool = False) -> _Built:
        match node.func:
            case ast.Name(name) if (name in _FORMS or name in _ACTIVATIONS) and name not in self.op_types:
                if is_indexed:
                    raise TermError(f"{name}() is not an op, so it has no outputs to index.")
                return self.form(name, node)
            case ast.Name(name) | ast.Attribute(ast.Name("mt"), name):
                op_def = self.op_def(name)
            case ast.Call(ast.Name("TFlowMetaOperator"), [ast.Constant(str(name))], []):
                op_def = self.op_types.get(name) or TFlowMetaOpDef(name)
            case other:
                raise TermError(
                    f"{ast.unparse(other)[:40]!r} is not a raw op's name. `metatf ops` looks them up."
                )
        if _has_only_ellipsis(node):
            if not self.in_pattern:
                raise TermError(f"a replacement cannot build {name}(...). Spell out its inputs.")
            op = TFlowMetaOp(op_def, var(), var())
        else:
            apply = TFlowMetaOperator(op_def, value_index=0)  # so that it makes one output, not all
            op = op_of(apply(*map(self.value, node.args), **self.keywords(node)))
        self.output_count += len(op.dtypes or ())
        if self.output_count > limits.OUTPUTS_PER_OP:
            raise TermError(f"its ops may have {limits.OUTPUTS_PER_OP:,} outputs in all.")
        return op if op.dtypes == () and not is_indexed else op.output(index)

    def form(self, name: str, node: ast.Call) -> _Built:
        """A pattern form, a layer or an activation."""
        arguments = [var()] if _has_only_ellipsis(node) else list(map(self.value, node.args))
        if name in _FORMS:
            return _FORMS[name](*arguments, **self.keywords(node))
        if len(arguments) != 1:
            raise TermError(f"{name}() takes one tensor, and gives one.")
        return _ACTIVATIONS[name](as_tensor(arguments[0]), self.in_pattern, self.keywords(node))

    def keywords(self, node: ast.Call) -> dict[str, _Built]:
        found = {}
        for keyword in node.keywords:
            if keyword.arg is None or keyword.arg in found:
                raise TermError("give each attr once, as name=value.")
            # As a variable, `padding=SAME` or `transpose_a=true` would quietly match every value.
            if isinstance(keyword.value, ast.Name) and _NOT_A_VARIABLE.fullmatch(word := keyword.value.id):
                meant = f'"{word}"' if word.isupper() else word.title()
                raise TermError(f"write {keyword.arg}={meant}, or choose another name for the variable.")
            found[keyword.arg] = self.value(keyword.value)
        return found

    def op_def(self, name: str) -> TFlowMetaOpDef:
        """The op of this name, also in lower case and with underscores between its words."""
        if name in self.op_types:
            return self.op_types[name]
        lower = name.replace("_", "").lower()
        registered = MetaOpDefLibrary.lower_op_name_to_raw
        exact = TFlowMetaOpDef(name if TFlowMetaOpDef(name).schema.known else registered.get(lower, name))
        if exact.schema.known:
            return exact
        for op_type, op_def in self.op_types.items():
            if op_type.replace("_", "").lower() == lower:
                return op_def
        # TensorFlow's function `reduce_sum` is the op `Sum`.
        near = lower.removeprefix("reduce")
        known = [*registered, *_FORMS, *_ACTIVATIONS, *self.op_types]
        hint = suggestion(near, [near] if near in registered else known) or " `metatf ops` looks them up."
        raise TermError(f"there is no op {name!r}.{hint}")


def _has_only_ellipsis(call: ast.Call) -> bool:
    """Whether the call is `name(...)`, which stands for any inputs and attrs."""
    return [getattr(argument, "value", None) for argument in call.args] == [...] and not call.keywords


def _applied(apply: Callable[..., _Built], *operands: _Built) -> _Built:
    """Apply an operator. On two numbers it gives a number, as it would in a rule written in Python."""
    operands = tuple(each if isinstance(each, Number) else as_tensor(each) for each in operands)
    if not all(isinstance(each, Number) for each in operands):
        return apply(*operands)
    if apply is operator.pow and isinstance(operands[1], int) and operands[1] > _INTEGER_BITS:
        # Use floats: they overflow at once, where a huge integer power would fill the memory.
        return apply(operator.mul(operands[0], 1.0), operands[1])
    return _bounded(apply(*operands))


def _bounded(value: _Built) -> _Built:
    if isinstance(value, int) and value.bit_length() > _INTEGER_BITS:
        raise TermError(f"an integer may have {_INTEGER_BITS} bits at most. Write a float, such as 1e20.")
    return value
