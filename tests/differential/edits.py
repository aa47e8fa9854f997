"""The edits to try, each with what the program should compute afterwards."""

import dataclasses
import warnings
from collections.abc import Callable

import tensorflow as tf

import metatf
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
    runs: tuple[int, ...] = (0, 1)
    """Which of the program's feeds to run it on, in turn."""
    inputs: Callable = lambda inputs: inputs
    """This and the next two change the program's own code as the edit should change its graph."""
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
        return metatf.optimize(form.target, cost="flops", budget=2)


def with_fixed_sizes(form, feeds):
    return metatf.set_shapes(form.target, {key: list(value.shape) for key, value in feeds.items()})


def deployed(form, feeds):
    frozen = metatf.freeze(with_fixed_sizes(form, feeds))
    return rewrite(metatf.inline(frozen), INFERENCE)


def without_a_branch(form, feeds):
    return rewrite(metatf.substitute(form.target, {"flag": False}), SIMPLIFY)


def with_a_scaled_probe(form, feeds):
    return metatf.substitute(form.target, {"probe": mt(form.target)["probe:0"] * 0.5})


UNEDITED = Edit("no edit", lambda form, _: form.original)
EDITS = [
    rewriting("SIMPLIFY", SIMPLIFY),
    rewriting("INFERENCE", INFERENCE),
    rewriting("ALGEBRA", [*STABILIZE, *ALGEBRA, *SIMPLIFY]),
    rewriting("user's rules", USERS_RULES, once=True),
    Edit("optimize", optimized),
    Edit("freeze", lambda form, _: metatf.freeze(form.target), drops=("gradient weight",)),
    Edit("inline", lambda form, _: rewrite(metatf.inline(form.target), SIMPLIFY)),
    Edit("set_shapes", lambda *given: rewrite(with_fixed_sizes(*given), INFERENCE), runs=(0, 0)),
    Edit("deploy", deployed, runs=(0, 0), drops=("gradient weight",)),
    Edit(
        "extract",
        lambda form, _: metatf.extract(form.target, {"part": "probe"}),
        runs=(0,),
        outputs=lambda outputs, probe: {"part": probe},
        drops=("total",),
    ),
    Edit(
        "add_outputs",
        lambda form, _: metatf.add_outputs(form.target, {"extra": "probe"}),
        outputs=lambda outputs, probe: outputs | {"extra": probe},
    ),
    Edit("substitute flag", without_a_branch, inputs=lambda inputs: inputs | {"flag": tf.constant(False)}),
    # A graph that was differentiated before the edit keeps its old gradient ops.
    Edit("substitute probe", with_a_scaled_probe, at_probe=lambda tensor: tensor * 0.5, drops=("gradient",)),
]
