"""The arguments that several commands share, and the checks on them that need no TensorFlow."""

import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from metatf.cli.terminal import CommandError

Shapes = dict[str, list[int | None]]
_Texts = list[str] | None

_OPEN_SIZES = ("none", "?", "-1")
_SIZE = re.compile(r"[0-9]{1,18}")


def pairs(texts: Sequence[str], form: str) -> dict[str, str]:
    """Each `KEY=VALUE`. The last `=` divides them, since a pattern has its own."""
    found: dict[str, str] = {}
    for text in texts:
        key, _, value = (part.strip() for part in text.rpartition("="))
        if not key or not value:
            raise CommandError(f"{text!r} is not of the form {form}.")
        if found.setdefault(key, value) != value:
            raise CommandError(f"{key!r} is given twice, as {found[key]!r} and as {value!r}.")
    return found


def words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def shapes(texts: Sequence[str]) -> Shapes:
    """The values of `--input-shape`."""
    found: Shapes = {}
    for key, text in pairs(texts, "KEY=1,128").items():
        listed = text.strip("[]() ").removesuffix(",")
        sizes = [size.strip() for size in listed.split(",")] if listed else []
        for size in sizes:
            if not _SIZE.fullmatch(size) and size.lower() not in _OPEN_SIZES:
                raise CommandError(
                    f"{size!r} in {key}={text} is not a size. Write whole numbers between commas, "
                    "and None for a size that stays open"
                )
        found[key] = [None if size.lower() in _OPEN_SIZES else int(size) for size in sizes]
    return found


def _valid_for(parse: Callable[[list[str]], object]) -> Callable[[_Texts], _Texts]:
    """A callback for a repeatable option, which turns the errors of `parse` into wrong usage."""

    def check(texts: _Texts) -> _Texts:
        try:
            parse(texts or [])
        except CommandError as error:
            raise BadParameter(str(error)) from None
        return texts

    return check


_valid_shapes = _valid_for(shapes)
_valid_places = _valid_for(lambda texts: pairs(texts, "KEY=PLACE"))


def _valid_budget(seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise BadParameter(f"give a number of seconds above 0, not {seconds:g}")
    return seconds


def _valid_tolerance(tolerance: float | None) -> float | None:
    if tolerance is not None and not tolerance >= 0:
        raise BadParameter(f"give a number from 0 up, not {tolerance:g}")
    return tolerance


def check_free(output: str | None, force: bool) -> None:
    """Refuse an empty path, or one that exists and may not be replaced, before any work is done."""
    if output == "":
        raise CommandError("The output's path is empty.")
    if output is None or force or not os.path.exists(output):
        return
    if not Path(output).is_dir() or any(Path(output).iterdir()):
        raise CommandError(f"{output} exists. Pass --force to replace it.")


MODEL_HELP = "A SavedModel folder, a binary or text GraphDef or MetaGraphDef, or a .keras or .h5 file."
_OUTPUT_HELP = "A .pb, .pbtxt, .meta or .metatxt file, or a SavedModel folder."

# Paths stay strings, since a closing slash tells `save` to write a SavedModel.
Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
Output = Annotated[str, Option("--output", "-o", metavar="OUT", help=_OUTPUT_HELP)]
ShortOutput = Annotated[str, Option("-o", metavar="OUT", help=_OUTPUT_HELP)]
Picture = Annotated[
    str | None, Option("--output", "-o", metavar="PICTURE", help="A .svg, .png, .pdf or .dot file.")
]
Inputs = Annotated[
    str | None,
    Option(metavar="FILE.npz", help="Arrays to feed, by input name. Inputs that it lacks are generated."),
]
InputShapes = Annotated[
    list[str] | None,
    Option(
        "--input-shape",
        metavar="KEY=1,128",
        callback=_valid_shapes,
        help="Give an input this shape, in which None is an open size. Repeatable.",
    ),
]
OutputPlaces = Annotated[
    list[str],
    Option(
        "--output",
        metavar="KEY=PLACE",
        callback=_valid_places,
        help="An output of the part, at a name that `find` or `show` prints. Repeatable.",
    ),
]
InputPlaces = Annotated[
    list[str] | None,
    Option("--input", metavar="KEY=PLACE", callback=_valid_places, help="An input of the part. Repeatable."),
]
Budget = Annotated[float, Option(metavar="SECONDS", callback=_valid_budget, help="How long to search.")]
Rtol = Annotated[
    float | None, Option(metavar="X", callback=_valid_tolerance, help="The relative tolerance in verifying.")
]
Atol = Annotated[
    float | None, Option(metavar="X", callback=_valid_tolerance, help="The absolute tolerance in verifying.")
]
Tags = Annotated[str | None, Option(metavar="TAG,...", help="Which meta graph of a SavedModel to take.")]
Force = Annotated[bool, Option("--force", "-f", help="Replace an existing output.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
MaxNodes = Annotated[int, Option(min=1, metavar="N", help="Fold the picture to at most this many boxes.")]
