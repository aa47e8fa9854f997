"""How the library writes a rule, and how it collects the rules of a module."""

from __future__ import annotations

import functools
from types import ModuleType

from metatf.rewriting import Rule

equation = functools.partial(Rule, same_gradient=True)
"""A rule whose two sides have the same derivative, so that a gradient that was traced before stays right."""


def rules_in(*modules: ModuleType) -> list[Rule]:
    """The rules that some modules define, in the order in which they are written."""
    return [value for module in modules for value in vars(module).values() if isinstance(value, Rule)]
