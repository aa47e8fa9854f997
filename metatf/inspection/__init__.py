"""What a model weighs, and how much work it does."""

from metatf.inspection.summaries import Summary, summary

__all__ = ["Summary", "summary"]
