"""Makes the custom gradients of live bodies portable, so that in a copy they read the copy's tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import tensorflow as tf

from metatf.graph.program.body import Body, Editor, map_ops, placeholder, tidied, with_name
from metatf.graph.program.calls import CALLERS, functions_of, with_types
from metatf.graph.program.library import FunctionLibrary
from metatf.meta.convert.conversion import metatize
from metatf.meta.convert.gradients import (
    Gradient,
    as_seen_in,
    is_registered,
    portable,
    refusing,
    wraps_a_gradient,
)
from metatf.meta.facts import Dims, dims_of
from metatf.meta.terms import postorder, with_inputs
from metatf.meta.terms.attrs import CUSTOM_GRADIENT
from metatf.meta.terms.core import Op, Tensor, make_op, original_of


@dataclasses.dataclass(frozen=True)
class _Closure:
    """The tensors that an op must be given: for its own gradient, or else for those in its functions."""

    tensors: list[tf.Tensor]
    gradient: Gradient | None = None

    @property
    def may_lead_outside(self) -> bool:
        return self.gradient is None or self.gradient.reads_outside


class LiveGradients:
    """Makes explicit the tensors that custom gradients close over.

    They become inputs of the gradient's `IdentityN`. One of an enclosing graph is passed to the function as
    an argument, by every call, conditional and loop on the way.
    """

    def __init__(self) -> None:
        self._enclosing: list[tf.Graph] = []
        """The graphs whose functions are being read."""
        self._further: dict[str, list[tf.Tensor]] = {}
        """The functions whose gradients read an enclosing graph, and what their further arguments are."""
        self._own: dict[tf.Graph, set[tf.Operation]] = {}
        """The operations of a target that is edited in its own graph."""
        self._made: list[tuple[Op, Op]] = []
        """Each op that was rebuilt here, and what it became."""
        self._traced: dict[str, tuple[Op, Gradient]] = {}
        """By the name of a portable gradient: the original wrapper, and its traced gradient."""
        self._untraced: set[str] = set()
        """The names of the gradients that cannot be made portable."""

    def stay_in_graph_of(self, body: Body) -> None:
        """Prepare an edit in `body`'s own graph, where a gradient keeps what does not depend on `body`."""
        for original in map(original_of, body.ops):
            if original is not None:
                self._own.setdefault(original.graph, set()).add(original)

    def made_portable(self, body: Body, library: FunctionLibrary) -> Body:
        """`body`, with gradients that work in a copy. `library` reads its functions through this too."""
        closures = {id(op): self._closure(op, library) for op in body.ops if _may_have_a_closure(op)}
        if not any(closures.values()):
            return body
        editor, entered, done = Editor(), set(), set()
        outer: dict[int, tuple[tf.Tensor, Op]] = {}

        def term(tensor: tf.Tensor) -> Tensor:
            if tensor.graph in self._enclosing:
                return outer.setdefault(id(tensor), (tensor, _argument_for(tensor)))[1].output(0)
            return body.tensor(tensor.name) if tensor.op.name in body.by_name else metatize(tensor)

        def visit(ops: Iterable[Op]) -> None:
            """Rebuild each op after its closure, which may lead to ops that the body lacks."""
            for op in ops:
                if id(op) not in closures and _may_have_a_closure(op):
                    closures[id(op)] = self._closure(op, library)
                closure = closures.get(id(op))
                terms = list(map(term, closure.tensors)) if closure else []
                if terms and id(op) not in entered:
                    entered.add(id(op))
                    visit(postorder(terms, lambda each: id(each) in done))
                if id(op) in done:
                    continue
                done.add(id(op))
                new, terms = editor.rebuild(op), list(map(editor.tensor, terms))
                if closure and closure.gradient:
                    editor.ops[id(op)] = new = portable(new, terms, closure.gradient)
                    self._traced[new.node_def.attr[CUSTOM_GRADIENT]] = op, closure.gradient
                elif closure:
                    editor.ops[id(op)] = new = self._passing(new, op, closure.tensors, terms, library)
                if new is not op:
                    self._made.append((op, new))

        visit(body.ops)
        if body.function and any(closure.may_lead_outside for closure in closures.values() if closure):
            self._further[body.function] = [tensor for tensor, _ in outer.values()]
        edited = editor.finish(body)
        inputs = (*edited.inputs, *(argument for _, argument in outer.values()))
        return tidied(body, dataclasses.replace(edited, inputs=inputs))

    def reads_outside(self, function: str) -> bool:
        """Whether a gradient in a function that was read closes over a tensor of an enclosing graph."""
        return function in self._further

    def over_portable_ops(self, tensors: Sequence[Tensor], library: FunctionLibrary) -> list[Tensor]:
        """Terms over the ops of a body, rebuilt over those of its portable copy."""
        editor = exchanged(postorder(tensors), self._made)
        body = self.made_portable(Body(tuple(map(editor.tensor, tensors)), named=False), library)
        return [result for result in body.results if isinstance(result, Tensor)]

    def restored(self, body: Body) -> Body:
        """An edit of a portable body, with the old ops again wherever the edit did not reach."""
        if not (self._made or self._untraced):
            return body
        body = exchanged(body.ops, [(new, old) for old, new in self._made]).finish(body)
        return map_ops(body, self._with_written_gradient)

    def _with_written_gradient(self, op: Op) -> Op:
        """A wrapper with its gradient as that was written, if the edit changed nothing that it reads."""
        name = op.node_def.attr[CUSTOM_GRADIENT] if op.source is None and wraps_a_gradient(op) else ""
        old, gradient = self._traced.get(name, (op, None))
        if gradient is not None:
            flat, before = op.flat[: len(old.flat)], [*original_of(old).inputs, *gradient.closure]  # type: ignore[union-attr]
            reads_the_same = all(op.flat[at].obj is before[at] for at in gradient.positions if at is not None)
            if reads_the_same and _types(flat) == _types(old.flat):
                return with_name(with_inputs(old, flat, op.control_inputs), op.name)
        advice = "Call its function on the edited tensors"
        if name in self._untraced:
            return refusing(op, f"it cannot be traced. {advice}")
        if gradient is not None and gradient.holds_a_closure():
            return refusing(op, f"it has another inside it. {advice}", only_twice=True)
        return op

    def _closure(self, op: Op, library: FunctionLibrary) -> _Closure | None:
        """What the op's gradient, or those in its functions, read. `None` if a copy works as it is."""
        original = original_of(op)
        if original is None or original.graph in self._enclosing:  # a function may call itself
            return None
        if op.type in CALLERS:
            return self._closure_of_functions(op, original.graph, library)
        return self._closure_of_gradient(op, original)

    def _closure_of_gradient(self, op: Op, original: tf.Operation) -> _Closure | None:
        graphs = (*self._enclosing, original.graph)
        gradient = Gradient.of(original, lambda t: t.graph in graphs and not self._stays(t))
        if gradient is None:
            if is_registered(original):
                self._untraced.add(op.node_def.attr[CUSTOM_GRADIENT])
            return None
        reads_tensors = any(at is not None for at in gradient.positions)
        return _Closure(gradient.closure, gradient) if reads_tensors else None

    def _closure_of_functions(self, op: Op, graph: tf.Graph, library: FunctionLibrary) -> _Closure | None:
        self._enclosing.append(graph)
        names = [name for name in functions_of(op) if library.body(name, op) is not None]
        self._enclosing.pop()
        lacking = [self._further[name] for name in names if name in self._further]
        tensors = [as_seen_in(graph, tensor) for each in lacking for tensor in each]
        return _Closure(list({id(tensor): tensor for tensor in tensors}.values())) if lacking else None

    def _stays(self, tensor: tf.Tensor) -> bool:
        """Whether a gradient can go on reading `tensor`, since it does not depend on the edited ops."""
        own = self._own.get(tensor.graph)
        if own is None or tensor.op in own:
            return False
        return own.isdisjoint(op.obj for op in postorder([metatize(tensor)]))

    def _passing(
        self, op: Op, old: Op, tensors: Sequence[tf.Tensor], terms: Sequence[Tensor], library: FunctionLibrary
    ) -> Op:
        """`op`, which calls portable copies of its functions, and passes them `tensors` as `terms`."""
        graph, is_loop = original_of(old).graph, CALLERS[op.type].is_loop  # type: ignore[union-attr]
        bodies = {}
        for name in functions_of(op):
            body, further = library.body(name, old), self._further.get(name, [])
            assert body is not None
            count = len(body.inputs) - len(further)
            own = {id(as_seen_in(graph, t)): arg for t, arg in zip(further, body.inputs[count:], strict=True)}
            added = [own.get(id(tensor)) or _argument_for(tensor) for tensor in tensors]
            is_loop_body = is_loop and name == functions_of(op)[-1]
            results = (*body.results, *(argument.output(0) for argument in added if is_loop_body))
            new = dataclasses.replace(body, inputs=(*body.inputs[:count], *added), results=results)
            bodies[name] = tidied(body, new)
        caller = library.calling(op, bodies)
        if not terms:
            return caller
        types = _types((*op.outputs, *(terms if is_loop else ())))
        return with_types(make_op(op.op_def, caller.node_def, (*op.flat, *terms), op.control_inputs), types)


def _may_have_a_closure(op: Op) -> bool:
    return op.type in CALLERS or wraps_a_gradient(op)


def _types(tensors: Iterable[Tensor]) -> list[tuple[tf.DType, Dims]]:
    return [(tensor.dtype, dims_of(tensor)) for tensor in tensors]


def _argument_for(tensor: tf.Tensor) -> Op:
    return placeholder(tensor.dtype, dims_of(metatize(tensor)), None)


def exchanged(ops: Iterable[Op], pairs: Iterable[tuple[Op, Op]]) -> Editor:
    """An editor that has rebuilt `ops`, with the second op of each pair in place of the first."""
    editor, others = Editor(), {id(first): second for first, second in pairs}
    for op in ops:
        if id(op) in others:
            editor.ops[id(op)] = others[id(op)]
        else:
            editor.rebuild(op)
    return editor
