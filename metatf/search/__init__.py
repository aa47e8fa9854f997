"""Finds the cheapest form of a program that some laws allow, and proves two forms equal."""

from metatf.rewriting import Law as Law
from metatf.search.egraph import EGraph
from metatf.search.optimizing import optimize
from metatf.search.proving import Proof, prove
from metatf.search.serialized import Extraction, cheapest

__all__ = ["EGraph", "Extraction", "Proof", "cheapest", "optimize", "prove"]
