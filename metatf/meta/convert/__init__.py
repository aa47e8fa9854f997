"""Conversion both ways between terms and TensorFlow's objects."""

from metatf.meta.convert import eager
from metatf.meta.convert.building import describe
from metatf.meta.convert.conversion import as_tensor, handle_of, metatize
from metatf.meta.convert.function_defs import called_function
from metatf.meta.convert.functions import callees_of, definitions
from metatf.meta.convert.writing import Names

__all__ = [
    "Names",
    "as_tensor",
    "called_function",
    "callees_of",
    "definitions",
    "describe",
    "eager",
    "handle_of",
    "metatize",
]
