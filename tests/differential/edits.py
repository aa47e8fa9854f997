"""The edits to try, each with what the program should compute afterwards."""

import dataclasses
import warnings
from collections.abc import Callable

from metatf.search import optimize

from metatf import RewriteWarning, Rule, mt, rewrite, var
from metatf.rules import ALGEBRA, INFERENCE, SIMPLIFY, STABILIZE

x, y = var("x"), var("y")
USERS_RULES = [
    Rule(x - y, x + (-y)),
    Rule(mt.tanh(x), mt.neg(mt.tanh(mt.neg(x)))),
    Rule(mt.square(x), x * x),
    Rule(mt.neg(mt.neg(x)), x),
    Rule(x * 1, x),
]


@dataclasses.dataclass(frozen=True)
class Edit:
    name: str
    apply: Callable
    """Takes the form and the feeds of the first run, and gives the edited target."""
    runs: Callable = lambda program: [program.feeds(0), program.feeds(1)]
    at_probe: Callable = lambda tensor: tensor
    outputs: Callable = lambda outputs, probe: outputs
    drops: tuple[str, ...] = ()
    """The observations that the edited program no longer promises."""


def rewriting(name, rules, **options):
    return Edit(name, lambda form, _: rewrite(form.target, rules, **options))


def optimized(form, feeds):
    with warnings.catch_warnings():
        # `optimize` checks its own result. With the shipped laws, that check should never be needed.
        warnings.filterwarnings("error", ".*does not agree", RewriteWarning)
        return optimize(form.target, cost="flops", budget=2)


UNEDITED = Edit("no edit", lambda form, _: form.original)
EDITS = [
    rewriting("SIMPLIFY", SIMPLIFY),
    rewriting("INFERENCE", INFERENCE),
    rewriting("STABILIZE", [*STABILIZE, *ALGEBRA, *SIMPLIFY]),
    rewriting("a user's rules", USERS_RULES, once=True),
    rewriting("SIMPLIFY", SIMPLIFY),
    Edit("optimize", optimized),
]
