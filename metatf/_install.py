"""Detects the two look-alike distributions that overwrite miniKanren's and logical-unification's files."""

from importlib import metadata

from metatf.errors import MetaTFError

_IMPOSTORS = ("kanren", "unification")


def check_logic_libraries() -> None:
    """Raise, with the repair, if a distribution named `kanren` or `unification` is installed."""
    found = [name for name in _IMPOSTORS if any(metadata.distributions(name=name))]
    if found:
        raise MetaTFError(
            f"The distribution {' and '.join(map(repr, found))} overwrites files of 'miniKanren' and "
            "'logical-unification', which metatf needs. Repair it with:\n"
            f"  pip uninstall -y {' '.join(found)}\n"
            "  pip install --force-reinstall --no-deps miniKanren logical-unification"
        )
