"""A `Profile`'s sums, tables and files."""

import json
from collections import defaultdict
from xml.etree import ElementTree

import pytest
import tensorflow as tf
from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

from metatf import SaveError, TargetError, profile

LABELS = {"MatMul": "matMul_LOVE", "Sin": "Wave", "Cos": "wave_2", "Tanh": "<b>&: a/b"}
RUNS = 3


def network(t):
    with tf.name_scope("outer"):
        with tf.name_scope("inner"):
            t = tf.sin(t @ t)
        t = tf.cos(t)
    return tf.tanh(t)


@pytest.fixture(scope="module", params=["traced", "eager"])
def result(request):
    target = tf.function(network) if request.param == "traced" else network
    return profile(target, tf.ones([64, 64]), labels=LABELS, runs=RUNS, optimize=False)


def test_every_view_shares_out_the_same_time(result):
    assert 0 < result.time_us < result.wall_us
    for rows in result.by_type(), result.by_node(), result.by_scope(1), result.by_scope(9):
        assert sum(row.share for row in rows) == pytest.approx(1)
        assert sum(row.time_us for row in rows) == pytest.approx(result.time_us)
        assert sum(row.calls for row in rows) == sum(row.calls for row in result.by_type())
        assert [row.time_us for row in rows] == sorted((row.time_us for row in rows), reverse=True)


def test_scopes_are_cut_at_the_depth(result):
    shallow, deep = ({row.name: row.calls for row in result.by_scope(depth)} for depth in (1, 2))
    assert (shallow["outer"], deep["outer"], deep["outer/inner"]) == (3, 1, 2)
    assert "(top level)" in shallow
    with pytest.raises(TargetError, match="depth"):
        result.by_scope(0)


def test_the_time_is_that_in_which_some_kernel_ran_even_where_kernels_nest(tmp_path):
    f = tf.function(lambda t: tf.py_function(network, [t], tf.float32) + 1)
    result = profile(f, tf.ones([64, 64]), runs=RUNS)
    assert {"EagerPyFunc", "MatMul", "AddV2"} <= {row.name for row in result.by_type()}
    space, busy = XSpace.FromString(result.save(tmp_path).read_bytes()), 0
    for plane in space.planes:
        for line in plane.lines:
            end = 0
            for event in sorted(line.events, key=lambda event: event.offset_ps):
                name = plane.event_metadata[event.metadata_id].name
                if name.count(":") == 1 and " " not in name:
                    busy += max(0, event.offset_ps + event.duration_ps - max(end, event.offset_ps))
                    end = max(end, event.offset_ps + event.duration_ps)
    assert result.time_us == pytest.approx(busy / RUNS / 1e6)


def test_it_prints_as_a_table(result):
    heading, *lines = str(result).splitlines()
    assert heading.split() == ["type", "calls", "time_us", "share"]
    assert [line.split("  ")[0] for line in lines[:-1]] == [*(row.name for row in result.by_type()), "total"]
    assert "outer/inner/Sin" in str(result.by_node())


def test_a_notebook_gets_bars_and_labels_stay_text(result):
    page = ElementTree.fromstring(f"<div>{result._repr_html_()}</div>")
    rows, expected = page.findall("table/tbody/tr"), result.by_type()
    assert [row[0].text for row in rows] == [row.name for row in expected]
    widths = [float(row[-1][0].get("style").split("px")[0].removeprefix("width:")) for row in rows]
    scale = widths[0] / expected[0].time_us
    assert widths == pytest.approx([row.time_us * scale for row in expected], abs=0.06)
    assert ElementTree.fromstring(f"<div>{result.compare(result)._repr_html_()}</div>").findall(
        ".//td/div[2]"
    )


def test_xprof_lists_the_labels_with_their_times(result, tmp_path):
    converter = pytest.importorskip("xprof.convert.raw_to_tool_data")
    path = result.save(tmp_path)
    assert path.parent.parent == tmp_path / "plugins" / "profile"
    table = json.loads(converter.xspace_to_tool_data([str(path)], "framework_op_stats", {})[0])[0]
    columns, times = [column["id"] for column in table["cols"]], defaultdict(float)
    for row in table["rows"]:
        cells = dict(zip(columns, (cell["v"] for cell in row["c"]), strict=True))
        times[cells["type"]] += cells["total_self_time"] / RUNS
    assert not times.keys() & LABELS.keys()
    for row in result.by_type():
        if row.name != "(runtime)":
            assert times[row.name.replace(":", "_").replace("/", "_")] == pytest.approx(row.time_us, rel=0.01)


def test_a_second_save_is_a_second_run(result, tmp_path):
    assert result.save(tmp_path).parent != result.save(tmp_path).parent


def test_a_chrome_trace_has_each_call(result, tmp_path):
    result.to_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    for row in result.by_type():
        durations = [event["dur"] for event in events if event["name"] == row.name]
        assert len(durations) == row.calls * RUNS
        assert sum(durations) == pytest.approx(row.time_us * RUNS)


def test_a_path_that_cannot_be_written_is_named(result, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(SaveError, match="Cannot write"):
        result.save(tmp_path / "file")
    with pytest.raises(SaveError, match="Cannot write"):
        result.to_chrome_trace(tmp_path)
    assert (tmp_path / "file").read_text() == "mine"
