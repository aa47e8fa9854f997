"""The ways from an argument to a constrained value, and which tensors are powers of that value."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf
from kanren import run

from metatf.meta import TFlowMetaTensor, mt, var
from metatf.ops import traits
from metatf.patterns import any_of
from metatf.probability.elements import Focus, Graph
from metatf.probability.models import Dims, Key, dims_of, key_of, size_of
from metatf.probability.runtime import tfp
from metatf.relations import matcho

if TYPE_CHECKING:
    from tensorflow_probability.python.bijectors import Bijector

OTHER, ZERO = -1, -2
"""In place of an index: an element that does not depend on the argument, and one that is a constant zero."""


@dataclasses.dataclass(frozen=True)
class Link:
    """How a constrained value `u` follows from an argument."""

    op: str
    """The op that gives `u`. A softmax is taken of the argument and a zero."""
    reference: float
    """A value of the argument at which a positive `u` is 1, and any other is well inside its support."""
    zero_first: bool = False

    def limits(self, support: str, power: float) -> tuple[float, float]:
        """The arguments between which double precision tells `u ** power` from the ends of its support."""
        far = 60 / max(abs(power), 1)
        if self.op == "Identity":
            ends = {"real": (-math.inf, math.inf), "positive": (math.exp(-far), math.exp(far))}
            return ends.get(support, (math.exp(-far), 1 - 1e-12))
        # Further out, TFP's sigmoid is an approximation, and the largest share of a softmax rounds to 1.
        return {"Exp": (-far, far), "Softplus": (-far, math.exp(far))}.get(self.op, (-8, 8))

    def bijector(self, power: float, dtype: tf.DType) -> Bijector | None:
        """The map from the argument to `u ** power`, unless that is the identity."""
        bijectors = tfp().bijectors
        if self.op == "Softmax":
            return _softmax(self.zero_first)
        steps = [] if self.op == "Identity" else [getattr(bijectors, self.op)()]
        if power != 1:
            to_log = [] if self.op == "Exp" else [bijectors.Log(), *steps]
            steps = [bijectors.Exp(), bijectors.Scale(tf.constant(power, dtype)), *to_log]
        return bijectors.Chain(steps) if len(steps) > 1 else next(iter(steps), None)


LINKS = {
    "real": [Link("Identity", 1.0)],
    "positive": [Link("Identity", 1.0), Link("Exp", 0.0), Link("Softplus", math.log(math.e - 1))],
    "unit": [Link("Identity", 0.5), Link("Sigmoid", 0.0)],
    "simplex": [Link("Identity", math.nan), Link("Softmax", 0.0), Link("Softmax", 0.0, zero_first=True)],
}
"""The links for each support. The reference on a simplex is its centre, which depends on its size."""


def _softmax(zero_first: bool) -> Bijector:
    """Its Jacobian is that of all but one of the shares. `SoftmaxCentered` adds a constant to that."""
    padding, kept, fixed = (
        ([1, 0], slice(1, None), slice(1)) if zero_first else ([0, 1], slice(-1), slice(-1, None))
    )

    def padded(x: tf.Tensor) -> tf.Tensor:
        return tf.pad(x, [[0, 0]] * (x.shape.rank - 1) + [padding])

    def resized(by: int) -> dict[str, Callable[..., tf.Tensor | tf.TensorShape]]:
        way = "forward" if by > 0 else "inverse"
        return {
            f"{way}_event_shape_fn": lambda shape: shape[:-1].concatenate([shape[-1] + by]),
            f"{way}_event_shape_tensor_fn": lambda shape: tf.concat([shape[:-1], shape[-1:] + by], 0),
        }

    return tfp().bijectors.Inline(
        forward_fn=lambda x: tf.nn.softmax(padded(x)),
        inverse_fn=lambda u: tf.math.log(u[..., kept]) - tf.math.log(u[..., fixed]),
        forward_log_det_jacobian_fn=lambda x: tf.reduce_sum(tf.nn.log_softmax(padded(x)), -1),
        inverse_log_det_jacobian_fn=lambda u: -tf.reduce_sum(tf.math.log(u), -1),
        forward_min_event_ndims=1,
        **resized(1),
        **resized(-1),
    )


def stabilized(graph: Graph, term: TFlowMetaTensor) -> TFlowMetaTensor | None:
    """The sigmoid or softplus inside the form that TFP's bijectors give it, with a branch for the tail."""
    if term.op.type != "SelectV2":
        return None
    x, cutoff, plain = var(), var(), term.op.flat[2]
    forms = [(mt.exp(x), mt.sigmoid(x)), (mt.log1p(mt.exp(x)), mt.softplus(x))]
    cutoffs = run(
        1, cutoff, matcho(any_of(*(mt.selectv2(mt.less(x, cutoff), *form) for form in forms)), term)
    )
    number = graph.number(cutoffs[0]) if cutoffs else None
    return plain if number is not None and number <= -9 else None


def _written_out(link: Link, term: TFlowMetaTensor) -> TFlowMetaTensor | None:
    """The argument of the link's op, if `term` is that op's formula."""
    x = var()
    if (link.op, term.op.type) == ("Sigmoid", "RealDiv"):
        formula = any_of(1 / (1 + mt.exp(-x)), mt.exp(x) / (1 + mt.exp(x)))
    elif link.op == "Softplus" and term.op.type in ("Log", "Log1p"):
        formula = any_of(mt.log(1 + mt.exp(x)), mt.log1p(mt.exp(x)))
    else:
        return None
    return next(iter(run(1, x, matcho(formula, term))), None)


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """What a tensor is in terms of `u`. `indices` says which element of `u` each of its own goes with."""

    kind: str
    """It is "power" for `factor * u ** power`, "log" for its logarithm, or "raw" for the argument itself."""
    indices: np.ndarray
    power: float = 1.0
    has_factor: bool = False

    def changed(self, kind: str | None = None, by: float = 1.0, factor: bool = False) -> Form:
        indices = np.maximum(self.indices, OTHER)
        return Form(kind or self.kind, indices, self.power * by, self.has_factor or factor)


_POWERS = {"Abs": 1.0, "Inv": -1.0, "Reciprocal": -1.0, "Rsqrt": -0.5, "Sqrt": 0.5, "Square": 2.0}


class Forms:
    """The form of each tensor that has one, under one link."""

    def __init__(self, focus: Focus, link: Link, support: str) -> None:
        self._focus, self._graph, self._link = focus, focus.graph, link
        self._support = support
        indices = np.full(focus.argument.shape.dims, OTHER)
        indices.flat[focus.block.elements] = np.arange(focus.size)
        kind = {"Identity": "power", "Exp": "log"}.get(link.op, "raw")
        self._forms: dict[Key, Form] = {key_of(focus.argument): Form(kind, indices)}
        for term in (output for op in self._graph.ops if op.flat for output in op.outputs):
            if term in focus.inside and size_of(term) is not None and (form := self._find(term)) is not None:
                self._forms[key_of(term)] = form

    def power(self, term: TFlowMetaTensor, dims: Dims, after: str | None = None) -> Form | None:
        """A tensor, or an op of it, as powers of `u` in all of its elements, broadcast to `dims`."""
        form = self._forms.get(key_of(term))
        form = self._unary(after, form) if form and after else form
        if form is None or form.kind != "power" or np.any(form.indices < 0):
            return None
        return dataclasses.replace(form, indices=np.broadcast_to(form.indices, dims))

    def _find(self, term: TFlowMetaTensor) -> Form | None:
        op = term.op
        if (plain := stabilized(self._graph, term)) is not None:
            return self._forms.get(key_of(plain))
        if (x := _written_out(self._link, term)) is not None and key_of(x) in self._forms:
            return self._unary(self._link.op, self._forms[key_of(x)]) if dims_of(x) == dims_of(term) else None
        if self._graph.moves(term) is not None:
            return self._moved(term)
        forms = [self._forms.get(key_of(tensor)) for tensor in op.flat]
        if any(form is None and t in self._focus.inside for form, t in zip(forms, op.flat, strict=True)):
            return None
        if self._support == "real":
            return None  # the laws of powers do not hold for negative numbers
        known = [form for form in forms if form is not None]
        if len(forms) == 1:
            return self._unary(op.type, known[0])
        if len(forms) != 2 or op.type not in traits.BROADCASTING:
            return None
        if len(known) == 2:
            form = _of_two(op.type, *known)
        else:
            other = op.flat[0] if forms[0] is None else op.flat[1]
            form = _with_other(op.type, known[0], self._graph.number(other), is_second=forms[0] is None)
        return form and dataclasses.replace(form, indices=np.broadcast_to(form.indices, term.shape.dims))

    def _moved(self, term: TFlowMetaTensor) -> Form | None:
        indices, forms = np.full(term.shape.dims, ZERO), []
        for move in self._graph.moves(term) or ():
            if move.source not in self._focus.inside:
                indices.flat[move.targets] = ZERO if self._graph.number(move.source) == 0 else OTHER
            elif (form := self._forms.get(key_of(move.source))) is not None:
                indices.flat[move.targets] = form.indices.ravel()[move.origins]
                forms.append(form)
            else:
                return None
        if len({(form.kind, form.power) for form in forms}) != 1:
            return None
        return Form(forms[0].kind, indices, forms[0].power, any(form.has_factor for form in forms))

    def _unary(self, op_type: str, form: Form) -> Form | None:
        if op_type in ("LogSoftmax", "Softmax"):
            shares = self._softmax(form)
            return shares and shares.changed("log" if op_type == "LogSoftmax" else "power")
        if form.kind == "raw":
            return form.changed("power") if op_type == self._link.op else None
        if form.kind == "log":
            return {"Exp": form.changed("power"), "Neg": form.changed(by=-1)}.get(op_type)
        if op_type in _POWERS:
            return form.changed(by=_POWERS[op_type])
        return form.changed("log") if op_type == "Log" else None

    def _softmax(self, form: Form) -> Form | None:
        if self._support != "simplex":
            return None
        if form.kind == "log":  # the shares add up to 1 already, if they are whole vectors
            return (
                form
                if form.power == 1 and not form.has_factor and vector_groups(form.indices) is not None
                else None
            )
        width, zero = form.indices.shape[-1], 0 if self._link.zero_first else -1
        groups = vector_groups(np.delete(form.indices, zero, -1))
        if form.kind != "raw" or groups is None or np.any(form.indices[..., zero] != ZERO):
            return None
        return Form("power", groups[..., None] * width + np.arange(width))


def vector_groups(indices: np.ndarray) -> np.ndarray | None:
    """Which vector of the value each last axis is, if each is one whole vector in its own order."""
    width = indices.shape[-1]
    if not width or np.any(indices < 0):
        return None
    groups = indices[..., 0] // width
    return groups if np.array_equal(indices, groups[..., None] * width + np.arange(width)) else None


def _of_two(op_type: str, a: Form, b: Form) -> Form | None:
    if a.kind != b.kind or np.any(np.maximum(a.indices, OTHER) != np.maximum(b.indices, OTHER)):
        return None
    if a.kind == "power" and op_type in traits.SUMS and a.power == b.power:
        return a.changed(factor=True)
    signs = {"power": {"Mul": 1, "RealDiv": -1}, "log": {"Add": 1, "AddV2": 1, "Sub": -1}}.get(a.kind, {})
    if op_type not in signs or a.power + signs[op_type] * b.power == 0:
        return None
    return a.changed(by=1 + signs[op_type] * b.power / a.power, factor=b.has_factor)


def _with_other(op_type: str, form: Form, number: float | None, is_second: bool) -> Form | None:
    """The form of an op between a form and a tensor that is free of the argument, and perhaps one number."""
    if (op_type == "Mul" and number == 1) or (op_type in traits.SUMS and number == 0):
        return form
    if form.kind == "power" and op_type in ("Mul", "RealDiv"):
        return form.changed(by=-1 if op_type == "RealDiv" and is_second else 1, factor=number != 1)
    if form.kind == "log" and (op_type in traits.SUMS or op_type == "Sub"):
        return form.changed(by=-1 if op_type == "Sub" and is_second else 1, factor=number != 0)
    if not number or (is_second and op_type != "Mul"):
        return None
    by = {("power", "Pow"): number, ("log", "Mul"): number, ("log", "RealDiv"): 1 / number}
    return form.changed(by=by[form.kind, op_type]) if (form.kind, op_type) in by else None
