"""`check_rule`: applies a rule to instances of its own pattern, and compares the values."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from metatf.errors import RewriteError, RewriteWarning, TargetError, TermError
from metatf.graph.targets import adapters
from metatf.graph.targets.kinds import adapter_for
from metatf.meta.terms.core import Tensor
from metatf.meta.terms.traversal import postorder
from metatf.rewriting import Rule, Trace, rewrite
from metatf.rewriting.rule import left_side
from metatf.verification import comparison, variants
from metatf.verification.comparison import Comparison, failure
from metatf.verification.formulas import formula
from metatf.verification.instances import Instantiation, Unfit
from metatf.verification.judging import Case, Judge, Standard
from metatf.verification.op_plans import Shape

_DTYPES = (tf.float32, tf.int32, tf.float64, tf.float16, tf.complex64, tf.int64, tf.uint8, tf.bool)
_CAST_DTYPES = (*_DTYPES, tf.bfloat16, tf.int8, tf.int16, tf.uint32)
_ATTEMPTS = 600
_INSTANCES = 64


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class CounterExample:
    """A graph and inputs on which a rule goes wrong."""

    before: Any
    after: Any
    """What the rule made of `before`; `None` if it raised."""
    inputs: Mapping[str, np.ndarray]
    difference: Comparison

    def __repr__(self) -> str:
        lines = [f"before: {formula(self.before)}"]
        lines += [] if self.after is None else [f"after:  {formula(self.after)}"]
        lines += [f"with {name} = {comparison.shown(value)}" for name, value in self.inputs.items()]
        return "\n".join([*lines, str(self.difference)])


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RuleCheck:
    """What `check_rule` found. It is true if `ok`, and prints as a short report.

    Attributes:
        rule: The rule.
        tried: How many instances and examples it was applied to.
        fired: How many of those it changed.
        refused: On how many `rewrite` refused its replacement, which is safe but warns.
        compared: How many changed ones ran and gave values to compare.
        counter_example: The smallest that went wrong, if any.
        notes: Why instances were refused, or could not be built or run.
    """

    rule: Rule
    tried: int
    fired: int
    refused: int
    compared: int
    counter_example: CounterExample | None
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether the rule fired, and never changed a value."""
        return self.compared > 0 and self.counter_example is None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        name = f"rule {self.rule.name!r}"
        if self.counter_example is not None:
            verb = "raises" if self.counter_example.after is None else "changes a result"
            lines = [f"not ok: {name} {verb}", *str(self.counter_example).splitlines()]
        elif self.ok:
            lines = [f"ok: {name} fired on {self.fired} of {self.tried} instances and kept their values"]
        elif self.fired:
            lines = [f"not ok: {name} fired on {self.fired} instances, but none gave a value to compare"]
        else:
            lines = [
                f"not ok: {name} never fired on {self.tried} instances. Pass examples= that it rewrites."
            ]
        return "\n  ".join([*lines, *(f"note: {note}" for note in self.notes)])


def check_rule(
    rule: Rule,
    *,
    values: str = "edge",
    reference: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    gradients: bool = False,
    dtypes: Iterable[Any] | None = None,
    examples: Iterable[Any] = (),
    seed: int = 0,
) -> RuleCheck:
    """Apply a rule to small instances of its own pattern, and compare the values before and after.

    The instances vary in rank, in broadcasting and unknown shapes, in dtype, and in the constants and attrs
    that the pattern leaves open. Passing is evidence, not proof.

    Args:
        rule: The rule.
        values: `"edge"` includes zeros, huge and tiny numbers, `inf` and `nan`. For a rule that holds for
            real numbers, `"ordinary"` keeps to moderate ones, and judges only where the original is finite;
            `"positive"` also leaves out negative ones.
        reference: `"float64"` judges the rewritten float32 graph against the original in float64, at inputs
            that overflow or cancel in float32. It is for rules whose point is to differ.
        rtol: The relative tolerance, by default that of `verify`. With `rtol=0`, values must be equal.
        atol: The absolute tolerance, by default a tenth of `rtol`.
        gradients: Also compare gradients, on ordinary values.
        dtypes: The dtypes to try, in place of a range of floats, integers, complex64 and bool.
        examples: Further instances: targets, or tuples of a function and its `tf.TensorSpec`s or arguments.
        seed: The seed of all random choices.

    Returns:
        A report with `ok`, `fired` and a `counter_example`. A rule that never fired is not `ok`.
    """
    if not isinstance(rule, Rule):
        raise TermError(f"check_rule takes one Rule, not a {type(rule).__name__}.")
    if values not in ("edge", "ordinary", "positive"):
        raise TargetError(f"values is 'edge', 'ordinary' or 'positive', not {values!r}.")
    if reference not in (None, "float64"):
        raise TargetError(f"reference is 'float64' or None, not {reference!r}.")
    comparison.check_tolerances(rtol=rtol, atol=atol)
    check = _Check(rule, Standard(values, reference, rtol, atol, gradients), seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RewriteWarning)
        given = [case for example in _listed(examples) for case in check.of_example(example)]
        cases = [*check.generated(None if dtypes is None else _dtypes(dtypes)), *given]
    return check.report(cases)


class _Check:
    def __init__(self, rule: Rule, standard: Standard, seed: int) -> None:
        self.rule, self.standard, self.seed = rule, standard, seed
        self.tried = 0
        self.refusals: list[str] = []
        self.unfit: Counter[str] = Counter()
        self.notes: list[str] = []
        self.raised: CounterExample | None = None

    def applied(self, target: Any) -> Any:
        """The rewritten target, or `None` if the rule did not fire."""
        trace = Trace()
        self.tried += 1
        try:
            after = rewrite(target, [self.rule], trace=trace, once=True)
        except RewriteError as error:
            problem = failure("error", f"{type(error.__cause__).__name__}: {error.__cause__}")
            self.raised = self.raised or CounterExample(target, None, {}, problem)
            return None
        self.refusals += [refusal.reason for refusal in trace.refused[:1]]
        return after if trace.steps else None

    def generated(self, dtypes: Sequence[tf.DType] | None) -> list[Case]:
        """The instances that the rule changes, the plainest first."""
        patterns = self.rule.pattern if isinstance(self.rule.pattern, tuple) else (self.rule.pattern,)
        if self.rule.relation is not None and (side := left_side(self.rule.relation)) is not None:
            patterns = (side,)
        main, styles = dtypes or _DTYPES, [style for style in self.standard.styles if style != "extreme"]
        cases: list[Case] = []
        seen = set()
        for attempt in range(_ATTEMPTS):
            # First come scalars of each dtype. After them, every other instance has the first dtype.
            is_scalar = attempt < len(main)
            dtype = main[attempt if is_scalar else attempt // 2 % len(main) * (attempt % 2)]
            rank = 0 if is_scalar else 2 if attempt < 3 * len(main) else 4
            maker = Instantiation((self.seed, attempt), dtype, dtypes or _CAST_DTYPES, styles, rank)
            try:
                outputs = maker.outputs(patterns)
            except (Unfit, RecursionError) as error:
                self.unfit[str(error) if isinstance(error, Unfit) else "the pattern is too deep"] += 1
                continue
            for instance in self._variants(outputs, maker):
                key = _fingerprint(instance, maker.shapes)
                before = instance[0] if len(instance) == 1 else tuple(instance)
                if key not in seen and (after := self.applied(before)) is not None:
                    cases.append(Case(before, after, instance, maker.shapes))
                seen.add(key)
            if len(cases) >= _INSTANCES:
                break
        return sorted(cases, key=lambda case: _complexity(case, main[0]))

    def _variants(self, outputs: list[Tensor], maker: Instantiation) -> Iterator[list[Tensor]]:
        refusals = len(self.refusals)
        yield outputs
        # What is refused for its static shape goes through unnoticed when that shape is unknown.
        if maker.shapes and (len(self.refusals) > refusals or maker.random.random() < 0.25):
            yield variants.with_shapes(outputs, {name: _vaguer(s, maker) for name, s in maker.shapes.items()})

    def of_example(self, example: Any) -> Iterator[Case]:
        args: Sequence[Any] = ()
        if isinstance(example, tuple) and example and callable(example[0]):
            function, *args = example
            function = function if hasattr(function, "get_concrete_function") else tf.function(function)
            args = [tf.constant(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
            example = function.get_concrete_function(*args)
            args = () if any(isinstance(arg, tf.TypeSpec) for arg in tf.nest.flatten(args)) else args
        adapter = adapter_for(example)
        for target in adapter.traces() if isinstance(adapter, adapters.FunctionAdapter) else [example]:
            if (after := self.applied(target)) is not None:
                is_whole = isinstance(adapter, adapters.StoredAdapter | adapters.GraphAdapter)
                terms = [] if is_whole else adapter_for(target).results()
                tensors = [term for term in terms if type(term) is Tensor]
                yield Case(target, after, tensors if len(tensors) == len(terms) else None, args=args)
            else:
                self.notes.append("The rule did not fire on every example.")

    def report(self, cases: Sequence[Case]) -> RuleCheck:
        found, compared, errors = self.raised, 0, []
        for position, case in enumerate(cases if found is None else ()):
            with Judge(case, self.standard, np.random.default_rng([self.seed, position])) as judge:
                difference = judge.counter_example()
            self.notes += judge.notes
            compared += judge.compared > 0
            errors += [judge.error] if judge.error and not judge.compared else []
            if difference is not None:
                found = CounterExample(case.before, case.after, *difference)
                break
        notes = list(dict.fromkeys(self.notes))
        if self.refusals and found is None:
            notes.append(f"Refused on {len(self.refusals)} instances, such as: {self.refusals[0]}.")
        if errors and not compared:
            notes.append(errors[0])
        if self.unfit and not self.tried:
            notes.append(f"No instance could be built: {self.unfit.most_common(1)[0][0]}.")
        return RuleCheck(self.rule, self.tried, len(cases), len(self.refusals), compared, found, tuple(notes))


def _listed(examples: Any) -> list[Any]:
    is_one = not isinstance(examples, Iterable) or tf.is_tensor(examples) or isinstance(examples, Mapping)
    return [examples] if is_one else list(examples)


def _dtypes(dtypes: Any) -> list[tf.DType]:
    try:
        found = [tf.as_dtype(dtype) for dtype in ([dtypes] if isinstance(dtypes, str) else _listed(dtypes))]
    except TypeError as error:
        raise TargetError(f"dtypes takes a list of dtypes: {error}") from error
    if not found:
        raise TargetError("dtypes needs at least one dtype.")
    return found


def _vaguer(shape: Shape, maker: Instantiation) -> list[int | None] | None:
    choice = maker.random.random()
    return None if choice < 0.3 else [size if maker.random.random() > choice else None for size in shape]


def _fingerprint(outputs: Sequence[Tensor], shapes: Mapping[str, Shape]) -> Any:
    return tuple((op.type, op.node_def.attr) for op in postorder(outputs)), tuple(shapes.values())


def _complexity(case: Case, dtype: tf.DType) -> tuple[Any, ...]:
    leaves = [op.outputs[0] for op in postorder(case.terms or ()) if not op.flat]
    elements = sum(math.prod(case.shapes.get(t.op.name) or t.shape.dims or ()) for t in leaves)
    is_other = any(t.dtype != dtype for t in leaves if t.op.name in case.shapes)
    is_vague = any(t.shape.dims is None or None in t.shape.dims for t in leaves)
    return is_other or not case.shapes, is_vague, -len(case.shapes) * (elements == len(leaves)), elements
