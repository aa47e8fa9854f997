"""How terms are written: `mt`, operators, Python's arithmetic, and traced functions."""

from metatf.meta.notation.operator import token_for

__all__ = ["token_for"]
