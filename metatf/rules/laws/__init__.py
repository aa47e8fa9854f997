"""The laws of tensor algebra, for `optimize` and `prove`."""

from metatf.rules.laws.catalogue import LAWS

__all__ = ["LAWS"]
