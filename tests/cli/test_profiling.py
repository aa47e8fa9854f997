from pathlib import Path

import numpy as np
import pytest


def test_a_profile_reports_types_and_patterns_under_their_labels(metatf):
    result = metatf(
        "profile graph.pb --no-optimize --runs 2 --label Relu=relu_LOVE --label 'log(exp(x), name=_)=undo'"
    )
    names = {row[0] for row in result.rows}
    assert {"relu_LOVE", "undo", "Exp"} <= names
    assert not {"Relu", "Log"} & names


def test_given_inputs_decide_which_branch_is_timed(metatf):
    for first, calls in (1.0, 4), (-1.0, 3):
        np.savez("inputs.npz", x=[first, 0.0])
        rows = metatf("profile model --inputs inputs.npz --runs 1 --json").json["rows"]
        assert [row["calls"] for row in rows if "Exp" in row["name"]] == [calls]


def test_a_profile_goes_by_scope_and_into_a_log_folder(metatf):
    result = metatf("profile graph.pb --by scope --runs 1 --logdir logs --json").json
    assert "layer" in [row["name"] for row in result["rows"]]
    assert Path(result["output"]).is_file()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: None, "No such file"),
        (lambda: Path("inputs.npz").write_text("1,2"), "numpy.savez"),
        (lambda: np.savez("inputs.npz", x=np.array([{}], object)), "no arrays of objects"),
        (lambda: np.savez("inputs.npz", [[1.0, 2.0]]), "no input 'arr_0'"),
        (lambda: np.savez("inputs.npz", x=np.ones(3)), "shape"),
    ],
)
def test_unusable_inputs_are_explained(metatf, write, message):
    write()
    assert message in metatf("profile graph.pb --inputs inputs.npz").error


def test_no_optimize_reaches_into_the_functions_of_a_saved_model(metatf):
    names = {row[0] for row in metatf("profile model --no-optimize --runs 2").rows}
    assert {"Exp", "Log"} <= names
    assert not any("+" in name for name in names)


def test_a_signature_is_chosen_by_its_key(metatf):
    assert metatf("profile model --signature serving_default --runs 1").rows
    assert "These can: serving_default" in metatf("profile model --signature other").error
