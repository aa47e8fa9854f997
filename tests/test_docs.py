"""Runs every example in the README, CONTRIBUTING.md, the docs and `examples/`.

A page's `python` blocks run in order, in one namespace and an empty folder. A `text` block that directly
follows one is its output. In a `console` block, each `$ metatf ...` line runs, and the lines below it are its
output. `...` in an output stands for anything. Only `sh` blocks, which install and build, are not run.
"""

import doctest
import re
import runpy
import shutil

import pytest

from metatf.extend import Family
from tests.command import run_command
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```\n(?:\n*```text\n(.*?)^```$)?", re.DOTALL | re.MULTILINE)
INCLUDE = re.compile(r'^--8<-- "(.*)"\n', re.MULTILINE)
RADON = ROOT.parent / "shared/data/posteriordb/radon_mn.json"
MARKS = {"radon.md": [pytest.mark.slow, pytest.mark.skipif(not RADON.exists(), reason=f"{RADON} is absent")]}


def assert_shows(expected, printed):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(expected, printed, flags), f"It printed:\n{printed}"


def run_commands(block):
    for command, expected in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
        program, arguments = command.replace("\\\n", " ").split(maxsplit=1)
        assert program == "metatf"
        result = run_command(arguments)
        assert (result.status != 0) == expected.lower().startswith("error"), result.err
        assert_shows(expected or "...", result.out + result.err)


@pytest.fixture(autouse=True)
def as_a_new_program(tmp_path, monkeypatch):
    """An empty folder to work in, and no op families but the shipped ones."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    shipped = set(Family.types)
    yield
    for op_type in set(Family.types) - shipped:
        Family.unregister(op_type)


@pytest.mark.filterwarnings("ignore::metatf.errors.RewriteWarning")
@pytest.mark.parametrize(
    "page",
    [pytest.param(p, id=p.name, marks=MARKS.get(p.name, ())) for p in PAGES if BLOCK.search(p.read_text())],
)
def test_a_page_runs_and_prints_what_it_shows(page, tmp_path, capsys):
    if page.name == "radon.md":
        shutil.copy(RADON, tmp_path)
    namespace = {"__name__": "docs"}
    for number, (language, code, output) in enumerate(BLOCK.findall(page.read_text())):
        if language == "console":
            run_commands(code)
        elif not INCLUDE.fullmatch(code):  # an included example has its own test below
            if "import onnxruntime" in code:  # a page's last block, so the others run without it
                pytest.importorskip("onnxruntime")
            source = tmp_path / f"block_{number}.py"  # AutoGraph reads a function's source from its file
            source.write_text(code)
            exec(compile(code, str(source), "exec"), namespace)
            assert_shows(output or "...", capsys.readouterr().out)


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
@pytest.mark.sweep(slow=["noncenter", "resnet_relu"])
def test_an_example_runs_and_its_own_checks_hold(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out.strip()
