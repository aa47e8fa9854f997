"""Patterns, the matcher, the engine and traces."""

from metatf.rewriting.engine import rewrite
from metatf.rewriting.explanation import explain
from metatf.rewriting.matching import Match, find
from metatf.rewriting.rule import Rule
from metatf.rewriting.trace import Trace

__all__ = ["Match", "Rule", "Trace", "explain", "find", "rewrite"]
