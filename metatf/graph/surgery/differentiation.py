"""`mt.gradients`: the derivatives of terms, such as those of a loaded model."""

from __future__ import annotations

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from metatf.errors import TermError
from metatf.graph.program.body import Body, map_ops
from metatf.graph.program.derivatives import derivatives
from metatf.graph.program.inlining import Inliner, any_call
from metatf.graph.program.library import FunctionLibrary
from metatf.graph.targets.function_defs import StoredLibrary
from metatf.graph.targets.live_functions import LiveLibrary
from metatf.graph.targets.saved_gradients import SavedGradients
from metatf.meta.convert.conversion import as_tensor, handle_of
from metatf.meta.terms.core import Op, Tensor, original_of


def gradients(ys: object, xs: object, grad_ys: object = None, **options: object) -> list[Tensor | None]:
    """`tf.gradients` for terms: the derivative of the sum of `ys` by each of `xs`, or `None`."""
    parts = [_terms(ys), _terms(xs, by_handle=True), _terms(grad_ys)]
    if "stop_gradients" in options:
        raise TermError("mt.gradients takes no stop_gradients. Substitute mt.stop_gradient(t) for each t.")
    body = _with_each_eager_value_once(Body(tuple(term for part in parts for term in part), named=False))
    library: FunctionLibrary = StoredLibrary({}, SavedGradients(MetaGraphDef()))
    if any(original_of(op) is not None for op in body.ops):
        library = live = LiveLibrary(for_editing=True)
        body = live.prepared(body)
    # A custom gradient in a stored function can be seen only once its call is inlined.
    inlined = iter(Inliner(library, any_call).inlined(body).results)
    values, variables, upstream = ([next(inlined) for _ in part] for part in parts)
    # A tape's scope lets a later edit recognize the new ops as gradient ops.
    return derivatives(values, variables, upstream, "gradient_tape", **options)  # type: ignore[arg-type]


def _with_each_eager_value_once(body: Body) -> Body:
    """`body`, with one term for each eager variable or tensor. Each `mt(variable)` makes its own."""
    first: dict[int, Op] = {}

    def shared(op: Op) -> Op:
        return first.setdefault(id(op.source[0]), op) if type(op.source) is tuple and not op.flat else op

    return map_ops(body, shared)


def _terms(given: object, by_handle: bool = False) -> list[Tensor]:
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    terms = [
        handle_of(each) if by_handle and isinstance(each, tf.Variable) else as_tensor(each) for each in listed
    ]
    if not all(isinstance(term, Tensor) and term.ground for term in terms):
        raise TermError("mt.gradients takes terms without logic variables. In a rule, call it on the match.")
    return terms
