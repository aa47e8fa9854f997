"""Conditions for `Rule(..., when=)` that join by `&`, `|` and `~`, and that say why they refuse."""

from metatf.rewriting.guards import *  # noqa: F403
from metatf.rewriting.guards import __all__ as __all__
