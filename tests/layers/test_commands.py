"""`inferloom describe --layers`, `--graph` and `inferloom profile`."""

import itertools
import json
import re

import pytest

from tests.runtime.harness import build
from tests.server import graphs
from tests.server.calls import command

ODD_NAME = 'say "[b]hi" \\N\x1b]0;title\x07\x9b2J\n'
SHOWN_NAME = r'say "[b]hi" \N\x1b]0;title\x07\x9b2J\n'


@pytest.fixture(scope="module")
def run(layers_server, remote, tmp_path_factory):
    body = """[turn] k = Transpose(x); [score] s = MatMul(x, k); [softmax] p = Softmax(s); [mix] y = MatMul(p, x)
        [gram] g = MatMul(k, y); [det] d = Det(g); [unused] u = Neg(x)"""
    model = build(body, {"x": "float[n,4]"}, outputs=["d"])
    model.graph.node[-1].name, model.graph.node[-3].name = ODD_NAME, "gram\x1b[2J"
    path = graphs.save(model, tmp_path_factory.mktemp("commands") / "model.onnx")
    remote.load("shown", path, profiles={"p": {"x": [(1, 4), (4, 4), (9, 4)]}})

    def run(name, *arguments):
        finished = command(name, "shown", *arguments, "--server", layers_server.address)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    return run


def test_describe_lists_placement_fusions_and_reasons_and_draws_them(run, tmp_path):
    text = run("describe", "--layers", "--profile", "p", "--graph", tmp_path / "out.dot")
    assert "float32 [4, 4]" in text
    assert re.search(r"^softmax +Softmax +\w+ +\d.*fused with", text, re.MULTILINE)
    assert re.search(r"^det +Det +reference .*no kernel for Det", text, re.MULTILINE)
    assert re.search(rf"^{re.escape(SHOWN_NAME)} +Neg +needs no step", text, re.MULTILINE)
    assert re.search(r"^recognise_attention +mix +fired", text, re.MULTILINE)
    dot = (tmp_path / "out.dot").read_text()
    assert (dot.count(" -> "), dot.count("subgraph cluster")) == (10, 1)
    assert r'label="say \"[b]hi\" \\N\\x1b]0;title\\x07\\x9b2J\\n\nNeg"' in dot
    listed = json.loads(run("describe", "--layers", "--json"))
    det = next(layer for layer in listed["layers"] if layer["name"] == "det")
    assert [listed["steps"][number]["backend"] for number in det["steps"]] == ["reference"]


def test_profile_prints_bars_and_writes_a_trace(run, tmp_path):
    text = run("profile", "--shape", "x=8,4", "--runs", 3, "--trace", tmp_path / "trace.json")
    assert "GFLOP/s" in text and r"gram\x1b[2J" in text and "\x1b" not in text
    assert "━" * 16 in text
    assert "median of 3 runs on x [8, 4]" in text
    spans = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert all(0 < first["ts"] + first["dur"] < then["ts"] for first, then in itertools.pairwise(spans))
    assert spans[-1]["args"]["layers"] == ["det"]
    report = json.loads(run("profile", "--profile", "p", "--json"))
    assert report["shapes"] == {"x": [4, 4]}
    assert sum(step["operations"] for step in report["steps"]) == 3 * 2 * 4**3
