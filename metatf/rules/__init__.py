"""Ready-made rules. Each name is a plain list, so they combine with `+`."""

from metatf.rules.lists import ALGEBRA, INFERENCE, LAWS, PORTABLE, SIMPLIFY, STABILIZE, STRIP

__all__ = ["ALGEBRA", "INFERENCE", "LAWS", "PORTABLE", "SIMPLIFY", "STABILIZE", "STRIP"]
