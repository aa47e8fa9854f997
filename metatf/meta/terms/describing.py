"""To be deleted: import from `printer`."""

from metatf.meta.terms.printer import attr_keywords as written_attrs

__all__ = ["written_attrs"]
