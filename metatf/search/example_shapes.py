"""The shapes that tensors have on example inputs. They give a cost to forms with open sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from metatf.graph.program import Body
from metatf.meta.facts import Facts, facts_of, infer
from metatf.meta.terms import Op, Tensor, postorder
from metatf.rewriting.egraph import Classes

Shape = tuple[int, ...]

OPEN_SIZE = 32
"""The value assumed for an open size that no example input determines."""


class ExampleShapes:
    """The facts of tensors in one example run, inferred from the shapes of the inputs."""

    def __init__(self) -> None:
        self._outputs: dict[int, tuple[Op, Sequence[Facts]]] = {}

    def assume(self, op: Op, outputs: Sequence[Facts]) -> None:
        self._outputs[id(op)] = op, outputs

    def feed(self, body: Body, shapes: Mapping[str, Shape]) -> None:
        """Give the inputs of a body these shapes, by their names."""
        for op in body.inputs:
            shape, (declared, *_) = shapes.get(op.name), map(facts_of, op.outputs)
            if shape is not None and declared.dtype != tf.resource:
                fits = tf.TensorShape(declared.dims).is_compatible_with(shape)
                self.assume(op, [Facts(declared.dtype, shape) if fits else declared])

    def stand_in_for_leaves(self, classes: Classes) -> None:
        """Give the placeholder of each leaf of an e-graph the facts of the tensor that it stands for."""
        for node in classes.nodes:
            if node.head is None and node.term is not node.original:
                self.assume(node.term.op, [self.facts(node.original)])

    def facts(self, tensor: Tensor) -> Facts:
        own = facts_of(tensor)
        is_settled = own.fixed_sizes is not None and (own.length is None or own.constant is not None)
        if is_settled or not self._outputs:
            return own
        for op in postorder([tensor], lambda op: id(op) in self._outputs):
            self.assume(op, infer(op, list(map(self._known, op.flat))))
        return self._known(tensor)

    def _known(self, tensor: Tensor) -> Facts:
        _, outputs = self._outputs[id(tensor.op)]
        return outputs[tensor.value_index] if tensor.value_index < len(outputs) else facts_of(tensor)

    def shape(self, tensor: Tensor) -> Shape:
        dims = self.facts(tensor).dims
        return (OPEN_SIZE,) if dims is None else tuple(OPEN_SIZE if size is None else size for size in dims)


def input_shapes(bodies: Sequence[Body], fed: Mapping[str, Shape]) -> dict[str | None, dict[str, Shape]]:
    """For the main graph and each function that it calls, the example shape of each input, by name."""
    by_name = {body.function: body for body in bodies if body.function is not None}
    found: dict[str | None, dict[str, Shape]] = {None: dict(fed)}
    pending = [body for body in bodies if body.function is None]
    for body in pending:
        examples = ExampleShapes()
        examples.feed(body, found[body.function])
        for op in body.ops:
            for name in op.node_def.callees():
                if name in by_name and name not in found:
                    inputs = by_name[name].inputs
                    # Pair from the end, since a conditional's first operand is not an argument.
                    arguments = zip(reversed(inputs), map(examples.facts, reversed(op.flat)), strict=False)
                    shapes = ((it.name, facts.fixed_sizes) for it, facts in arguments)
                    found[name] = {key: shape for key, shape in shapes if shape is not None}
                    pending.append(by_name[name])
    return found
