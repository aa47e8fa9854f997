from typing import Any

from metatf.graph.program.body import Edit
from metatf.graph.targets.kinds import adapter_for

Target = Any


def bodies_of(target):
    return adapter_for(target).bodies()


def map_bodies(target, change):
    return adapter_for(target).transform(Edit(change))
