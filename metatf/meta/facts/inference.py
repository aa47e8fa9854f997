"""The facts of one op's outputs, from those of its inputs. A call is followed into its function."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from metatf.errors import LoadError
from metatf.meta.convert.function_defs import FunctionTerms, called_function
from metatf.meta.facts.fallback import inferred_by_tensorflow
from metatf.meta.facts.propagation import with_constants
from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.core import Op, Tensor, attrs_of
from metatf.meta.terms.dtypes import type_problem
from metatf.meta.terms.symbol import dims_in
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits
from metatf.ops.constants import Constant
from metatf.ops.facts import Facts, Rejected, either
from metatf.ops.families import UNARY, UNDECIDED, decode
from metatf.ops.sizes import Dims, Undecided, Unranked, agreed_shape, shape_from

Outputs = tuple[Facts, ...]

_DECLARED = traits.INPUTS | {"Variable", "VariableV2"}
_WITH_OUTPUT_SHAPES = traits.CONDITIONALS | traits.LOOPS
_CALL_DEPTH = 32
_CALLED_OPS = 200_000
"""With `_CALL_DEPTH`, the limit for following one call, since functions may recurse or branch without end."""


@dataclasses.dataclass
class _CallBudget:
    """How many more ops, and how many more nested calls, inference may follow within one call."""

    ops: int = _CALLED_OPS
    depth: int = _CALL_DEPTH


def infer(op: Op, inputs: Sequence[Facts], budget: _CallBudget | None = None) -> Outputs:
    """The facts of each output of `op`, if its inputs have these. `Rejected` if TensorFlow rejects it.

    An op that TensorFlow does not know, or that holds logic variables, may give fewer than it has outputs.
    """
    recorded = recorded_shapes(op)
    problem = None
    for facts in inputs:
        problem = problem or facts.problem
    for control in op.control_inputs:
        problem = problem or _problem_in(getattr(control, "facts", None))
    try:
        outputs = _from_inputs(op, inputs, recorded, budget)
    except LoadError as error:
        outputs = Rejected.because(str(error))
    if recorded is not None:
        outputs = _with_recorded(op, outputs, recorded)
    if getattr(op.node_def, "fed", False):
        outputs = tuple(facts.shape_alone() for facts in outputs)
    if problem and outputs:
        outputs = tuple(dataclasses.replace(facts, problem=problem) for facts in outputs)
    return outputs


def _problem_in(outputs: Outputs | None) -> str | None:
    if isinstance(outputs, Rejected):
        return outputs.reason
    return outputs[0].problem if outputs else None


def recorded_shapes(op: Op) -> tuple[Dims, ...] | None:
    """The static shapes that a live graph or a file gives an op."""
    if op.shapes is not None:
        return op.shapes
    made = op.source or op.origin
    if made is not None:
        return tuple([dims_in(tensor.shape) for tensor in getattr(made, "outputs", made)])
    attr = attrs_of(op)
    return None if attr is None else attr.shape_hints()


def are_fixed(shapes: Sequence[Dims]) -> bool:
    """Whether no shape has an open size or an unknown rank."""
    return all(dims is not None and None not in dims for dims in shapes)


def output_of(outputs: Outputs, tensor: Tensor) -> Facts:
    """The facts of one tensor among those of its op, as an op that reads it finds them."""
    if tensor.value_index >= len(outputs):
        return Facts(tensor.dtype, Unranked(), problem=getattr(outputs, "reason", None))
    facts = outputs[tensor.value_index]
    if tensor.op.op_def.schema.gives_reference:
        return facts.shape_alone()  # an assignment between two reads may change an open size
    return facts if tensor.given_dtype is None else dataclasses.replace(facts, dtype=tensor.given_dtype)


def _from_inputs(
    op: Op, inputs: Sequence[Facts], recorded: tuple[Dims, ...] | None, budget: _CallBudget | None
) -> Outputs:
    attr, dtypes = attrs_of(op), op.dtypes
    given = [facts.dtype for facts in inputs]
    if attr is None or not attr.ground or dtypes is None or set(map(type, given)) - {tf.DType}:
        if op.type in UNARY and len(inputs) == 1:
            return (Facts(dtypes[0] if dtypes else None, inputs[0].shape),)
        return ()
    if op.type == "Const":
        return _stored(attr, dtypes[0])
    if attr.schema.may_call:
        return _called(op, inputs, recorded, budget or _CallBudget())
    if recorded is None and attr.accepted_dtypes != given:
        if problem := type_problem(op):
            return Rejected.because(problem)
        attr.accepted_dtypes = given
    if op.type in _DECLARED:
        return _declared(attr, dtypes[0], inputs, bool(recorded))
    family = decode(op.type, attr, inputs)
    try:
        return with_constants(family, attr, family.facts(dtypes))
    except UNDECIDED:
        shapes = recorded if recorded and are_fixed(recorded) else inferred_by_tensorflow(attr, inputs)
    if isinstance(shapes, Rejected):
        # TensorFlow saw placeholders for the inputs, so it may wrongly reject an op that needs a variable.
        return shapes if attr.schema.pure else ()
    return with_constants(family, attr, list(map(Facts, dtypes, map(shape_from, shapes))))


def _declared(attr: Attrs, dtype: tf.DType | None, inputs: Sequence[Facts], is_recorded: bool) -> Outputs:
    """The facts of an input or a variable, whose shape is an attr. `inputs` has its default, if any."""
    dims = dims_in(attr.get("shape"))
    if inputs and dims and not is_recorded and not tf.TensorShape(dims).is_compatible_with(inputs[0].dims):
        return Rejected.because(f"A default of shape {inputs[0].dims} does not fit the shape {dims}")
    # Old producers wrote a scalar shape for an unknown one.
    return (Facts(dtype, shape_from(None if dims == () and is_recorded else dims)),)


def _stored(attr: Attrs, dtype: tf.DType | None) -> Outputs:
    dims = attr.stored_dims()
    if dims is None or dtype is tf.variant or dtype is tf.resource:
        return (Facts(dtype, shape_from(dims)),)
    return (Facts(dtype, dims, Constant(lambda: attr["value"], dims=dims)),)


def _with_recorded(op: Op, outputs: Outputs, recorded: tuple[Dims, ...]) -> Outputs:
    """`outputs`, refined by the shapes that the graph or file records, as after a `set_shape`."""
    if not outputs:
        dtypes = op.dtypes or [None] * len(recorded)
        return tuple(map(Facts, dtypes, map(shape_from, recorded)))
    refined = list(outputs)
    for index, (facts, dims) in enumerate(zip(outputs, recorded, strict=False)):
        if dims is not None and dims != facts.shape and dims != facts.dims:
            with contextlib.suppress(Undecided):
                shape = agreed_shape(facts.shape, shape_from(dims))
                refined[index] = facts if shape == facts.shape else dataclasses.replace(facts, shape=shape)
    return tuple(refined)


def _called(
    op: Op, inputs: Sequence[Facts], recorded: tuple[Dims, ...] | None, budget: _CallBudget
) -> Outputs:
    attr, dtypes = op.node_def.attr, op.dtypes or ()
    gives_floats = all(dtype and dtype.is_floating for dtype in dtypes)
    if gives_floats and recorded and are_fixed(recorded) and not all(facts.constant for facts in inputs):
        return ()  # the recorded shapes say nearly all that the function's body would
    names, arguments = _callees(op, inputs)
    results = [_results(called_function(op.node_def, name), arguments, budget) for name in names]
    if results and all([facts.dtype for facts in each] == list(dtypes) for each in results):
        return tuple(functools.reduce(either, alternatives) for alternatives in zip(*results, strict=True))
    declared = attr.get("output_shapes") if op.type in _WITH_OUTPUT_SHAPES else ()
    shapes = map(dims_in, declared) if declared and len(declared) == len(dtypes) else [None] * len(dtypes)
    return tuple(map(Facts, dtypes, map(shape_from, shapes)))


def _callees(op: Op, inputs: Sequence[Facts]) -> tuple[list[str], Sequence[Facts]]:
    """The functions that the op may call for its outputs, and the facts of their arguments."""
    attr = op.node_def.attr
    if attr.schema.is_function:
        return [op.type], inputs
    if op.type in traits.CALLS:
        return [callee.name for callee in attr.functions("f")], inputs
    if op.type in traits.CONDITIONALS:
        branches = [branch for key in attr.schema.function_attrs for branch in attr.functions(key)]
        return [branch.name for branch in branches], inputs[1:]
    return [], ()


def _results(function: FunctionTerms | None, arguments: Sequence[Facts], budget: _CallBudget) -> Outputs:
    """The facts of a function's results for these arguments; none if it cannot be followed."""
    if function is None or len(function.arguments) != len(arguments) or not budget.depth:
        return ()
    found: dict[int, Outputs] = {
        id(op): (facts,) for op, facts in zip(function.arguments, arguments, strict=True)
    }
    ops = postorder(function.results, lambda op: id(op) in found)
    budget.ops -= len(ops)
    if budget.ops < 0:
        return ()
    budget.depth -= 1
    for op in ops:
        found[id(op)] = infer(op, [output_of(found[id(t.op)], t) for t in op.flat], budget)
    budget.depth += 1
    results = tuple(output_of(found[id(tensor.op)], tensor) for tensor in function.results)
    # A branch that is never taken may well be wrong for these arguments.
    return () if any(facts.problem for facts in results) else results
