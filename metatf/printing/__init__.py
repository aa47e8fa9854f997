"""Graphs as text and pictures."""

from metatf.printing.text import DepthExceededException, TFlowPrinter, tf_dprint

__all__ = ["DepthExceededException", "TFlowPrinter", "tf_dprint"]
