"""Prepares the custom gradients of live bodies for a copy, so that they read the copy's tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import tensorflow as tf

from metatf.graph.program.body import Body, Editor, placeholder, tidied
from metatf.graph.program.calls import CALLERS, functions_of, with_types
from metatf.graph.program.library import Library
from metatf.meta.convert.conversion import metatize
from metatf.meta.convert.gradients import Gradient, as_seen_in, portable, wraps_a_gradient
from metatf.meta.facts import dims_of
from metatf.meta.terms.core import Op, Tensor, make_op, original_of
from metatf.meta.terms.traversal import postorder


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
        self._before: dict[int, tuple[Op, Op]] = {}
        """By identity, each op that was made here, and the op that it stands for."""

    def made_portable(self, body: Body, library: Library) -> Body:
        """`body`, with gradients that work in a copy. `library` reads its functions through this too."""
        gradients, closures = self._closures(body, library)
        if not closures:
            return body
        read = _distinct(tensor for closure in closures.values() for tensor in closure)
        outer = [tensor for tensor in read if tensor.graph in self._enclosing]
        arguments = {id(tensor): _argument_for(tensor) for tensor in outer}
        terms = {id(t): arguments[id(t)].output(0) if id(t) in arguments else _term(t, body) for t in read}
        editor = Editor()
        for op in postorder([*terms.values(), *body.ops]):
            new = editor.rebuild(op)
            if id(op) in closures:
                closure = [editor.tensor(terms[id(tensor)]) for tensor in closures[id(op)]]
                if id(op) in gradients:
                    new = portable(new, closure, gradients[id(op)])
                else:
                    new = self._passing(new, op, closures[id(op)], closure, library)
                editor.ops[id(op)] = new
            self._before[id(new)] = new, op
        has_changed_callees = len(closures) > len(gradients)
        if body.function and (has_changed_callees or any(g.reads_outside for g in gradients.values())):
            self._further[body.function] = outer
        done = editor.finish(body)
        return tidied(body, dataclasses.replace(done, inputs=(*done.inputs, *arguments.values())))

    def restored(self, body: Body) -> Body:
        """An edit of a portable body, with the old ops again wherever the edit did not reach."""
        editor = Editor()
        for op in body.ops if self._before else ():
            _, old = self._before.get(id(op), (op, op))
            if old is op:
                editor.rebuild(op)
            else:
                editor.ops[id(op)] = old
        return editor.finish(body)

    def _closures(
        self, body: Body, library: Library
    ) -> tuple[dict[int, Gradient], dict[int, list[tf.Tensor]]]:
        """By op, the gradients that read tensors, and what each of those and each of their callers lacks."""
        gradients: dict[int, Gradient] = {}
        closures: dict[int, list[tf.Tensor]] = {}
        for op in [op for op in body.ops if op.type in CALLERS or wraps_a_gradient(op)]:
            original = original_of(op)
            if original is None or original.graph in self._enclosing:  # a function may call itself
                continue
            if op.type not in CALLERS:
                gradient = Gradient.of(original, self._enclosing)
                if gradient and any(at is not None for at in gradient.positions):
                    gradients[id(op)], closures[id(op)] = gradient, gradient.closure
            elif lacking := self._lacking_in_functions(op, original.graph, library):
                closures[id(op)] = _distinct(as_seen_in(original.graph, t) for each in lacking for t in each)
        return gradients, closures

    def _lacking_in_functions(self, op: Op, graph: tf.Graph, library: Library) -> list[list[tf.Tensor]]:
        self._enclosing.append(graph)
        names = [name for name in functions_of(op) if library.body(name, op) is not None]
        self._enclosing.pop()
        return [self._further[name] for name in names if name in self._further]

    def _passing(
        self, op: Op, old: Op, tensors: Sequence[tf.Tensor], terms: Sequence[Tensor], library: Library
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
        types = [(tensor.dtype, dims_of(tensor)) for tensor in (*op.outputs, *(terms if is_loop else ()))]
        return with_types(make_op(op.op_def, caller.node_def, (*op.flat, *terms), op.control_inputs), types)


def _distinct(tensors: Iterable[tf.Tensor]) -> list[tf.Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def _argument_for(tensor: tf.Tensor) -> Op:
    return placeholder(tensor.dtype, dims_of(metatize(tensor)), None)


def _term(tensor: tf.Tensor, body: Body) -> Tensor:
    return body.tensor(tensor.name) if tensor.op.name in body.by_name else metatize(tensor)
