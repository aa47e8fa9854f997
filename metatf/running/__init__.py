"""Runs any target as TensorFlow's users would, on given or generated inputs, and leaves no trace."""

from metatf.running.arrays import Argument, Arrays
from metatf.running.choosing import ANY_ONE, runner_for
from metatf.running.effects import changes_state, reaches_outside
from metatf.running.feeds import feeds_in
from metatf.running.functions import without_grappler
from metatf.running.loaders import Loader, SavedModelFolder
from metatf.running.notes import Notes
from metatf.running.outputs import own_signatures, steps_of
from metatf.running.runner import Run, Runner
from metatf.running.samples import Style
from metatf.running.timing import runner_to_time, seconds_by_round

__all__ = [
    "ANY_ONE",
    "Argument",
    "Arrays",
    "Loader",
    "Notes",
    "Run",
    "Runner",
    "SavedModelFolder",
    "Style",
    "changes_state",
    "feeds_in",
    "own_signatures",
    "reaches_outside",
    "runner_for",
    "runner_to_time",
    "seconds_by_round",
    "steps_of",
    "without_grappler",
]
