"""Patterns for whole layers, in any of the ways that libraries spell them.

Each matches once for a layer, at its last op. An argument that is left out matches anything.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Set

import numpy as np

from metatf.errors import TermError
from metatf.meta.convert import as_tensor
from metatf.meta.terms import Op, Tensor, TensorLike, TensorTerm, Var, is_var
from metatf.ops import traits
from metatf.patterns.recognition import attention as attentions
from metatf.patterns.recognition import dropout as dropouts
from metatf.patterns.recognition import gelu as gelus
from metatf.patterns.recognition import normalization
from metatf.patterns.recognition.nodes import FoundLayer, ValueNode, passes_on
from metatf.patterns.recognition.sampling import number
from metatf.rewriting.forms import Recognized
from metatf.rewriting.subject import Subject

__all__ = ["attention", "dropout", "gelu", "layer_norm", "rms_norm"]

_Argument = TensorLike | None


def gelu(x: _Argument = None, approximate: bool | Var | None = None) -> TensorTerm:
    """Matches a GELU of `x`. `approximate` is `True` for the form with `tanh`, `False`, or a variable."""
    if isinstance(approximate, bool):
        return _form("gelu", gelus.ROOTS, _GELUS[approximate], x)
    if approximate is not None and not is_var(approximate):
        raise TermError(f"gelu takes approximate=True, False or a variable, not {approximate!r}.")
    return _form("gelu", gelus.ROOTS, gelus.recognize, x, approximate)


def layer_norm(
    x: _Argument = None,
    scale: _Argument = None,
    offset: _Argument = None,
    epsilon: _Argument = None,
    *,
    axes: _Argument = None,
) -> TensorTerm:
    """Matches `(x - mean) / sqrt(variance + epsilon) * scale + offset`, over `axes` of each example.

    Where the layer has no scale or offset, they are the constants 1 and 0. The axes count from the back.
    """
    return _form("layer_norm", normalization.ROOTS, normalization.layer_norm, x, scale, offset, epsilon, axes)


def rms_norm(
    x: _Argument = None, scale: _Argument = None, epsilon: _Argument = None, *, axes: _Argument = None
) -> TensorTerm:
    """Matches `x / sqrt(mean(x ** 2) + epsilon) * scale`. The arguments are those of `layer_norm`."""
    return _form("rms_norm", normalization.ROOTS, normalization.rms_norm, x, scale, epsilon, axes)


def attention(q: _Argument = None, k: _Argument = None, v: _Argument = None) -> TensorTerm:
    """Matches `softmax(q @ transpose(k)) @ v`, with whatever scale, mask, bias and dropout it has."""
    return _form("attention", attentions.ROOTS, attentions.recognize, q, k, v)


def dropout(x: _Argument = None, rate: _Argument = None) -> TensorTerm:
    """Matches dropout as it is in training: `x / (1 - rate)`, with a random share `rate` of it set to 0."""
    return _form("dropout", dropouts.ROOTS, dropouts.recognize, x, rate)


_GELUS = {kind: functools.partial(gelus.recognize, approximate=kind) for kind in (False, True)}
_Recognize = Callable[[ValueNode], FoundLayer | None]


def _form(name: str, roots: Set[str], recognize: _Recognize, *patterns: _Argument) -> TensorTerm:
    finder = _Finder(recognize, tuple(pattern is not None for pattern in patterns))
    return Recognized(name, traits.CALLS.union(roots), finder, patterns)


@dataclasses.dataclass(frozen=True)
class _Finder:
    """Runs a recognizer for the matcher, and converts its operands to terms."""

    recognize: _Recognize
    is_wanted: tuple[bool, ...]
    """For each operand, whether the pattern says anything of it."""

    def __call__(
        self, tensor: Tensor, subject: Subject
    ) -> tuple[list[Tensor | bool | None], list[Op]] | None:
        layer = self.recognize(ValueNode(tensor)) if tensor.dtype and tensor.dtype.is_floating else None
        if layer is None or layer.lies_in_a_callee or self._is_continued(tensor, subject):
            return None
        if self.recognize is dropouts.recognize and not dropouts.is_drawn_anew(layer.inner[-1], subject):
            return None
        pairs = list(zip(layer.operands, self.is_wanted, strict=False))
        operands = [_term(layer, operand) if is_wanted else None for operand, is_wanted in pairs]
        is_complete = [operand is not None for operand in operands] == list(self.is_wanted)
        return (operands, layer.ops()) if is_complete else None

    def _is_continued(self, tensor: Tensor, subject: Subject) -> bool:
        """Whether an op that reads a normalized `tensor` applies the layer's scale or offset."""
        if self.recognize not in (normalization.layer_norm, normalization.rms_norm):
            return False
        readers = [use.op for use in subject.users(tensor.op) if use.op and use.output == tensor.value_index]
        for reader in readers:
            if passes_on(reader):
                readers += [use.op for use in subject.users(reader) if use.op and use.output is not None]
            elif reader.type in normalization.ROOTS:
                root = ValueNode(reader.outputs[0])
                larger = self.recognize(root)
                if larger is not None and larger.operands[0] not in root.inputs:
                    return True
        return False


def _term(layer: FoundLayer, operand: ValueNode | float | bool | list[int] | None) -> Tensor | bool | None:
    if isinstance(operand, ValueNode):
        tensor = layer.tensor_for(operand)
        if tensor is not None or operand.dims != ():
            return tensor
        operand = number(operand)
    if isinstance(operand, float):
        return as_tensor(np.asarray(operand, layer.root.tensor.dtype.as_numpy_dtype))
    return as_tensor(np.asarray(operand, np.int32)) if isinstance(operand, list) else operand
