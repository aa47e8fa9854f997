"""What a rule is held to, and the inputs on which one instance of it is run."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from metatf.meta.terms.core import Op
from metatf.meta.terms.dtypes import constant_value
from metatf.meta.terms.traversal import postorder
from metatf.ops.examples import Shape
from metatf.ops.families import Factorization
from metatf.running.arrays import Arrays
from metatf.running.samples import ODD_STRINGS, inputs_that_set_sizes, thresholds
from metatf.running.sizes import has_windows
from metatf.verification.pairing import Pair
from metatf.verification.rule_check import trial_values
from metatf.verification.rule_check.trial_values import BROAD, EDGES, EXTREME, ORDINARY, THRESHOLDS, TIES

_RESIZINGS = 6
_LARGEST_TIE = 6
_LARGEST_THRESHOLD = 1e6
_LONG = 33


@dataclasses.dataclass(frozen=True)
class Standard:
    """What a rule is held to. The fields are `check_rule`'s arguments."""

    values: str
    reference: str | None
    rtol: float | None
    atol: float | None
    gradients: bool

    @property
    def is_strict(self) -> bool:
        """Whether the original is the authority on every input, whatever it gives there."""
        return self.values == "edge" and not self.reference

    @property
    def styles(self) -> tuple[str, ...]:
        """The style of each run's inputs, the plainest first."""
        if self.values == "positive":
            return ("positive",) * 3 + (TIES, BROAD)
        ordinary = (*ORDINARY, TIES, TIES)
        if self.values == "ordinary":
            return (*ordinary, BROAD)
        return (*ordinary, *[EXTREME] * 4) if self.reference else (*ordinary, "edge", *EDGES)

    @property
    def constant_styles(self) -> tuple[str, ...]:
        if self.values == "positive":
            return ("positive",)
        return (*ORDINARY, "signed", *(["edge"] * 3 if self.is_strict else []))


class Trials:
    """The inputs for one instance, of the given shapes and of others that its static shapes allow."""

    def __init__(
        self, pair: Pair, shapes: Mapping[str, Shape], standard: Standard, rng: np.random.Generator
    ) -> None:
        runner = pair.before
        self._runner, self._standard, self._rng = runner, standard, rng
        self._shapes = {name: shapes[name] for name in runner.inputs}
        squares = [op.flat[0] for op in runner.ops if op.type in Factorization.where(needs_square=True)]
        self._matrices = {op.name for op in postorder(squares)}
        self._sizes = inputs_that_set_sizes(runner.ops, runner.inputs)
        self._has_windows = has_windows(runner.ops)
        self._constants = _small_constants(runner.ops)
        self._thresholds = [n for n in thresholds([*runner.ops, *pair.after.ops]) if not isinstance(n, bytes)]

    def of_each_style(self) -> Iterator[tuple[str, Arrays]]:
        floats = {spec.dtype for spec in self._runner.inputs.values() if spec.dtype.is_floating}
        for style in self._standard.styles:
            if style != BROAD or floats == {tf.float64}:
                yield style, self._feeds(style, self._shapes)
        for number in self._thresholds[:3]:
            is_allowed = number > 0 or self._standard.values != "positive"
            if is_allowed and 0 < abs(number) <= _LARGEST_THRESHOLD and not self._sizes:
                for numbers in ([number], [number, number * 2, number / 2, number + np.sign(number)]):
                    yield THRESHOLDS, self._feeds(THRESHOLDS, self._shapes, numbers)

    def of_other_sizes(self) -> Iterator[tuple[str, Arrays]]:
        style = "positive" if self._standard.values == "positive" else "signed"
        tried = [self._shapes]
        for _ in range(_RESIZINGS):
            shapes = self._resized(int(self._rng.choice([2, 3, 5])), self._rng.random() < 0.7)
            if shapes not in tried:
                tried.append(shapes)
                yield style, self._feeds(style, shapes)
        longer = self._resized(_LONG, keeps_sizes=False)
        if longer not in tried and all(np.prod(shape) <= 10 * _LONG for shape in longer.values()):
            yield style, self._feeds(style, longer)

    def _resized(self, other_size: int, keeps_sizes: bool) -> dict[str, Shape]:
        """Shapes in which some of the open sizes are 1, and the others not."""

        def resized(size: int) -> int:
            if self._rng.random() < 0.4:
                return 1
            return size if keeps_sizes and size > 1 else other_size

        shapes = {}
        for name, shape in self._shapes.items():
            static = self._runner.inputs[name].shape
            known = [None] * len(shape) if static.rank is None else static.as_list()
            if self._has_windows:
                known[1:] = shape[1:]
            shapes[name] = tuple(
                resized(size) if fixed is None else fixed for size, fixed in zip(shape, known, strict=True)
            )
        return shapes

    def _feeds(self, style: str, shapes: Mapping[str, Shape], numbers: Sequence[float] = ()) -> Arrays:
        numbers = self._tied_numbers(shapes) if style == TIES else numbers
        feeds = {}
        for name, shape in shapes.items():
            dtype = self._runner.inputs[name].dtype
            own = self._style_for(name, style)
            is_square = len(shape) > 1 and shape[-1] == shape[-2]
            if dtype == tf.string and style == TIES:
                feeds[name] = np.asarray(self._rng.choice(np.array(ODD_STRINGS, object), shape), object)
            elif dtype == tf.string or dtype.is_quantized:
                feeds[name] = self._runner.sample("signed", int(self._rng.integers(2**31)))[name]
            elif name in self._matrices and is_square and own not in EDGES:
                signs = "positive" if self._standard.values == "positive" else own
                feeds[name] = trial_values.draw_matrices(dtype, shape, signs, self._rng)
            elif own in (TIES, THRESHOLDS):
                feeds[name] = trial_values.draw_from(numbers, dtype, shape, self._rng)
            else:
                values = trial_values.draw(dtype, shape, own, self._rng)
                is_folded = own == BROAD and self._standard.values == "positive"
                feeds[name] = np.asarray(np.abs(values), values.dtype) if is_folded else values
        return feeds

    def _style_for(self, name: str, style: str) -> str:
        if name in self._sizes and style in (*EDGES, EXTREME):
            return "wide"
        # Only float32 has a reference to be extreme against, and linear algebra has its own extremes.
        is_beside_matrices = bool(self._matrices) and name not in self._matrices
        if style == EXTREME and (self._runner.inputs[name].dtype != tf.float32 or is_beside_matrices):
            return "wide"
        return style

    def _tied_numbers(self, shapes: Mapping[str, Shape]) -> list[float]:
        numbers = [*trial_values.ROUND_NUMBERS, *self._constants * 3, *(-n for n in self._constants)]
        if self._standard.values == "positive":
            numbers = [number for number in numbers if 0 < number <= 2]
        # Small inputs meet only if they share a few numbers.
        is_large = all(np.prod(shape) > 1000 for shape in shapes.values())
        return numbers if is_large else self._rng.choice(numbers, 3).tolist()


def _small_constants(ops: Sequence[Op]) -> list[float]:
    """Some of the moderate numbers that a graph holds, with which its inputs may be compared."""
    tensors = [op.outputs[0] for op in ops if op.type == "Const"]
    arrays = [constant_value(t) for t in tensors if t.dtype.is_floating or t.dtype.is_integer]
    numbers = [float(number) for array in arrays if array is not None for number in array.flat[:2]]
    return [number for number in dict.fromkeys(numbers) if 0.01 <= abs(number) <= _LARGEST_TIE][:4]
