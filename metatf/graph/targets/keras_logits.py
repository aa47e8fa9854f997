"""Brings the logits of a softmax or a sigmoid out of an edited graph.

Keras's cross-entropies look behind the probabilities for them. From the probabilities alone, a confident
mistake has a clipped loss and no gradient.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import tensorflow as tf

from metatf import _tf
from metatf.graph.program import Editor, Program, tidied
from metatf.graph.targets.function_adapters import ConcreteAdapter
from metatf.meta.terms import Tensor, with_inputs

LOGITS = "_keras_logits"
"""The attribute of a tensor in which Keras's activations leave their input."""

ACTIVATIONS = {"Softmax": tf.nn.softmax, "Sigmoid": tf.sigmoid}
_MOVES = ("Identity", "Reshape", "Transpose")
"""What follows a softmax over another axis than the last."""


@dataclasses.dataclass(frozen=True)
class Ending:
    """How an edited graph makes an output from its logits."""

    activation: str
    is_last: bool
    """Whether nothing moves the elements afterwards."""


def may_have_logits(output: object) -> bool:
    return isinstance(output, _tf.SymbolicTensor) and (
        hasattr(output, LOGITS) or output.op.type in ACTIVATIONS
    )


def with_logits(
    edited: _tf.ConcreteFunction, copies: Mapping[int, int]
) -> tuple[_tf.ConcreteFunction, dict[int, Ending]]:
    """`edited`, in which further copies of some outputs give their logits instead.

    They are read from the edited graph, so an output whose activation a rule has replaced has none.

    Args:
        edited: The function.
        copies: By the position of an output, that of its copy among the flat results.
    """
    endings: dict[int, Ending] = {}

    def change(program: Program) -> Program:
        editor = Editor()
        for output, position in copies.items():
            result = program.main.results[position]
            assert isinstance(result, Tensor)
            path = [result.op]
            while path[-1].type in _MOVES:
                path.append(path[-1].flat[0].op)
            *moves, activation = path
            if activation.type not in ACTIVATIONS:
                continue
            logits, moves = activation.flat[0], [op for op in moves if op.type != "Identity"]
            for op in reversed(moves):
                logits = with_inputs(op, (logits, *op.flat[1:]), op.control_inputs).output(0)
            editor.replace(result.op, 0, logits)
            endings[output] = Ending(activation.type, is_last=not moves)
        return program.with_main(tidied(program.main, editor.finish(program.main, is_partial=True)))

    return (ConcreteAdapter(edited).edited(change) if copies else edited), endings
