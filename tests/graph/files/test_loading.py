import codecs
import contextlib
import io
import random
import sys
import zipfile

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

from metatf import (
    LoadError,
    MetaTFError,
    Rule,
    TFlowMetaOperator,
    find,
    load,
    mt,
    rewrite,
    save,
    tf_dprint,
    var,
)
from tests.processes import run_script
from tests.support import op_counts, placeholder, run, v1

x = var("x")


@pytest.fixture(scope="module")
def graph_def():
    with tf.Graph().as_default() as graph:
        a = placeholder([2], "in")
        tf.identity(tf.cond(a[0] > 0, lambda: tf.tanh(a), lambda: a * np.float32([2, 3])), "out")
    return graph.as_graph_def()


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode(),
        lambda text: f"# a comment: é\n\n{text}".encode(),
        lambda text: f"# a comment: é\n\n{text}".encode("cp1252"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"# a comment\n{text}".replace("\n", "\r").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: f"{text}\x1a".encode(),
    ],
)
def test_text_loads_however_it_was_saved_and_whatever_its_ending(graph_def, encode, tmp_path):
    (tmp_path / "g.pb").write_bytes(encode(text_format.MessageToString(graph_def)))
    assert load(tmp_path / "g.pb").as_graph_def() == graph_def


def test_binary_loads_under_a_text_ending(graph_def, tmp_path):
    (tmp_path / "g.pbtxt").write_bytes(graph_def.SerializeToString())
    assert load(str(tmp_path / "g.pbtxt")).as_graph_def() == graph_def


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("config.json", "{}")
    return buffer.getvalue()


ONNX = b"\x08\x08\x12\x07pytorch\x3a\x12\x0a\x0c\x0a\x01x\x12\x01y\x22\x04Relu\x12\x02g1\x42\x02\x10\x11"
NODE = b'node { name: "a" op: "NoOp" }\n'
BAD_FILES = {
    "empty.pb": (b"", "empty. Export"),
    "model.onnx": (ONNX, "ONNX model. Convert"),
    "model.keras": (zipped(), ".keras file. Load it with"),
    "lfs.pb": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
    "variables.data-00000-of-00001": (b"\x00\x00\x80?", "checkpoint, which holds weights only"),
    "notes.txt": (b"some notes\n", "holds no TensorFlow graph. Pass"),
    "cut.pbtxt": (NODE + b'node { name: "b', "cut off or damaged, at 2:"),
    "latin.pbtxt": (NODE + 'node { name: "é" }'.encode("cp1252"), "not UTF-8, at 2:.*Save it as UTF-8"),
    "half.pbtxt": ('node { name: "\ud800" op: "NoOp" }'.encode("utf-16", "surrogatepass"), "damaged"),
    "quotes.pbtxt": (NODE + "node { name: “b” }".encode(), "at 2:.*found: '“'"),
    "twice.pbtxt": (NODE * 2, "Two nodes are named 'a'. Give"),
    "dangling.pbtxt": (
        b'node { name: "a" op: "Neg" input: "b" }',
        "input 'b', but no node has that name. Restore",
    ),
    "cycle.pbtxt": (b'node { name: "a" op: "Neg" input: "a" }', "'a' depends on itself"),
    "arity.pbtxt": (b'node { name: "a" op: "Neg" }', "has 0 inputs"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_its_path_the_cause_and_what_to_do(name, tmp_path):
    content, message = BAD_FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LoadError, match=message) as caught:
        load(tmp_path / name)
    assert str(tmp_path / name) in str(caught.value)


def test_a_missing_or_cut_off_model_is_an_error(graph_def, tmp_path):
    with pytest.raises(LoadError, match="absent.pb: No such file.*Check the path"):
        load(tmp_path / "absent.pb")
    save(graph_def, tmp_path / "versions" / "1")
    with pytest.raises(LoadError, match=r"no saved_model.pb. Did you mean .*versions.1\?"):
        load(tmp_path / "versions")
    with pytest.raises(LoadError, match=r"tags \['train'\]. Pass \['serve'\]"):
        load(tmp_path / "versions" / "1", tags="train")
    save(graph_def, tmp_path / "g.pb")
    for path in tmp_path / "g.pb", tmp_path / "versions" / "1" / "saved_model.pb":
        path.write_bytes(path.read_bytes()[:-40])
        with pytest.raises(LoadError, match="cut off"):
            load(path)


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.pb").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(LoadError, match="2,147,483,648 bytes"):
        load(tmp_path / "huge.pb")


def test_unknown_ops_pass_through_and_match_by_name(tmp_path):
    (tmp_path / "g.pbtxt").write_text("""
        node { name: "in" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
        node { name: "mystery" op: "Mystery" input: "in" attr { key: "level" value { i: 3 } } }
        node { name: "out" op: "Tanh" input: "mystery:1" attr { key: "T" value { type: DT_FLOAT } } }""")
    model = load(tmp_path / "g.pbtxt")
    (match,) = find(model, TFlowMetaOperator("Mystery")(x, level=var("n")).op)
    assert (match[x].name, match["n"]) == ("in:0", 3)
    after = rewrite(model, Rule(mt.tanh(x), mt.sigmoid(x) * 2))
    assert after["mystery"] == model["mystery"]
    assert [(n.op, n.input[0]) for n in after.as_graph_def().node if n.op == "Sigmoid"] == [
        ("Sigmoid", "mystery:1")
    ]
    bypassed = rewrite(model, Rule(mt.Mystery(x).op.output(1), x))
    assert run("out:0", {"in:0": 0.0}, bypassed) == 0


def test_a_function_that_calls_itself_does_not_hang(capsys):
    graph_def = text_format.Parse(
        """node { name: "in" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
        node { name: "out" op: "again" input: "in" }
        library { function {
          signature { name: "again"
            input_arg { name: "a" type: DT_FLOAT } output_arg { name: "b" type: DT_FLOAT } }
          node_def { name: "t" op: "Tanh" input: "a" attr { key: "T" value { type: DT_FLOAT } } }
          node_def { name: "call" op: "again" input: "t:y:0" }
          ret { key: "b" value: "call:b:0" } } }""",
        v1.GraphDef(),
    )
    after = rewrite(graph_def, Rule(mt.tanh(x), mt.sin(x)))
    (function,) = after.library.function
    assert [node.op for node in function.node_def] == ["Sin", function.signature.name] != ["Sin", "again"]
    assert after.node[1].op == function.signature.name
    tf_dprint(after)
    assert capsys.readouterr().out.count("Function again_") == 1


def test_a_small_file_that_declares_a_huge_constant_is_harmless(capsys):
    graph_def = v1.GraphDef()
    value = {"dtype": "DT_FLOAT", "tensor_shape": tf.TensorShape([10**6] * 2).as_proto(), "float_val": [1]}
    graph_def.node.add(
        name="c", op="Const", attr={"dtype": v1.AttrValue(type=1), "value": v1.AttrValue(tensor=value)}
    )
    graph_def.node.add(name="out", op="Mul", input=["c", "c"], attr={"T": v1.AttrValue(type=1)})
    after = rewrite(graph_def, [Rule(x * 1, x), Rule(x * x, mt.square(x))])
    assert op_counts(after)["Square"] == 1
    tf_dprint(after)
    assert "shape=[1000000, 1000000]" in capsys.readouterr().out


def test_fields_of_a_newer_tensorflow_pass_through(graph_def, tmp_path):
    newer = b"\xfa\x07\x03new"  # field 127
    copy = v1.GraphDef.FromString(graph_def.SerializeToString() + newer)
    for message in copy.node[0], *copy.library.function:
        message.MergeFromString(newer)
    save(rewrite(copy, Rule(mt.tanh(x), mt.sin(x))), tmp_path / "g.pb")
    assert (tmp_path / "g.pb").read_bytes().count(newer) == 2 + len(copy.library.function)


def test_later_changes_to_a_graph_def_do_not_reach_its_terms(graph_def):
    copy = v1.GraphDef.FromString(graph_def.SerializeToString())
    terms = mt(copy)
    copy.node[0].attr["dtype"].type = tf.int8.as_datatype_enum
    del copy.node[1:], copy.library.function[0].node_def[:]
    assert terms.as_graph_def() == graph_def


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, length = rng.randrange(len(data)), rng.choice([1, 1, 1, 4, 60])
        source = rng.randrange(len(data))
        data[at : at + length] = rng.choice(
            [
                b"",
                rng.randbytes(length),
                data[source : source + length],
                bytes([data[at] ^ 1 << rng.randrange(7)]),
            ]
        )
    return bytes(data)


def fuzz(folder, rounds, seed=0):
    """Load, show, rewrite and save damaged copies of the models in `folder`; return how many load."""
    rng, loaded = random.Random(seed), 0
    originals = [
        path.read_bytes() for path in sorted([*folder.glob("g.*"), *folder.glob("*/saved_model.pb")])
    ]
    rules = [Rule(mt.tanh(x), mt.sigmoid(x) * 2 - 1), Rule(x * var("y"), x / (1 / var("y")))]
    for _ in range(rounds):
        (folder / "damaged").write_bytes(damaged(rng.choice(originals), rng))
        with contextlib.suppress(MetaTFError), contextlib.redirect_stdout(io.StringIO()):
            model = load(folder / "damaged")
            loaded += 1
            tf_dprint(model)
            save(rewrite(model, rules), folder / "out" / "g.metatxt")
    return loaded


@pytest.mark.skipif(sys.platform != "linux", reason="the caps use Linux's resource limits")
@pytest.mark.parametrize("count", [400, pytest.param(1500, marks=pytest.mark.slow)])
def test_damaged_files_give_a_result_or_one_of_our_errors(graph_def, tmp_path, count):
    for name in "g.pb", "g.pbtxt", "g.meta", "model":
        save(graph_def, tmp_path / name)
    script = f"""
import pathlib, resource, runpy, warnings
warnings.simplefilter("ignore")
fuzz = runpy.run_path({__file__!r})["fuzz"]
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**31, resource.RLIM_INFINITY))
resource.setrlimit(resource.RLIMIT_CPU, (300, 300))
print(fuzz(pathlib.Path({str(tmp_path)!r}), {count}))
"""
    done = run_script(script)
    assert done.returncode == 0, done.stderr
    assert 1 / 30 < int(done.stdout) / count < 14 / 15
