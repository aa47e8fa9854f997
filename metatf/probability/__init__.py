"""Finds the densities in a TensorFlow Probability model, and non-centres the model."""

from metatf.probability.densities import Density, find_densities
from metatf.probability.noncentering import NonCentered, noncenter

__all__ = ["Density", "NonCentered", "find_densities", "noncenter"]
