"""Turns a Python function of tensors into a function of terms, by tracing it in a scratch graph."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from metatf import _tf
from metatf.errors import MetaTFError, TermError
from metatf.meta.convert import live
from metatf.meta.convert.conversion import handle_of, metatize
from metatf.meta.convert.gradients import Gradient, portable, wraps_a_gradient
from metatf.meta.facts import dims_of
from metatf.meta.notation.operator import TFlowMetaOperator, token_for
from metatf.meta.terms.attrs import COLOCATION, Attrs
from metatf.meta.terms.core import Op, Tensor, assemble_op, attrs_of, make_tensor, op_of
from metatf.meta.terms.dtypes import cast_number, constant_value, literal, typed_op
from metatf.meta.terms.keys import identity_of
from metatf.meta.terms.node_def import make_node_def
from metatf.meta.terms.traversal import postorder
from metatf.meta.terms.types import Input, TensorTerm
from metatf.meta.terms.variables import LVAR_DEFAULTS, default_var, is_var

Recipe = Callable[[Callable[[Any], Any]], Any]
"""Computes something in TensorFlow, given a function that turns terms into tensors."""

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.ndarray, np.generic, tf.DType, tf.TensorShape)
_GUESSES = 32
_OPEN_INPUT_HINT = (
    "\nA logic variable is traced with an unknown shape. If the function needs to know more, "
    "call it on the matched tensor, as in lambda m: mt(function)(m[x])."
)
_OPEN_RANK = "rank"
"""A mark among the free attrs of a batched product that tracing chose only because it knew no rank."""


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as a function of terms."""
    function = getattr(function, "python_function", function)

    @functools.wraps(function, updated=())
    def of_terms(*args: object, **kwargs: object) -> object:
        return Deferred(lambda _: function)(*args, **kwargs)

    return of_terms


class Deferred:
    """An object made from terms, such as a distribution. Its methods and attributes give terms."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _evaluate(lambda tensors: getattr(self._recipe(tensors), name))

    def __call__(self, *args: object, **kwargs: object) -> Any:
        result = _evaluate(lambda tensors: self._recipe(tensors)(*tensors(args), **tensors(kwargs)))
        name = kwargs.get("name")
        if name is None or type(result) is not Tensor or result.op.name is not None:
            return result
        op = result.op
        named = typed_op(op.op_def, op.node_def.replace(name=name), op.inputs, op.control_inputs)
        return make_tensor(named, result.value_index)


class _Trace:
    """One run of a recipe. Its nth input of open dtype is traced as `guesses[n]`, or else as `dtype`."""

    def __init__(self, dtype: tf.DType, guesses: dict[int, tf.DType]) -> None:
        self.dtype, self.guesses = dtype, guesses
        self.graph = _tf.FuncGraph("term")
        self.graph.seed = None  # or every trace would draw the same random numbers
        self.stand_ins: dict[Any, tf.Tensor] = {}
        self.terms: dict[str, Any] = {}
        self.open_inputs = 0
        self.given_dtypes: list[tf.DType] = []

    def run(self, recipe: Recipe) -> _Trace:
        with self.graph.as_default(), _tf.AutomaticControlDependencies() as order:
            self.result = recipe(self.tensors)
            self.leaves = [x for x in tf.nest.flatten(self.result) if isinstance(x, tf.Tensor | tf.Operation)]
        effects = [op for op in self.graph.get_operations() if op in order.ops_which_must_run]
        for external, internal in self.graph.captures:
            variable = next((v for v in _tf.watched_variables(self.graph) if v.handle is external), None)
            self.terms[internal.op.name] = metatize(external) if variable is None else handle_of(variable)
        self.roots = live.read([self._operation(leaf) for leaf in self.leaves])
        self.ops = postorder(self.roots)
        reached = set(map(id, self.ops))
        self.effects = [
            op for op in live.read(effects) if op.op_def.schema.has_effect and id(op) not in reached
        ]
        traced = {op.name: Gradient.of(op.source) for op in self.ops if wraps_a_gradient(op)}
        self.gradients = {name: gradient for name, gradient in traced.items() if gradient is not None}
        closures = [metatize(tensor) for gradient in self.gradients.values() for tensor in gradient.closure]
        self.ops = postorder([*closures, *self.roots, *self.effects], lambda op: op.name in self.terms)
        return self

    def _operation(self, leaf: tf.Tensor | tf.Operation) -> tf.Operation:
        if isinstance(leaf, tf.Operation):
            return leaf
        if not isinstance(leaf, _tf.SymbolicTensor) or leaf.graph is not self.graph:
            with self.graph.as_default():
                return self.tensors(metatize(leaf)).op
        return leaf.op

    def tensors(self, value: object) -> Any:
        """A call's argument, with a tensor of the scratch graph for each term in it."""
        if isinstance(value, Deferred):
            return value._recipe(self.tensors)
        if isinstance(value, slice):
            return slice(*self.tensors((value.start, value.stop, value.step)))
        if isinstance(value, dict):
            return {key: self.tensors(item) for key, item in value.items() if not _names_a_node(key, item)}
        if isinstance(value, list | tuple):
            return tf.nest.map_structure(self.tensors, value)
        if isinstance(value, _tf.SymbolicTensor):
            value = metatize(value)
        if not (type(value) is Tensor or is_var(value)):
            return value
        key = value if is_var(value) else identity_of(value)
        if key not in self.stand_ins:
            self.stand_ins[key] = self._stand_in(value)
            self.terms[self.stand_ins[key].op.name] = value
        return self.stand_ins[key]

    def _stand_in(self, term: TensorTerm) -> tf.Tensor:
        dtype = getattr(term, "dtype", None)
        if not isinstance(dtype, tf.DType):
            dtype = self.guesses.get(self.open_inputs, self.dtype)
            self.open_inputs += 1
            return tf.compat.v1.placeholder(dtype, dims_of(term))
        if dtype.base_dtype not in (self.dtype, *self.given_dtypes):
            self.given_dtypes.append(dtype.base_dtype)
        if term.op.type == "Const" and not term.op.node_def.attr.holds_weights():
            return tf.constant(constant_value(term), dtype)
        return tf.compat.v1.placeholder(dtype.base_dtype, dims_of(term))


def _names_a_node(key: object, value: object) -> bool:
    return key == "name" and is_var(value)


def _evaluate(recipe: Recipe) -> Any:
    """What a recipe gives, with a term for each tensor. Any other object stays `Deferred`."""
    trace = _first_valid_trace(recipe)
    if not trace.leaves:
        is_plain = all(isinstance(leaf, _PLAIN) for leaf in tf.nest.flatten(trace.result))
        return trace.result if is_plain else Deferred(recipe)
    # Trace again in float64. That shows which dtypes follow the inputs', and gives the exact constants.
    wide_ops: list[Any] = [None] * len(trace.ops)
    wide_gradients: dict[str, Gradient] = {}
    if trace.open_inputs:
        with contextlib.suppress(TypeError, ValueError):
            wide = _Trace(tf.float64, trace.guesses).run(recipe)
            wide_ops, wide_gradients = _float64_ops(trace.ops, wide.ops), wide.gradients
    copies: dict[int, Op] = {}

    def copy_of(value: Input | Op | tuple[Op, ...]) -> Any:
        if isinstance(value, tuple):
            return tuple(map(copy_of, value))
        op = op_of(value)
        if op.name in trace.terms:
            return op_of(trace.terms[op.name]) if isinstance(value, Op) else trace.terms[op.name]
        return copies[id(op)] if isinstance(value, Op) else make_tensor(copies[id(op)], value.value_index)

    for op, wide_op in zip(trace.ops, wide_ops, strict=True):
        controls = tuple(filter(None, copy_of(op.control_inputs)))
        copies[id(op)] = _unnamed(op, wide_op, copy_of(op.inputs), controls)
        if gradient := trace.gradients.get(op.name):
            closure = copy_of(tuple(map(metatize, gradient.closure)))
            widest = wide_gradients.get(getattr(wide_op, "name", ""), gradient)
            reads_the_same = [t.name for t in widest.closure] == [t.name for t in gradient.closure]
            variants = [gradient, widest] if reads_the_same else [gradient]
            copies[id(op)] = portable(copies[id(op)], closure, *variants)
    roots = iter(trace.roots)

    def result_for(leaf: object) -> object:
        if not isinstance(leaf, tf.Tensor | tf.Operation):
            return leaf
        if isinstance(leaf, tf.Operation):
            return copy_of(next(roots))
        is_own = isinstance(leaf, _tf.SymbolicTensor) and leaf.graph is trace.graph
        term = copy_of(make_tensor(next(roots), leaf.value_index if is_own else 0))
        if not trace.effects:
            return term
        return TFlowMetaOperator("Identity")(term, control_inputs=copy_of(tuple(trace.effects)))

    return tf.nest.map_structure(result_for, trace.result)


def _float64_ops(ops: list[Op], wide: list[Op]) -> list[Any]:
    """Each op's counterpart in the float64 trace, which may add casts of constants and a `Tanh` gradient."""
    types = [op.type for op in ops]
    if [op.type for op in wide] == types:
        return wide
    casts = {id(op): id(op.flat[0].op) for op in wide if cast_number(op) is not None}
    extra = {id(op) for op in wide if wraps_a_gradient(op) and op.flat[0].op.type == "Tanh"}
    extra.update(casts.values())
    paired = [op for op in wide if id(op) not in extra]
    is_alike = ["Const" if id(op) in casts else op.type for op in paired] == types
    return paired if is_alike else [None] * len(ops)


def _first_valid_trace(recipe: Recipe) -> _Trace:
    """Trace inputs of open dtype as float32. Failing that, try another input's dtype, then int and bool."""
    first = _Trace(tf.float32, {})
    try:
        return first.run(recipe)
    except MetaTFError:
        raise
    except AttributeError as error:
        if not first.stand_ins or "object has no attribute '__" not in str(error):
            raise
        raise TermError(f"TensorFlow has no such operator for these operands: {error}") from error
    except (TypeError, ValueError) as error:
        for dtype in first.given_dtypes if first.open_inputs else ():
            with contextlib.suppress(TypeError, ValueError):
                return _Trace(dtype, {}).run(recipe)
        for guesses in itertools.islice(_guesses(first.open_inputs), _GUESSES):
            with contextlib.suppress(TypeError, ValueError):
                return _Trace(tf.float32, guesses).run(recipe)
        hint = _OPEN_INPUT_HINT if first.open_inputs else ""
        raise TermError(f"TensorFlow rejects this call: {error}{hint}") from error


def _guesses(inputs: int) -> Iterator[dict[int, tf.DType]]:
    for count in range(1, inputs + 1):
        for chosen in itertools.combinations(reversed(range(inputs)), count):
            yield from (dict.fromkeys(chosen, dtype) for dtype in (tf.int32, tf.bool))


def _unnamed(op: Op, wide_op: Op | None, inputs: tuple[Any, ...], controls: tuple[Op, ...]) -> Op:
    """A traced op as a user would have written it. `wide_op` is the same op in the float64 trace."""
    attr, schema = op.node_def.attr, op.op_def.schema
    if wide_op is not None and op.type == "Const" and not controls:
        value = attr["value"]
        exact = wide_op.node_def.attr["value"] if wide_op.type == "Const" else cast_number(wide_op)
        if exact is not None and (value.dtype != exact.dtype or value.dtype == np.int32):
            return literal(exact, value).op
    given = {k: v for k, v in attr.given.items() if k not in schema.inferred and k != COLOCATION}
    types = [key for key in given if schema.kinds.get(key) == "type"]
    weak = _differing(op, wide_op, types)
    name = default_var() if "names" in LVAR_DEFAULTS.get() and op.type != "Const" else None
    free = weak.union(attr.tracing_attrs())
    if op.type == "BatchMatMulV2" and None in map(dims_of, op.flat):
        free |= {_OPEN_RANK}
    attr, node = Attrs(op.op_def, given, free), op.node_def
    node = make_node_def(op.type, name, attr, node.device, token_for(schema), node.library)
    typed = typed_op(op.op_def, node, inputs, controls)
    # A random op is never retyped, so its users get a fixed dtype. Reopen those that followed the inputs.
    attr = typed.node_def.attr
    followers = _differing(op, wide_op, schema.inferred) - attr.free
    if not followers:
        return typed
    node = typed.node_def.replace(attr=attr.updated({}, attr.free | followers))
    return assemble_op(op.op_def, node, typed.inputs, controls)


def _differing(op: Op, wide_op: Op | None, keys: Iterable[str]) -> frozenset[str]:
    """The attrs among `keys` that have other values in the float64 trace."""
    if wide_op is None:
        return frozenset()
    return frozenset(key for key in keys if wide_op.node_def.attr.get(key) != op.node_def.attr.get(key))


def may_be_matmul(op: Op) -> bool:
    """Whether `op` is a `tf.matmul` that was traced with no ranks, and is a `MatMul` for two matrices."""
    attr = attrs_of(op)
    return attr is not None and _OPEN_RANK in attr.free


def as_matmul(op: Op, dtype: tf.DType | None) -> Op:
    """For an op that `may_be_matmul`, the `MatMul` of two matrices; or the op, if it has to conjugate."""
    node = op.node_def
    flips = {"transpose_a": node.attr["adj_x"], "transpose_b": node.attr["adj_y"]}
    if any(flips.values()) and getattr(dtype, "is_complex", False):
        return op
    options = {"name": node.name, "device": node.device, "control_inputs": op.control_inputs}
    return TFlowMetaOperator("MatMul")(*op.flat, **flips, **options).op
