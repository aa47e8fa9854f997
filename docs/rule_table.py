"""Writes the tables of rules into rule-library.md. Run it as `python docs/rule_table.py`."""

import ast
import itertools
import re
from pathlib import Path

import metatf.rules

PAGE = Path(__file__).with_name("rule-library.md")
LISTS = ("SIMPLIFY", "ALGEBRA", "STABILIZE", "INFERENCE", "STRIP", "PORTABLE")


def descriptions():
    """The first paragraph of each rule's docstring, by name. It is in the function, or below the rule."""
    found = {rule.name: rule.__doc__ for name in LISTS for rule in getattr(metatf.rules, name)}
    for path in sorted(Path(metatf.rules.__file__).parent.rglob("*.py")):
        for statement, following in itertools.pairwise(ast.parse(path.read_text("utf-8")).body):
            name = ast.unparse(statement.targets[0]) if isinstance(statement, ast.Assign) else None
            if name in found and not ast.unparse(statement.value).startswith("Law"):
                found[name] = ast.literal_eval(following.value)
    return {name: " ".join(text.split("\n\n")[0].split()) for name, text in found.items()}


def table(list_name):
    """A rule's docstring is one sentence on what it does, and then why."""
    described = descriptions()
    lines = ["| rule | rewrites | why |", "|---|---|---|"]
    for rule in getattr(metatf.rules, list_name):
        if list_name == "SIMPLIFY" or rule not in metatf.rules.SIMPLIFY:
            what, why = re.split(r"(?<=[^.])\. (?=[A-Z`])", described[rule.name], maxsplit=1)
            lines.append(f"| `{rule.name}` | {what} | {why} |")
    return "\n".join(lines)


def with_tables(page):
    for name in LISTS:
        start, end = f"<!-- {name}: made by rule_table.py -->", f"<!-- end of {name} -->"
        before, rest = page.split(start)
        page = f"{before}{start}\n\n{table(name)}\n\n{end}{rest.split(end)[1]}"
    return page


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text("utf-8")), "utf-8")
