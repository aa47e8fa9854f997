"""Each kind of target, read as a program and written back."""

from metatf.graph.targets.adapter import Adapter
from metatf.graph.targets.keras_inputs import is_keras_model
from metatf.graph.targets.kinds import (
    adapter_for,
    bodies_of,
    edit,
    is_python_function,
    map_bodies,
    programs_of,
)
from metatf.graph.targets.types import Target

__all__ = [
    "Adapter",
    "Target",
    "adapter_for",
    "bodies_of",
    "edit",
    "is_keras_model",
    "is_python_function",
    "map_bodies",
    "programs_of",
]
