"""Every form that the laws give a random program is computed, not only the one that would be chosen."""

import math
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from metatf.meta.convert import eager
from metatf.meta.terms.printer import InfixPrinter
from metatf.rewriting.egraph.saturation import Saturation
from metatf.rewriting.law import directions
from metatf.rules import LAWS
from metatf.search import EGraph
from tests.rules.laws.random_programs import Program


def checked_laws(seed):
    """The name of the law behind each merge in a program's e-graph, all of which hold."""
    with tf.Graph().as_default():
        program = Program(seed)
    classes, values = EGraph(program.result)._classes, []
    Saturation(classes, list(directions(LAWS))).run(math.inf, max_nodes=250)  # the inaccurate forms too
    for node in classes.nodes:
        if node.head is None:
            values.append(program.feeds[node.original.op.name])
        elif not node.operands:
            values.append(node.term.op.node_def.attr["value"])
        else:
            operands = [values[operand] for operand in node.operands]
            values.append(eager.compute(node.term.op.node_def.attr, operands)[node.term.value_index])
    for before, after, rule in classes.links:
        old, new = values[before], values[after]
        if old.shape != new.shape or not np.allclose(old, new, rtol=1e-9, atol=1e-9):
            sides = InfixPrinter([classes.nodes[before].term, classes.nodes[after].term]).lines()
            pytest.fail(f"seed {seed}: {rule} says that {sides[0]} = {sides[1]}")
    return [link.rule.name for link in classes.links if link.rule]


@pytest.mark.parametrize("seeds", [range(80), pytest.param(range(80, 1500), marks=pytest.mark.slow)])
def test_all_forms_of_a_program_have_its_value(seeds):
    used = Counter(name for seed in seeds for name in checked_laws(seed))
    assert {"regroup", "distribute", "collect", "select", "blocks", "repeat", "look_up"} <= set(used)
