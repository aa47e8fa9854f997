"""Unification and substitution of terms, and the hooks for the logic libraries."""

from metatf.meta.logic.stand_ins import StandIns

__all__ = ["StandIns"]
