"""What a run left out or made up, in sentences for a report."""

from __future__ import annotations

from collections.abc import Iterable


class Notes(list[str]):
    """Sentences. `skipped` names again, in brief, each thing that was not run."""

    def __init__(self) -> None:
        super().__init__()
        self.skipped: list[str] = []

    def skip(self, names: Iterable[str], reason: str) -> None:
        """Record that some things did not run. `reason` follows the word "as"."""
        if names := list(names):
            self.skipped += names
            self.append(f"Left out, as {reason.rstrip('.')}: {listed(names)}.")

    def include(self, other: Notes) -> None:
        self.extend(other)
        self.skipped += other.skipped


def listed(names: Iterable[str], limit: int = 5) -> str:
    """Some names in a sentence, cut short if they are many."""
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - limit:,} more" if len(unique) > limit else ""
    return ", ".join(unique[:limit]) + more
