"""Watching graphs and eager code run: profiles, type names of your own, callbacks and recordings."""

from metatf.profiling.callbacks import (
    add_execution_callback,
    clear_execution_callbacks,
    execution_callback,
    remove_execution_callback,
)
from metatf.profiling.labels import rename_type
from metatf.profiling.profiler import profile
from metatf.profiling.recording import record
from metatf.profiling.results import Profile

__all__ = [
    "Profile",
    "add_execution_callback",
    "clear_execution_callbacks",
    "execution_callback",
    "profile",
    "record",
    "remove_execution_callback",
    "rename_type",
]
