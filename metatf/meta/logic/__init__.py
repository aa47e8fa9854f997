"""Unification and substitution of terms, and the hooks for the logic libraries."""
