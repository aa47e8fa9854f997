"""What a release offered and wrote keeps working.

Each release has a folder here. Its `surface.json` lists the public names, the command's options and the rules
of each list. Its models were saved by that release, and compute `relu(t @ [[1], [2]])` with labelled ops.
"""

import importlib
import inspect
import json
from pathlib import Path

import pytest
import typer

import metatf
import metatf.rules
from metatf import Rule, find, load, mt, profile, rewrite, save, var
from metatf.cli.commands import app
from tests.loaders import served

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
PARAMETER = inspect.Parameter
x, y = var("x"), var("y")

# The parameters that could be passed only by keyword, and so may move.
KEYWORD_ONLY = {
    "Rule": "same_gradient",
    "TFlowMetaOp": "control_inputs",
    "check_rule": "values reference rtol atol gradients dtypes examples seed",
    "diff": "max_nodes",
    "draw": "max_nodes",
    "get_collection": "exact",
    "normalize_tf_graph": "optimizers",
    "profile": "labels runs optimize signature",
    "rename_type": "as_function",
    "rewrite": "outputs trace once max_steps",
    "verify": "gradients rtol atol",
    "noncenter": "arguments",
}


def released(section):
    surfaces = [(release.name, json.loads((release / "surface.json").read_text())) for release in RELEASES]
    return [
        pytest.param(name, entry, id=f"{version}-{name}")
        for version, surface in surfaces
        for name, entry in surface[section].items()
    ]


def imported(path):
    module, name = path.split(":")
    return getattr(importlib.import_module(module), name)


@pytest.mark.parametrize(("path", "entry"), released("names"))
def test_a_name_keeps_its_import_path_parameters_and_members(path, entry):
    module, name = path.split(":")
    value = imported(path)
    assert name in importlib.import_module(module).__all__
    assert getattr(metatf, name, value) is value
    if entry.get("members"):
        declared = {member for base in value.__mro__ for member in inspect.get_annotations(base)}
        assert not set(entry["members"]) - declared - set(dir(value))
    if entry.get("parameters") is not None:
        assert_can_be_called_as_before(value, entry["parameters"], KEYWORD_ONLY.get(name, "").split())


def assert_can_be_called_as_before(function, old, keyword_only):
    parameters = inspect.signature(function).parameters
    assert not set(old) - set(parameters)
    positional = [name for name in old if name not in keyword_only]
    assert list(parameters)[: len(positional)] == positional
    assert all(parameters[name].kind != PARAMETER.KEYWORD_ONLY for name in positional)
    for new in (parameter for name, parameter in parameters.items() if name not in old):
        assert new.default is not PARAMETER.empty or new.kind in (
            PARAMETER.VAR_POSITIONAL,
            PARAMETER.VAR_KEYWORD,
        )


@pytest.mark.parametrize(("name", "options"), released("commands"))
def test_a_command_keeps_its_options(name, options):
    parameters = typer.main.get_command(app).commands[name].params
    assert not set(options) - {option for each in parameters for option in (*each.opts, *each.secondary_opts)}


@pytest.mark.parametrize(("name", "rules"), released("rules"))
def test_a_list_keeps_its_rules(name, rules):
    assert not set(rules) - {rule.name for rule in getattr(metatf.rules, name)}


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
@pytest.mark.parametrize("name", ["labelled", "labelled.pbtxt"])
def test_a_released_file_keeps_its_values_and_labels(release, name, tmp_path):
    model = load(release / name)
    assert len(find(model, mt.matmul(x, y))) == len(find(model, mt.relu(x))) == 1
    assert {"matmul_LOVE", "relu_LOVE"} <= {row.name for row in profile(model, runs=1).by_type()}
    save(model, tmp_path / "same")
    save(rewrite(model, Rule(mt.relu(x), mt.abs(x))), tmp_path / "edited")
    feed = [[1.0, 2.0], [-1.0, -1.0]]
    assert list(served(tmp_path / "same", t=feed).values()) == [[[5], [0]]]
    assert list(served(tmp_path / "edited", t=feed).values()) == [[[5], [3]]]
