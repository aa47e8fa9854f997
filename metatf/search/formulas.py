"""To be deleted: use `InfixPrinter`."""

from collections.abc import Sequence

from metatf.meta.terms.core import Tensor
from metatf.meta.terms.printer import InfixPrinter


def formulas(terms: Sequence[Tensor]) -> list[str]:
    return InfixPrinter(terms).lines()
