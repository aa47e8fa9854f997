"""`Standard`: what two programs are held to. `Trial`: one run of the first, to repeat with the second."""

from __future__ import annotations

import dataclasses
import enum
import math
import numbers
from typing import NamedTuple

from metatf.errors import TargetError
from metatf.running import Run


class Kind(enum.Enum):
    """What a trial's inputs are like."""

    RUN = "ordinary values"
    SIZE = "ordinary values in another shape"
    STATE = "ordinary values, with the variables as an earlier call left them, or moved a little"
    TIE = "zeros and a few round numbers, so that values coincide"
    SPECIAL = "flags, strings, keys and the graphs' own thresholds"
    FAR = "values far from ordinary ones"
    OVERFLOW = "values at which any way of computing may overflow"
    EDGE = "inf, nan and the ends of each dtype, where rounding excuses nothing"
    EXTREME = "values at which float32 fails and float64 does not"

    @property
    def is_ordinary(self) -> bool:
        return self in (Kind.RUN, Kind.SIZE, Kind.STATE)


class Trial(NamedTuple):
    kind: Kind
    run: Run
    magnitude: float = 1.0
    """The size of its floating-point inputs, if that is far from ordinary."""


@dataclasses.dataclass(frozen=True)
class Standard:
    """The arguments of `verify` or `check_rule`. Only a rule has `values`, which say what it promises."""

    rtol: float | None = None
    atol: float | None = None
    gradients: bool = False
    values: str | None = None
    reference: str | None = None

    def __post_init__(self) -> None:
        for name, value in ("rtol", self.rtol), ("atol", self.atol):
            if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
                raise TargetError(f"{name} must be a finite number that is not negative, not {value!r}.")

    @property
    def is_for_rules(self) -> bool:
        """Whether the programs are small instances of a rule, and not models of any size."""
        return self.values is not None

    @property
    def is_for_reals(self) -> bool:
        """Whether they need agree only as functions of real numbers, where the first one is finite."""
        return self.values in ("ordinary", "positive") or self.reference is not None

    @property
    def run_styles(self) -> tuple[str, ...]:
        """The styles of the ordinary runs, the plainest first."""
        if not self.is_for_rules:
            return "unit", "centered", "large"
        return ("positive",) * 3 if self.values == "positive" else ("positive", "signed", "wide")

    @property
    def constant_styles(self) -> tuple[str, ...]:
        """The styles of the constants in a rule's instances."""
        return (*self.run_styles, self.run_styles[1], *([] if self.is_for_reals else ["edge"] * 3))

    def allows(self, number: float) -> bool:
        """Whether an input may have this value."""
        is_moderate = abs(number) <= 1e6 or not self.is_for_rules
        return is_moderate and (number > 0 or self.values != "positive")
