"""The former home of the static shapes."""

from metatf.meta.facts.queries import dims_of, shapes_of
from metatf.meta.facts.record import Rejected
from metatf.meta.facts.sizes import Dims

__all__ = ["Dims", "Rejected", "dims_of", "shapes_of"]
