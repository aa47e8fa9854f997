"""The edits to try, each with what the program should compute afterwards."""

import dataclasses
import random
import warnings
from collections.abc import Callable

import tensorflow as tf

import metatf
from metatf import RewriteWarning, Rule, mt, rewrite, var
from metatf.rules import ALGEBRA, INFERENCE, PORTABLE, SIMPLIFY, STABILIZE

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
    weight: Callable = lambda weight: weight
    """The value that the edit gives to the trainable variable."""
    suits: Callable = lambda program: True
    forms: tuple[str, ...] | None = None
    """The forms that it is for, if not all."""
    freezes: bool = False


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


def behind_a_function(form, feeds):
    spec = tf.TensorSpec([None, 3], feeds["a"].dtype, "a")
    first = tf.function(lambda a: {"halved": a * 0.5}, input_signature=[spec], autograph=False)
    return rewrite(metatf.compose(first, form.target, {"halved": "a"}), SIMPLIFY)


def cut_and_joined(form, feeds):
    first = metatf.extract(form.target, {"cut": "probe"})
    second = metatf.extract(form.target, {"y": "y", "z": "z"}, {"cut": "probe"})
    return metatf.compose(first, second, {"cut": "cut"})


def with_another_weight(form, feeds):
    model = form.target
    return rewrite(metatf.with_weights(model, {"weight": model.weights["weight"].T}), INFERENCE)


def renamed(form, feeds):
    model = metatf.rename(form.target, {"probe": "inner/seen"})
    if form.name == "SavedModel":  # the keys are swapped, and swapped back
        swaps = {"inputs": {"a": "c", "c": "a"}, "outputs": {"y": "z", "z": "y"}}
        model = rewrite(metatf.rename_signature(model, "serving_default", "other", **swaps), SIMPLIFY)
        model = metatf.rename_signature(model, "other", "serving_default", **swaps)
    return model


def chained(form, feeds):
    """Each edit must also work on what the others leave."""
    steps = [
        lambda target: rewrite(target, SIMPLIFY),
        lambda target: rewrite(target, INFERENCE),
        lambda target: rewrite(target, USERS_RULES, once=True),
        lambda target: rewrite(target, [*STABILIZE, *ALGEBRA]),
        lambda target: rewrite(target, PORTABLE),
        lambda target: metatf.optimize(target, cost="ops", budget=1),
        lambda target: metatf.set_shapes(target, {"c": [1, 3]}),
        metatf.inline,
    ]
    target = form.target
    for step in random.Random(feeds["a"].tobytes()).sample(steps, 4):
        target = step(target)
    return target


UNEDITED = Edit("no edit", lambda form, _: form.original)
EDITS = [
    rewriting("SIMPLIFY", SIMPLIFY),
    rewriting("INFERENCE", INFERENCE),
    rewriting("ALGEBRA", [*STABILIZE, *ALGEBRA, *SIMPLIFY]),
    rewriting("user's rules", USERS_RULES, once=True),
    Edit("optimize", optimized),
    Edit("freeze", lambda form, _: metatf.freeze(form.target), drops=("gradient weight",), freezes=True),
    Edit("inline", lambda form, _: rewrite(metatf.inline(form.target), SIMPLIFY)),
    Edit("set_shapes", lambda *given: rewrite(with_fixed_sizes(*given), INFERENCE), runs=(0, 0)),
    Edit("deploy", deployed, runs=(0, 0), drops=("gradient weight",), freezes=True),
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
    Edit(
        "compose",
        behind_a_function,
        inputs=lambda inputs: inputs | {"a": inputs["a"] * 0.5},
        drops=("total", "gradient a"),
        forms=("function", "SavedModel"),
    ),
    # Each half has its own copy of the variables.
    Edit(
        "cut and join",
        cut_and_joined,
        drops=("total", "gradient weight"),
        suits=lambda program: not program.assigns,
        forms=("function", "SavedModel"),
    ),
    Edit("with_weights", with_another_weight, weight=tf.transpose, forms=("SavedModel",)),
    Edit("rename", renamed),
    Edit("several", chained),
]
