"""import-linter compares folders. This looks at single modules, with each `__init__.py` as one of them."""

import ast
import graphlib

from tests.support import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "metatf").rglob("*.py")
}


def imports_of(path):
    """The library's modules that a file imports anywhere, also inside functions and for annotations."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            submodules = [f"{node.module}.{alias.name}" for alias in node.names]
            found.update(name if name in MODULES else node.module for name in submodules)
    return found & MODULES.keys()


def test_no_modules_import_each_other_in_a_circle():
    order = list(
        graphlib.TopologicalSorter({name: imports_of(p) for name, p in MODULES.items()}).static_order()
    )
    assert order.index("metatf.meta.terms.core") < order.index("metatf.extend")
