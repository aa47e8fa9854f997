"""To be deleted: use `Printer`."""

from metatf.graph.targets.kinds import adapter_for
from metatf.graph.targets.types import Target
from metatf.meta.terms.printer import Printer


def formula(target: Target) -> str:
    return ", ".join(Printer(adapter_for(target).results()[:8]).lines())
