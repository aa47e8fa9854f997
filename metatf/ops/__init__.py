"""What is true of op types: TensorFlow's registry, their effects, and the families that decode them."""

from metatf.ops import traits, values
from metatf.ops.library import suggestion
from metatf.ops.schema import Argument
from metatf.ops.sizes import Undecided
from metatf.ops.synonyms import HINT_ATTRS, versions_of
from metatf.ops.values import Attr, decode

__all__ = [
    "HINT_ATTRS",
    "Argument",
    "Attr",
    "Undecided",
    "decode",
    "suggestion",
    "traits",
    "values",
    "versions_of",
]
