"""Finds graphs that a rule changes: instances of its pattern, and the caller's examples."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import tensorflow as tf

from metatf.errors import RewriteError
from metatf.graph.targets import Target, adapter_for
from metatf.meta.terms import SHAPE_HINT, Op, Tensor, make_op, postorder, rebuilt
from metatf.ops.examples import Shape, Unfit
from metatf.ops.families import Elementwise
from metatf.rewriting import Match, Rule, Trace, rewrite
from metatf.running import Argument
from metatf.verification.rule_check.instances import Instantiation

Example = Target | tuple[Argument, ...]
"""A target, or a function followed by its `tf.TensorSpec`s or arguments."""

_DTYPES = (tf.float32, tf.int32, tf.float64, tf.float16, tf.complex64, tf.int64, tf.uint8, tf.bool)
_DTYPES += (tf.bfloat16, tf.int8, tf.int16)  # type: ignore[assignment]
_ATTEMPTS, _MOST_REPLACEMENTS = 800, 8
_VECTOR_LENGTH = 4096
_TAKE_ANY_SHAPE = Elementwise.where(broadcasts=True) | {"Const", "Placeholder", "SelectV2"}


@dataclasses.dataclass(frozen=True)
class Case:
    """A target, and what a rule made of it."""

    before: Target
    after: Target
    shapes: Mapping[str, Shape] = dataclasses.field(default_factory=dict)
    """Full shapes for a generated graph's inputs, whose static shapes may say less."""
    args: Sequence[Argument] = ()
    is_example: bool = False


class Cases:
    """Applies one rule to graphs, and keeps count of how that went."""

    def __init__(
        self, rule: Rule, dtypes: Sequence[tf.DType] | None, constant_styles: Sequence[str], seed: int
    ) -> None:
        self.rule = rule
        self.tried = 0
        self.fired = 0
        self.refusals: list[str] = []
        self.unfit: Counter[str] = Counter()
        """Why attempts at an instance gave no graph."""
        self.raised: tuple[Target, BaseException | None] | None = None
        """The first graph on which the rule raised, and what."""
        self.missed_an_example = False
        self._dtypes = dtypes or _DTYPES
        self._cast_dtypes = dtypes or (*_DTYPES, tf.uint32)
        self._styles, self._seed = constant_styles, seed
        self._fired_dtypes: list[tf.DType] = []
        self._has_needed_open_sizes = False
        """Whether the rule has fired on an instance only once its sizes were opened."""
        self._attempts = iter(range(_ATTEMPTS))
        self._seen: set[Hashable] = set()

    def generated(self, count: int) -> list[Case]:
        """The cases of about `count` further instances that the rule changes, the plainest first."""
        cases: list[Case] = []
        enough = self.fired + count
        for attempt in self._attempts:
            maker = self._maker(attempt)
            try:
                outputs = maker.outputs(self.rule.searcher.outline, self.rule.looks_into or frozenset())
            except (Unfit, RecursionError) as error:
                self.unfit[str(error) if isinstance(error, Unfit) else "the pattern is too deep"] += 1
                continue
            found = list(self._of_instance(outputs, maker))
            if found and maker.dtype not in self._fired_dtypes:
                self._fired_dtypes.append(maker.dtype)
            cases += found
            if self.fired >= enough:
                break
        return sorted(cases, key=self._complexity)

    def _maker(self, attempt: int) -> Instantiation:
        """First come scalars of each dtype, then matrices, then more of the dtypes that the rule takes."""
        dtypes = self._dtypes
        round_number = attempt // len(dtypes)
        if round_number >= 4 and self._fired_dtypes and attempt % 5:
            dtypes = self._fired_dtypes
        if round_number == 0:
            dtype = dtypes[attempt]
        else:
            dtype = dtypes[attempt // 2 % len(dtypes)] if attempt % 2 else dtypes[0]
        rank = 0 if round_number == 0 else 2 if round_number < 3 or attempt % 3 == 0 else 4
        rank += rank == 4 and attempt % 7 == 0
        has_long_axis = attempt % 6 == 3
        return Instantiation(
            (self._seed, attempt), dtype, self._cast_dtypes, self._styles, rank, has_long_axis
        )

    def _of_instance(self, outputs: list[Tensor], maker: Instantiation) -> Iterator[Case]:
        refusals, fired = len(self.refusals), self.fired
        yield from self.of_terms(outputs, maker.shapes)
        if len(self.refusals) > refusals:
            # Try unknown shapes too: `rewrite` can no longer refuse a replacement for its static shape.
            yield from self.of_terms(_with_shapes(outputs, dict.fromkeys(maker.shapes)), maker.shapes)
        wants_open_sizes = self.fired == fired and self._has_needed_open_sizes
        for _ in range(4 if wants_open_sizes else maker.random.random() < 0.5):
            has_declined = self.fired == fired
            yield from self.of_terms(_with_shapes(outputs, maker.opened(maker.shapes)), maker.shapes)
            self._has_needed_open_sizes |= has_declined and self.fired > fired

    def of_terms(self, outputs: Sequence[Tensor], shapes: Mapping[str, Shape]) -> Iterator[Case]:
        """The cases of some terms, unless they were tried before."""
        key = tuple((op.type, op.node_def.attr) for op in postorder(outputs)), tuple(shapes.values())
        if key not in self._seen:
            self._seen.add(key)
            before = outputs[0] if len(outputs) == 1 else tuple(outputs)
            yield from (Case(before, after, shapes) for after in self._results(before))

    def of_example(self, example: Example) -> Iterator[Case]:
        """The cases of each graph of an example."""
        args: Sequence[Argument] = ()
        if isinstance(example, tuple) and example and callable(example[0]):
            function, *args = example
            if not hasattr(function, "get_concrete_function"):
                function = tf.function(function)
            args = [tf.constant(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
            example = function.get_concrete_function(*args)
            args = () if any(isinstance(arg, tf.TypeSpec) for arg in tf.nest.flatten(args)) else args
        adapter = adapter_for(example)
        for target in [example] if adapter.function is None else adapter.traces():
            results = self._results(target)
            self.missed_an_example |= not results
            yield from (Case(target, after, args=args, is_example=True) for after in results)

    def _results(self, target: Target) -> list[Target]:
        """What `rewrite` makes of a target, and what a search would with each further replacement."""
        trace = Trace()
        self.tried += 1
        try:
            results = [rewrite(target, [self.rule], trace=trace, once=True)]
            self.refusals += [refusal.reason for refusal in trace.refused[:1]]
            if not trace.steps:
                return []
            self.fired += 1
            for skipped in range(1, _MOST_REPLACEMENTS if self.rule.looks_past_pattern else 0):
                after = rewrite(target, [_skipping(self.rule, skipped)], trace=(trace := Trace()), once=True)
                if not trace.steps:
                    break
                results.append(after)
        except RewriteError as error:
            self.raised = self.raised or (target, error.__cause__)
            return []
        return results

    def _complexity(self, case: Case) -> tuple[int, ...]:
        """The main dtype goes first, then known shapes, then all-scalar inputs, then few elements."""
        leaves = [op.outputs[0] for op in postorder(tf.nest.flatten(case.before)) if not op.flat]
        elements = sum(math.prod(case.shapes.get(t.op.name) or t.shape.dims or ()) for t in leaves)
        has_other_dtype = any(t.dtype != self._dtypes[0] for t in leaves if t.op.name in case.shapes)
        is_open = any(t.shape.dims is None or None in t.shape.dims for t in leaves)
        scalar_inputs = len(case.shapes) if elements == len(leaves) else 0
        return has_other_dtype or not case.shapes, is_open, -scalar_inputs, elements


def _skipping(rule: Rule, count: int) -> Rule:
    """The rule without the first `count` replacements that it offers for each match."""
    offered: Counter[Match] = Counter()

    def keep(match: Match, replacement: object) -> bool:
        offered[match] += 1
        return offered[match] > count

    return rule.where(keep=keep)


def over_vectors(case: Case) -> Case | None:
    """If both graphs work element by element on scalars: the case on vectors, to try thousands in one run."""
    if not case.shapes or any(case.shapes.values()):
        return None
    outputs = tf.nest.flatten([case.before, case.after])
    if not all(op.type in _TAKE_ANY_SHAPE and op.outputs[0].shape.dims == () for op in postorder(outputs)):
        return None
    if not all(any(op.type == "Placeholder" for op in postorder([t])) for t in outputs):
        return None  # A constant result would be a scalar beside a vector.
    before, after = (
        tf.nest.pack_sequence_as(nest, _with_shapes(tf.nest.flatten(nest), dict.fromkeys(case.shapes)))
        for nest in (case.before, case.after)
    )
    return Case(before, after, dict.fromkeys(case.shapes, (_VECTOR_LENGTH,)))


def _with_shapes(
    outputs: Sequence[Tensor], shapes: Mapping[str, Sequence[int | None] | None]
) -> list[Tensor]:
    """A copy in which the named placeholders have other static shapes, and no op has a recorded shape."""

    def changed(op: Op) -> Op:
        changes = {"shape": tf.TensorShape(shapes[op.name])} if op.name in shapes else {}
        node_def = op.node_def.replace(attr=op.node_def.attr.updated({**changes, SHAPE_HINT: None}))
        return make_op(op.op_def, node_def, op.flat, op.control_inputs)

    return cast(list[Tensor], rebuilt(outputs, change=changed))
