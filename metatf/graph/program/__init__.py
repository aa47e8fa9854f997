"""A whole program, whatever it was read from, and the one way to rebuild it."""

from metatf.graph.program.body import Body, Editor, identity, map_ops, tidied
from metatf.graph.program.feeds import behind_feeds
from metatf.graph.program.inlining import reason_not_to_inline
from metatf.graph.program.places import Place
from metatf.graph.program.program import Program, Signature

__all__ = [
    "Body",
    "Editor",
    "Place",
    "Program",
    "Signature",
    "behind_feeds",
    "identity",
    "map_ops",
    "reason_not_to_inline",
    "tidied",
]
