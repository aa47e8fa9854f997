"""Many equal forms of a graph at once: the e-graph, its saturation by rules, and why two terms are equal."""

from metatf.rewriting.egraph.bodies import Writer, exits, replaced, rewritable
from metatf.rewriting.egraph.classes import Classes, Link, Node
from metatf.rewriting.egraph.enumeration import forms
from metatf.rewriting.egraph.explanation import Explanation
from metatf.rewriting.egraph.saturation import FOLDING, Judge, Saturation, Stop

__all__ = [
    "FOLDING",
    "Classes",
    "Explanation",
    "Judge",
    "Link",
    "Node",
    "Saturation",
    "Stop",
    "Writer",
    "exits",
    "forms",
    "replaced",
    "rewritable",
]
