"""`Reference`: what two programs give when their arithmetic is done in a wider dtype.

Inputs, variables, calls, casts and effects keep their dtypes, so a widened copy runs just as the original
does, under the same names. Its results are rounded once, at the end.
"""

from __future__ import annotations

import contextlib
import functools
import math
from typing import TypeVar

import numpy as np
import tensorflow as tf

from metatf.errors import TargetError
from metatf.graph.program import Body, Editor, tidied
from metatf.graph.targets import map_bodies
from metatf.meta import mt
from metatf.meta.terms import SHAPE_HINT, Attr, Identity, Op, Tensor, identity_of, make_op
from metatf.ops import traits
from metatf.running import Arrays, Run, Runner
from metatf.verification.comparison import epsilon
from metatf.verification.pairing import Pair

SomeTarget = TypeVar("SomeTarget")

_WIDER = {
    tf.float16: tf.float32,
    tf.bfloat16: tf.float32,
    tf.float32: tf.float64,
    tf.complex64: tf.complex128,
}
_MOST_WEIGHTS = 2**22
"""A larger model has no reference, which would hold its weights again at twice their size."""


class Reference(contextlib.ExitStack):
    """The widened copies of a pair. Each is built when it is first asked for."""

    def __init__(self, pair: Pair) -> None:
        super().__init__()
        self._pair = pair
        self._copies: dict[tuple[Runner, int | None], Pair | None] = {}

    def results(self, runner: Runner, run: Run, seed: int | None = None) -> Arrays:
        """What one of the pair's runners gives in place of the first one's `run`; nothing if it cannot tell.

        With a `seed`, its constants are moved by as much as they may have been rounded.
        """
        if (runner, seed) not in self._copies:
            self._copies[runner, seed] = self._new_copy(runner, seed)
        copy = self._copies[runner, seed]
        results = copy.results(run, copy.run_after(run)) if copy else ()
        return {each.name: each.after for each in results if not isinstance(each.after, str)}

    def _new_copy(self, runner: Runner, seed: int | None) -> Pair | None:
        if runner.copy_with is None or sum(map(_weight_count, runner.ops)) > _MOST_WEIGHTS:
            return None
        with contextlib.suppress(TargetError):
            copy = runner.copy_with(optimize=False, edit=functools.partial(widened, seed=seed))
            self.enter_context(copy)
            return Pair(self._pair.before, copy, self._pair.by_keyword and runner is self._pair.after)
        return None


def _weight_count(op: Op) -> int:
    if op.type in ("Const", "ReadVariableOp"):
        return math.prod(size or 1 for size in op.outputs[0].shape.dims or ())
    return op.node_def.attr["shape"].num_elements() or 0 if op.type in traits.VARIABLES else 0


def widened(target: SomeTarget, seed: int | None = None) -> SomeTarget:
    """A copy in which each op that only computes does so in the next wider dtype, if it has that."""
    rng = None if seed is None else np.random.default_rng(seed)
    return map_bodies(target, functools.partial(_widened_body, rng=rng))


def _widened_body(body: Body, rng: np.random.Generator | None) -> Body:
    editor = Editor()
    unrounded: dict[Identity, Tensor] = {}

    def operand(tensor: Tensor, dtype: tf.DType | None) -> Tensor:
        if dtype is None:
            return tensor
        return unrounded[key] if (key := identity_of(tensor)) in unrounded else mt.Cast(tensor, DstT=dtype)

    for old in body.ops:
        op = editor.rebuild(old)
        if not (changes := _wider_attrs(op, rng)):
            continue
        arguments = zip(op.op_def.schema.inputs, map(tf.nest.flatten, op.inputs), strict=True)
        flat = tuple(operand(t, changes.get(arg.type_attr)) for arg, tensors in arguments for t in tensors)
        node_def = op.node_def.replace(name=None, attr=op.node_def.attr.updated(changes | {SHAPE_HINT: None}))
        new = make_op(op.op_def, node_def, flat, op.control_inputs)
        for narrow, wide in zip(op.outputs, new.outputs, strict=True):
            rounded = wide if wide.dtype == narrow.dtype else mt.Cast(wide, DstT=narrow.dtype)
            unrounded |= {} if rounded is wide else {identity_of(rounded): wide}
            editor.replace(old, narrow.value_index, rounded)
    return tidied(body, editor.finish(body))


def _wider_attrs(op: Op, rng: np.random.Generator | None) -> dict[str, Attr]:
    """The attrs that make an op compute in a wider dtype; none if it must stay as it is."""
    schema, attr = op.op_def.schema, op.node_def.attr
    gives_numbers = all(t.dtype.is_numeric or t.dtype.is_bool for t in op.outputs) if schema.known else False
    if not schema.pure or schema.may_call or not gives_numbers or op.type in ("Cast", "Bitcast"):
        return {}
    dtypes = {key: _WIDER.get(attr[key]) for key, kind in schema.kinds.items() if kind == "type"}
    changes: dict[str, Attr] = {key: new for key, new in dtypes.items() if new and schema.allows(key, new)}
    if op.type != "Const" or not changes:
        # An op with no such operand, such as a seeded draw, would give other values in another dtype.
        return {} if schema.inferred.isdisjoint(changes) else changes
    value = attr["value"].astype(_WIDER[attr["dtype"]].as_numpy_dtype)
    if rng is not None:
        moved = value * (1 + epsilon(attr["value"]) / 2 * rng.choice([-1, 1], value.shape))
        value = np.where(value == np.round(value), value, moved).astype(value.dtype)
    return changes | {"value": value}
