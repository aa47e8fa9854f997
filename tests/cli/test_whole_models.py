import os
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from metatf import find_variables, load
from tests.loaders import served
from tests.support import op_counts

X = np.random.default_rng(0).normal(size=[3, 4]).astype(np.float32)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """A folder with one small network as `net`, `net.keras` and `net.h5`; and the network."""
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input([4], name="x"),
            layers.Dense(8),
            layers.BatchNormalization(),
            layers.Activation("gelu"),
            layers.LayerNormalization(),
            layers.Dense(2),
        ]
    )
    folder = tmp_path_factory.mktemp("network")
    root = tf.Module()
    root.weights = [weight.value for weight in model.weights]
    root.serve = tf.function(lambda x: {"y": model(x)}, [tf.TensorSpec([None, 4], name="x")])
    tf.saved_model.save(root, str(folder / "net"), signatures=root.serve)
    model.save(folder / "net.keras")
    model.save(folder / "net.h5")
    return folder, model


@pytest.fixture
def expected(metatf, network):
    folder, model = network
    for path in folder.iterdir():
        Path(path.name).symlink_to(path)
    return model(X).numpy()


@pytest.mark.parametrize("path", ["net", "net.keras", "net.h5"])
def test_summary_counts_any_kind_of_file_at_the_given_shape(metatf, expected, network, path):
    found = metatf(f"summary {path} --input-shape 'x=[5, 4]' --json").json
    assert (found["parameters"], found["uncounted"], found["notes"]) == (network[1].count_params(), {}, [])
    assert found["rows"][0]["flops"] == 5 * 2 * (4 * 8 + 8 * 2)
    assert metatf(f"summary {path} --depth 2").rows[0][0] == "scope"


def test_freeze_leaves_no_variable_and_the_same_outputs(metatf, expected):
    assert metatf("freeze net -o frozen").status == 0
    assert not find_variables(load("frozen"))
    np.testing.assert_allclose(served("frozen", x=X)["y"], expected, atol=1e-6)
    assert "serving_default" in metatf("freeze net -o other --signature absent").error
    assert not Path("other").exists()


def test_rewrite_freezes_first_and_takes_every_list_by_name(metatf, expected):
    found = metatf("rewrite net -o new --freeze --rules strip,inference,portable --verify --json").json
    has_erfc = "Erfc" in op_counts(load("net"))  # older versions of TensorFlow write a GELU with `Erf`
    assert found["fired"].get("erfc", 0) == has_erfc and found["verification"]["ok"]
    counts = op_counts(load("new"))
    assert (counts["Erfc"], counts["ReadVariableOp"], counts["Rsqrt"]) == (0, 0, 1)
    np.testing.assert_allclose(served("new", x=X)["y"], expected, atol=1e-5)
    assert "metatf optimize" in metatf("rewrite net -o other --rules laws").error


def test_layers_are_found_and_swapped_by_their_names(metatf, expected):
    for text, count in ("gelu", 1), ("layer_norm(x, epsilon=0.001)", 1), ("attention(q, k, v)", 0):
        assert len(metatf(f"find net '{text}' --json").json["matches"]) == count
    for number, rule in enumerate(["gelu(x) -> relu(x)", "gelu(x) -> gelu(x, approximate=True)"]):
        assert list(metatf(f"rewrite net -o {number} --rule '{rule}' --json").json["fired"].values()) == [1]
        assert "Erfc" not in op_counts(load(str(number)))
    assert "cannot build" in metatf("rewrite net -o other --rule 'relu(x) -> layer_norm(x)'").error


def test_two_parts_that_meet_at_a_place_from_find_make_the_whole(metatf, expected):
    ((place,),) = (match["nodes"] for match in metatf("find net layer_norm --json").json["matches"])
    assert ["serving_default", "output", "hidden"] in [
        row[:3] for row in metatf(f"extract net -o front --output hidden={place}").rows
    ]
    assert metatf(f"extract net -o back --input hidden={place} --output y=y").status == 0
    np.testing.assert_allclose(served("back", **served("front", x=X))["y"], expected, atol=1e-6)
    assert "absent" in metatf("extract net -o other --output y=absent").error


def test_optimize_verifies_times_and_writes(metatf, expected):
    found = metatf("optimize net -o fast --input-shape x=3,4 --budget 1 --json").json
    assert found["verification"]["ok"] and found["speedup"] > 0
    assert metatf("show fast --json").json["signatures"]["serving_default"]["inputs"]["x"]["shape"] == [3, 4]
    assert not find_variables(load("fast"))
    np.testing.assert_allclose(served("fast", x=X)["y"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *((f"--budget {text}", "--budget") for text in ("0", "-1", "nan", "inf", "soon")),
        *(
            (f"--input-shape {text}", "--input-shape")
            for text in ("x", "x=", "x=1,,4", "x=1x4", "x=-2,4", "x=1.5")
        ),
        ("--input-shape x=1,4 --input-shape x=2,4", "twice"),
        ("--input-shape z=1,4", "'z'"),
        ("--input-shape x=1,5", "5"),
        ("--rtol nan", "--rtol"),
        ("--inputs absent.npz", "absent.npz"),
    ],
)
def test_a_bad_value_is_one_line_and_writes_nothing(metatf, expected, options, cause):
    assert cause in metatf(f"optimize net -o fast {options}").error
    assert not Path("fast").exists()


@pytest.mark.parametrize(
    ("output", "cause"), [("fast.onnx", "ending"), ("graph.pb/ -f", "file is in the way"), (". -f", "holds")]
)
def test_a_bad_destination_is_refused_before_the_model_is_read(metatf, output, cause):
    assert cause in metatf(f"optimize absent -o {output}").error


@pytest.mark.parametrize("options", ["", "--output y", "--output y=y --input =x"])
def test_extract_needs_keys_and_places(metatf, options):
    result = metatf(f"extract model -o part {options}")
    assert "put" in result.error and result.status == 2


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_is_one_line_and_leaves_no_output(metatf, interrupt):
    Path("rules.py").write_text(
        "import signal\nfrom metatf import Rule, mt, var\n"
        f"RULES = [Rule(mt.exp(var()), lambda m: signal.raise_signal({int(interrupt)}))]\n"
    )
    before = set(os.listdir())
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = metatf("rewrite model -o new --rules rules.py")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (result.status, result.error, set(os.listdir())) == (130, "error: Interrupted.", before)
