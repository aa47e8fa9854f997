"""Graphs as text and pictures."""

from metatf.printing.difference import diff
from metatf.printing.drawing import draw
from metatf.printing.tree import DepthExceededException, TFlowPrinter, tf_dprint

__all__ = ["DepthExceededException", "TFlowPrinter", "diff", "draw", "tf_dprint"]
