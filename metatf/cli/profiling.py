"""The work of the `profile` command."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from metatf.cli import loading, options
from metatf.cli.pattern_text import parse_pattern
from metatf.cli.terminal import Terminal
from metatf.graph import TFlowMetaGraph
from metatf.meta.terms.types import Term
from metatf.profiling import Profile


def labels(graph: TFlowMetaGraph, texts: Sequence[str]) -> dict[str | Term, str]:
    """The values of `--label`, by op type or by pattern."""
    types = loading.op_types(graph)
    return {
        key if key.isidentifier() or key in types else parse_pattern(key, types): label
        for key, label in options.pairs(texts, "TYPE=NAME").items()
    }


def report(terminal: Terminal, result: Profile, view: str, depth: int, logdir: str | None) -> None:
    rows = result.by_scope(depth) if view == "scope" else getattr(result, f"by_{view}")()
    saved = None if logdir is None else str(result.save(logdir))
    terminal.add({"rows": list(map(dataclasses.asdict, rows))})
    terminal.add({key: getattr(result, key) for key in ("runs", "time_us", "wall_us", "notes")})
    text = str(result) if view == "type" else "\n".join([str(rows), *result.notes])
    terminal.finish({"output": saved}, text, f"Wrote {saved}" if saved else "")
