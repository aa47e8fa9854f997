"""Reads what the arguments name: rules, patterns and input arrays."""

from __future__ import annotations

import os
import sys
import traceback
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import metatf.rules
from metatf.cli import options
from metatf.cli.pattern_text import OpTypes, parse_pattern, parse_rule
from metatf.cli.terminal import CommandError
from metatf.graph import TFlowMetaGraph
from metatf.graph.targets import Target, bodies_of
from metatf.meta.terms import Term
from metatf.ops import suggestion
from metatf.rewriting import Match, Rule, find

Feeds = tuple[dict[str, np.ndarray], ...]
"""The arguments for running a model: none, or its inputs by name."""

# Laws apply in both directions, so a greedy rewrite would never finish with them.
_LISTS = {name.lower(): getattr(metatf.rules, name) for name in metatf.rules.__all__ if name != "LAWS"}


def op_types(graph: TFlowMetaGraph) -> OpTypes:
    return {op.type: op.op_def for body in bodies_of(graph) for op in body.ops}


def highlighted(graph: TFlowMetaGraph, target: Target, text: str) -> Sequence[str | Match]:
    """A value of `--highlight`: the name of a node or scope in `target`, or else a pattern's matches."""
    names = {name for body in bodies_of(target) for name in body.by_name}
    scope, types = text.rstrip("/") + "/", op_types(graph)
    is_name = text.partition(":")[0] in names or any(name.startswith(scope) for name in names)
    # `Relu` means every op of that type, though TensorFlow names the first of them `Relu` too.
    return [text] if is_name and text not in types else find(target, parse_pattern(text, types))


def profile_labels(graph: TFlowMetaGraph, texts: Sequence[str]) -> dict[str | Term, str]:
    """The values of `--label`, by op type or by pattern."""
    types = op_types(graph)
    return {
        key if key.isidentifier() or key in types else parse_pattern(key, types): label
        for key, label in options.pairs(texts, "TYPE=NAME").items()
    }


def feeds(path: str | None) -> Feeds:
    """The arrays of an `.npz` file, if there is one. Pickles are never read."""
    if path is None:
        return ()
    advice = "Write it with `numpy.savez(path, input_name=array)`, with no arrays of objects."
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = dict(archive)
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise CommandError(f"Cannot read {path}: {str(error).rstrip('.')}. {advice}") from error
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise CommandError(f"{path} is not an archive of arrays. {advice}")
    return (arrays,)


def rules(graph: TFlowMetaGraph, texts: Sequence[str], named: Sequence[str]) -> list[Rule]:
    """The rules of `--rule`, and then those of the lists and files of `--rules`, without repeats."""
    types = op_types(graph) if texts else {}
    found = [parse_rule(text, types) for text in texts]
    for entry in named:
        for name in [entry] if os.path.isfile(entry) else options.words(entry) or [entry]:
            if name.lower() in _LISTS:
                found += _LISTS[name.lower()]
            elif name.lower().endswith(".py"):
                found += _rules_in(Path(name))
            elif name.lower() == "laws":
                raise CommandError("Laws hold in both directions, so they take a search: `metatf optimize`.")
            else:
                hint = " One rule's text goes after --rule." if "->" in entry else suggestion(name, _LISTS)
                raise CommandError(f"--rules takes {', '.join(_LISTS)} or a .py file, not {name!r}.{hint}")
    return list(dict.fromkeys(found))


def _rules_in(path: Path) -> list[Rule]:
    """A file's `RULES`; without that, the rules and lists of rules that it names, in order."""
    names = _run(path)
    if "RULES" in names:
        chosen = names["RULES"] if isinstance(names["RULES"], list | tuple) else [names["RULES"]]
        for item in chosen:
            if not isinstance(item, Rule):
                raise CommandError(f"RULES in {path} holds a {type(item).__name__}, which is not a Rule.")
    else:
        # A shipped list that the file merely imports does not count.
        own = [value for value in names.values() if all(value is not shipped for shipped in _LISTS.values())]
        chosen = [item for value in own for item in (value if isinstance(value, list | tuple) else [value])]
    found = [item for item in chosen if isinstance(item, Rule)]
    if not found:
        raise CommandError(f"{path} defines no rule. Put `RULES = [Rule(pattern, replacement)]` in it.")
    return found


def _run(path: Path) -> dict[str, object]:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from error
    if b"\0" in source:
        raise CommandError(f"{path} is not Python source in UTF-8. If it is UTF-16, save it as UTF-8.")
    names: dict[str, object] = {"__name__": "__main__.rules", "__file__": str(path)}
    folder = str(path.resolve().parent)
    sys.path.append(folder)  # the file may import its neighbours, as a script can
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), names)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        reason = error.msg if isinstance(error, SyntaxError) else error
        place = f"{path}, line {line}" if line else path
        raise CommandError(f"{place}: {type(error).__name__}: {reason}") from error
    finally:
        sys.path.remove(folder)
    return names
