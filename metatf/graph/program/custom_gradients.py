"""Finds the ops inside a custom gradient. It is written for their formula, and cannot follow a change.

A *wrapper* is the `IdentityN` that `tf.custom_gradient` puts around a function's results and arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from metatf.graph.program.body import Body, Editor, with_attrs
from metatf.meta.convert.gradients import without_closure, wraps_a_gradient, written_inputs
from metatf.meta.terms import is_same, postorder
from metatf.meta.terms.attrs import CUSTOM_GRADIENT
from metatf.meta.terms.core import Op, Tensor, original_of

CAPTURES = "_metatf_captures"
"""For each tensor that the saved gradient of an `IdentityN` reads, its position among the op's inputs."""


def wrappers_in(body: Body) -> list[Op]:
    return list(filter(wraps_a_gradient, body.of_type(["IdentityN"])))


def wrappers_around(body: Body) -> dict[int, list[Op]]:
    """For each op inside a `tf.custom_gradient`, by identity, the wrappers that enclose it."""
    wrappers = wrappers_in(body)
    if not wrappers:
        return {}
    position = {id(op): at for at, op in enumerate(body.ops)}
    # A wrapper's inputs are its function's results and then its arguments. Only results are used.
    results = dict.fromkeys(map(id, wrappers), 1)
    for value in (*(tensor for op in body.ops for tensor in op.flat), *body.results):
        if isinstance(value, Tensor) and id(value.op) in results:
            results[id(value.op)] = max(results[id(value.op)], value.value_index + 1)
    around: dict[int, list[Op]] = {}
    for wrapper in wrappers:
        for op in _inside(wrapper, results[id(wrapper)], position):
            around.setdefault(id(op), []).append(wrapper)
    return around


def _inside(wrapper: Op, results: int, position: dict[int, int]) -> list[Op]:
    """The ops from a wrapper's arguments to its results and its gradient, and their other operands."""
    (written,) = written_inputs(wrapper)
    assert isinstance(written, tuple)
    # Differentiating uses the outputs of some arguments too, so any input but the first may be one.
    arguments = written[1:] or written
    reached = {id(tensor.op) for tensor in arguments}
    earliest = min(position[key] for key in reached)
    inside = []
    # A tensor that the gradient reads may be a derivative that the function computed, unless a stack
    # trace shows that it was made outside.
    slopes = [t for t in wrapper.flat[len(written) :] if is_made_in(t.op, "custom_gradient.py") is not False]
    for op in postorder([*written[:results], *slopes], lambda op: position[id(op)] <= earliest):
        if any(id(tensor.op) in reached for tensor in op.flat):
            reached.add(id(op))
            inside.append(op)
    # The gradient may have its own copy of whatever follows from constants, variables and what it reads.
    known = reached | {id(tensor.op) for tensor in wrapper.flat}
    for op in postorder([tensor for op in inside for tensor in op.flat], lambda op: id(op) in known):
        is_known = (id(tensor.op) in known or tensor.dtype == tf.resource for tensor in op.flat)
        if op.type == "Const" or (op.flat and all(is_known)):
            known.add(id(op))
            inside.append(op)
    return inside


def is_made_in(op: Op, file: str) -> bool | None:
    """Whether code in `file` made a live op, as its stack trace shows; `None` if it has no stack trace."""
    frames = getattr(original_of(op), "traceback", None)
    return any(frame.filename.endswith(file) for frame in frames) if frames else None


def is_dispensable(wrapper: Op) -> bool:
    """Whether the wrapper is TensorFlow's own for `silu` or `tanh`, which only saves memory or digits.

    Any other may differ from the true derivative on purpose, as a straight-through estimator does.
    """
    result, *arguments = written_inputs(wrapper)[0]  # type: ignore[misc]
    op = result.op
    if op.type == "Tanh":
        return result.dtype.name == "float64" and len(arguments) == 1 and is_same(op.flat[0], arguments[0])
    if op.type != "Mul" or not arguments or not is_same(op.flat[0], arguments[0]):
        return False
    gate = op.flat[1].op
    if gate.type != "Sigmoid":
        return False
    # `beta * x`, or `x` where there is no `beta` or a rule took a 1 away.
    logits = gate.flat[0]
    factors = logits.op.flat if logits.op.type == "Mul" and not is_same(logits, arguments[0]) else [logits]
    return all(any(is_same(factor, argument) for argument in arguments) for factor in factors)


def with_true_gradient(wrapper: Op) -> Op:
    """A plain `IdentityN`, through which TensorFlow differentiates the ops inside."""
    return with_attrs(without_closure(wrapper), {CUSTOM_GRADIENT: None, CAPTURES: None})


def with_closures(
    body: Body, closures: Mapping[int, Sequence[Tensor]], wrap: Callable[[Op, Op, list[Tensor]], Op]
) -> Editor:
    """An editor that has rebuilt `body`, and made the tensors that gradients read inputs of their wrappers.

    `closures` has those tensors by wrapper. `wrap` gets a wrapper, its rebuilt copy, and the rebuilt tensors.
    """
    editor, read = Editor(), [tensor for closure in closures.values() for tensor in closure]
    for op in postorder([*read, *body.ops]) if closures else ():
        new = editor.rebuild(op)
        if id(op) in closures:
            editor.ops[id(op)] = wrap(op, new, list(map(editor.tensor, closures[id(op)])))
    return editor
