"""miniKanren goals over graphs, which take time in proportion to the number of nodes."""

from metatf.relations.properties import attro, consto, dtypeo, nameo, shapeo, well_formedo
from metatf.relations.walking import equivo, fixpointo, matcho, rewriteo, subtermo

__all__ = [
    "attro",
    "consto",
    "dtypeo",
    "equivo",
    "fixpointo",
    "matcho",
    "nameo",
    "rewriteo",
    "shapeo",
    "subtermo",
    "well_formedo",
]
