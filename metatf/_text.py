"""Counts, lists and JSON, as messages and reports write them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

Json: TypeAlias = "Mapping[str, Json] | Sequence[Json] | str | float | None"


def counted(count: int, noun: str, ending: str = "s") -> str:
    """A count with its noun: `1 op`, `2,000 ops`."""
    return f"{count:,} {noun}{'' if count == 1 else ending}"


def listed(names: Iterable[str], limit: int = 5, *, repeats: bool = False) -> str:
    """The first few names, and how many more there are. Each counts once, unless `repeats` is true."""
    shown = list(names if repeats else dict.fromkeys(names))
    more = f" and {len(shown) - limit:,} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more


def truncated(text: str, limit: int) -> str:
    """At most `limit` characters of `text`, ending in `...` if some are left out."""
    return text if len(text) <= limit else text[: limit - 3] + "..."


def strict_json(value: object) -> Json:
    """`value` in the types that strict JSON has. Arrays become lists, and `nan` and `inf` strings."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(strict_json, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)
