from pathlib import Path

import pytest

HOSTILE = r"""
node { name: "[bold red]x[/]\033[2J:smile:" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
node { name: "[/y]" op: "MyOp" attr { key: "mode" value { s: "fast" } } }
"""


def test_show_lists_signatures_and_counts_the_ops_in_functions(metatf):
    assert ["serving_default", "input", "x", "float32", "[2]", "serving_default_x:0"] in metatf(
        "show model"
    ).rows
    shown = metatf("show model --json").json
    assert shown["signatures"]["serving_default"]["outputs"]["y"]["shape"] == [2]
    assert (shown["variables"], shown["tags"], shown["op_counts"]["Log"]) == (2, [["serve"]], 2)
    assert shown["ops"] == sum(shown["op_counts"].values())


def test_show_lists_the_ends_of_a_graph_without_signatures(metatf):
    rows = metatf("show graph.pb").rows
    assert ["input", "x", "Placeholder", "float32", "[None,", "2]"] in rows
    assert ["output", "y", "Identity", "float32", "[None,", "2]"] in rows


def test_show_prints_the_tree_below_a_node(metatf):
    assert metatf("show graph.pb --node layer/Relu --depth 2").out.splitlines() == [
        'Tensor(Relu):0,\tdtype=float32,\tshape=[None, 2],\t"layer/Relu:0"',
        '|  Tensor(Mul):0,\tdtype=float32,\tshape=[None, 2],\t"layer/mul:0"',
        "|  |  ...",
    ]
    assert "Did you mean 'layer/Relu'" in metatf("show graph.pb --node layer/relu").error


def test_a_node_that_find_reports_in_a_function_can_be_shown(metatf):
    matches = metatf("find model 'log(exp(x))' --json").json["matches"]
    assert len(matches) == 2
    for match in matches:
        assert "Tensor(Exp)" in metatf(f"show model --node {match['nodes'][0]}").out
        assert "Tensor(Exp)" in metatf(f"show model --function {match['function']}").out
    assert "--function" in metatf("show model --node Identity").error
    assert "no function" in metatf("show model --function absent").error


def test_find_shows_what_the_variables_stand_for(metatf):
    assert metatf("find graph.pb 'relu(const(c) * x)'").rows == [
        ["node", "op", "variables"],
        ["layer/Relu:0", "Relu", "c=3.0,", "x=layer/Log:0"],
        [],
        ["1", "match"],
    ]
    assert metatf("find graph.pb Conv2D").out == "0 matches\n"


def test_an_unknown_op_is_found_and_names_are_neither_markup_nor_escape_codes(metatf):
    Path("odd.pbtxt").write_text(HOSTILE)
    assert metatf("find odd.pbtxt 'my_op(mode=m)'").rows[1] == ["[/y]:0", "MyOp", "m='fast'"]
    shown = metatf("show odd.pbtxt").out
    assert "Not in this TensorFlow: MyOp" in shown
    for text in shown, metatf("diff odd.pbtxt graph.pb").out:
        assert r"[bold red]x[/]\x1b[2J:smile:" in text
    assert "'[/z]'" in metatf("show odd.pbtxt --node '[/z]'").error


def test_ops_looks_up_signatures(metatf):
    assert metatf("ops bias_add").out.startswith('BiasAdd(value, bias, data_format="NHWC")\n')
    assert "LogSoftmax(logits)" in metatf("ops softm").out.splitlines()
    assert metatf("ops addn --json").json["ops"][0]["inputs"] == [{"name": "inputs", "type": "list(T)"}]
    assert "Did you mean 'conv2d'" in metatf("ops cnov2d").error


def test_every_op_can_be_described(metatf):
    assert len(metatf("ops '' --json").json["ops"]) > 1000


def test_variables_are_listed_with_their_shapes_and_whether_they_train(metatf):
    rows = metatf("variables model").rows
    assert ["scale", "float32", "[2]", "2", "yes"] in rows
    assert rows[-1] == ["2", "variables,", "3", "values"]
    assert [v["name"] for v in metatf("variables model --not-trainable --json").json["variables"]] == [
        "shift"
    ]
    below = metatf("variables model --node scale/Read/ReadVariableOp --json").json["variables"]
    assert [v["name"] for v in below] == ["scale"]


def test_draw_writes_a_file_or_prints_dot(metatf):
    printed = metatf("draw graph.pb --highlight 'log(exp(x))' --highlight y").out
    assert printed.count("#ffe27a") == 3
    assert metatf("draw graph.pb --highlight 'log(exp(x))' --highlight y -o graph.dot").status == 0
    assert Path("graph.dot").read_text() == printed
    assert "--force" in metatf("draw graph.pb -o graph.dot").error
    assert "Relu" not in metatf("draw graph.pb --node layer/Log").out
    assert "Nothing matches 'Tanh'" in metatf("draw graph.pb --highlight Tanh").err


def test_diff_lists_and_draws_what_a_rewrite_did(metatf):
    metatf("rewrite graph.pb -o new.pb --rule 'log(exp(x)) -> x'")
    found = metatf("diff graph.pb new.pb -o diff.dot --json").json
    assert [change["type"] for change in found["removed"]] == ["Exp", "Log"]
    assert "2 removed" in Path("diff.dot").read_text()
    assert metatf("diff model model").out == "No op differs.\n"


@pytest.mark.parametrize(
    "command", ["show {}", "find {} Relu", "variables {}", "draw {}", "diff graph.pb {}"]
)
def test_a_bad_file_is_one_line_that_names_it(metatf, command):
    Path("empty.pb").touch()
    for path in "empty.pb", "absent.pb":
        result = metatf(command.format(path) + " --json")
        assert path in result.error
        assert (result.status, result.out) == (1, "")
