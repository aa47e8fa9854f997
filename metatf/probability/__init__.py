"""Finds the densities in a TensorFlow Probability model, and derives an equal model that samples better."""

from metatf.probability.conjugacy import Observations, conjugateo
from metatf.probability.densities import Density, densityo, find_densities
from metatf.probability.families import register_family
from metatf.probability.marginalization import Marginalized, marginalize
from metatf.probability.noncentering import NonCentered, noncenter

__all__ = [
    "Density",
    "Marginalized",
    "NonCentered",
    "Observations",
    "conjugateo",
    "densityo",
    "find_densities",
    "marginalize",
    "noncenter",
    "register_family",
]
