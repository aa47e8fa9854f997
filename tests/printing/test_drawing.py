import json
import shutil
import subprocess
import xml.etree.ElementTree as ET

import pytest
import tensorflow as tf

from metatf import Rule, SaveError, TargetError, draw, find, load, mt, var
from tests.support import GRAPHS, needs_graphs, placeholder, v1

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz's dot program is not installed")
x = var("x")
HIGHLIGHT = "#ffe27a"


def boxes(picture):
    return [line for line in picture.source.splitlines() if "fillcolor" in line]


def highlighted(picture):
    return [line for line in boxes(picture) if HIGHLIGHT in line]


def edges(picture):
    return [line for line in picture.source.splitlines() if " -> " in line]


def two_layers():
    value = placeholder([None, 2], "x")
    for scope in "first", "second":
        with v1.name_scope(scope):
            value = tf.nn.relu(tf.exp(value))
    return value


def residual_network(blocks):
    value = mt.placeholder(tf.float32, [None, 8], name="x")
    for block in range(blocks):
        inner = value
        for layer in range(3):
            scope = f"net/block{block}_{layer}"
            inner = mt.tanh(mt.mul(inner, 2.0, name=f"{scope}/mul"), name=f"{scope}/tanh")
        value = mt.add(value, inner, name=f"net/block{block}_out/add")
    return value


@needs_dot
def test_each_op_is_a_box_in_the_frame_of_its_scope(graph):
    source = draw(two_layers()).source
    laid_out = json.loads(
        subprocess.run(["dot", "-Tjson0"], input=source, text=True, capture_output=True).stdout
    )
    frames = {item["label"]: len(item["nodes"]) for item in laid_out["objects"] if "nodes" in item}
    assert frames == {"first": 2, "second": 2}
    assert len(laid_out["edges"]) == 4
    assert "float32[?, 2]" in source


@pytest.mark.parametrize(
    ("highlight", "count"),
    [
        (lambda target: mt.relu(mt.exp(x)), 4),
        (lambda target: Rule(mt.exp(x), x), 2),
        (lambda target: find(target, mt.exp(x))[:1], 1),
        (lambda target: (mt.exp(x), mt.relu(mt.exp(x))), 4),
        (lambda target: v1.get_default_graph().get_tensor_by_name("first/Exp:0"), 1),
        (lambda target: ["x:0", "second/"], 3),
        (lambda target: mt.log(x), 0),
    ],
)
def test_patterns_rules_matches_tensors_and_names_are_highlighted(graph, highlight, count):
    result = two_layers()
    for target in result, graph, graph.as_graph_def():
        assert len(highlighted(draw(target, highlight(target)))) == count


def test_a_misspelt_highlight_or_no_room_is_an_error(graph):
    result = two_layers()
    with pytest.raises(TargetError, match="Did you mean 'first/Relu'"):
        draw(result, "first/Rleu")
    with pytest.raises(TargetError, match="max_nodes"):
        draw(result, max_nodes=0)


def test_a_match_in_a_branch_is_drawn_in_its_function():
    @tf.function(input_signature=[tf.TensorSpec([])], autograph=False)
    def f(value):
        return tf.cond(value > 0, lambda: tf.nn.relu(value), lambda: -value)

    picture = draw(f, mt.relu(x))
    assert len(highlighted(picture)) == 1
    assert "function cond_true" in picture.source
    assert sum("dotted" in edge for edge in edges(picture)) == 2


def test_control_edges_output_indices_and_version_1_cycles_are_drawn(graph):
    v1.disable_control_flow_v2()
    try:
        result = tf.while_loop(lambda i: i < 3, lambda i: i + 1, [placeholder([], dtype=tf.int32)])
    finally:
        v1.enable_control_flow_v2()
    source = draw(result).source
    assert all(part in source for part in ("constraint=false", "style=dashed", '" :1"', "NextIteration"))
    assert "_BackEdge" not in source and "_LoopBody" not in source


def test_a_term_with_logic_variables_is_drawn():
    assert "~x" in draw(mt.log(1.0 + mt.exp(x))).source


def test_a_long_network_folds_at_the_ends_of_its_blocks():
    picture = draw(residual_network(30))
    assert 10 <= len(boxes(picture)) <= 40
    assert len(edges(picture)) == len(boxes(picture)) - 1, "a cut through a block would show its shortcut"


def test_a_folded_picture_opens_around_what_is_highlighted():
    (box,) = highlighted(draw(residual_network(30), "net/block17_1/tanh"))
    assert "<B>Tanh</B>" in box


@pytest.mark.parametrize("max_nodes", [1, 2, 7, 40])
def test_a_deep_graph_without_scopes_folds_and_loses_no_op(max_nodes):
    term = mt.placeholder(tf.float32)
    for _ in range(3000):
        term = term + term
    found = boxes(draw(term, max_nodes=max_nodes))
    counts = [
        int(box.split(" ops<")[-2].rpartition(">")[2].replace(",", "")) for box in found if " ops<" in box
    ]
    assert len(found) <= max_nodes
    assert sum(counts) + len(found) - len(counts) == 3001


@needs_dot
@needs_graphs
@pytest.mark.parametrize("path", ["tensorflow-net/kmeans.meta", "tensorflow-net/lstm_from_sequential"])
def test_a_real_model_folds_and_renders(path, tmp_path):
    picture = draw(load(GRAPHS / path))
    picture.save(tmp_path / "model.png")
    assert 1 < len(boxes(picture)) <= 40
    assert (tmp_path / "model.png").read_bytes().startswith(b"\x89PNG")


@needs_dot
@pytest.mark.parametrize("name", ["<script>alert(1)<", 'a" URL="x', "a&amp;b]]>", "\\N\\G\\", "é\x1b\0"])
def test_names_stay_text_in_dot_and_svg(name):
    term = mt.exp(mt.placeholder(tf.float32, name=f"{name}/{name}"), name=f"{name}/y")
    svg = ET.fromstring(draw(term)._repr_mimebundle_()["image/svg+xml"])
    shown = name.replace("\x1b", "\\x1b").replace("\0", "\\x00")
    assert [element.text for element in svg.iter() if element.tag.endswith("text")].count(shown) == 2
    assert not [element for element in svg.iter() if element.tag.endswith(("}script", "}a"))]


def test_without_dot_there_is_still_the_source_and_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    picture = draw(mt.exp(1.0))
    picture.save(tmp_path / "graph.dot")
    assert (tmp_path / "graph.dot").read_text() == picture.source
    assert "install graphviz" in picture._repr_mimebundle_()["text/plain"]
    with pytest.raises(SaveError, match="install graphviz"):
        picture.save(tmp_path / "graph.svg")
    with pytest.raises(SaveError, match="ending"):
        picture.save(tmp_path / "graph.txt")
    assert [file.name for file in tmp_path.iterdir()] == ["graph.dot"]


def test_an_op_type_is_highlighted(graph):
    result = two_layers()
    assert highlighted(draw(result, "Relu")) == highlighted(draw(result, mt.relu(x))) != []


class Serialized:
    """An e-graph in which `a * 2`, `a + a` and the cyclic `itself * 1` are one class."""

    def saturate(self):
        raise NotImplementedError

    def to_json(self):
        forms = {
            "a": ("a", [], "A"),
            "two": ("2", [], "Two"),
            "one": ("1", [], "One"),
            "product": ("Mul", ["a", "two"], "Root"),
            "sum": ("AddV2", ["a", "a"], "Root"),
            "cycle": ("Mul", ["sum", "one"], "Root"),
        }
        nodes = {
            name: dict(zip(("op", "children", "eclass"), form, strict=True)) for name, form in forms.items()
        }
        return json.dumps(
            {"nodes": nodes, "root_eclasses": ["Root"], "class_data": {"A": {"type": "int32[3]"}}}
        )


def test_an_egraph_is_drawn_as_classes_of_forms():
    source = draw(Serialized(), "Mul").source
    assert (source.count("subgraph cluster"), source.count(" -> "), source.count("#ffe27a")) == (4, 6, 2)
    assert "4 classes, 6 forms" in source and "int32[3]" in source
    few = draw(Serialized(), max_nodes=2).source
    assert few.count("<B>") == 2 + 1 and "2 more" in few
