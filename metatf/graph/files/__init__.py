"""Model files, read and written."""

from metatf.graph.files import atomic
from metatf.graph.files.saving import check_destination

__all__ = ["atomic", "check_destination"]
