"""Patterns, the matcher, the engine and traces."""

from metatf.rewriting.engine import rewrite
from metatf.rewriting.explanation import explain
from metatf.rewriting.guards import Decline
from metatf.rewriting.law import Law
from metatf.rewriting.matching import Match, find
from metatf.rewriting.rules import Rule, rule
from metatf.rewriting.trace import Trace

__all__ = ["Decline", "Law", "Match", "Rule", "Trace", "explain", "find", "rewrite", "rule"]
