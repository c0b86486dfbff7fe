"""The onnxruntime back end, and hints and pins with back ends from plugins."""

import ast
import importlib.util
from pathlib import Path

import numpy as np
import pytest

import inferloom
import inferloom.plugins
from inferloom.backends.base import BACKENDS
from tests.plugins.networks import EVERYTHING, EXAMPLE, build, by_onnxruntime, numbers, placed
from tests.runtime.harness import assert_close, assert_same_bits

WITH_ONNXRUNTIME = "cpu,onnxruntime,reference"


def foreign(**declared):
    """With two layers that only ONNX Runtime has."""
    body = """[up] h = MatMul(x, w); [first] g = com.microsoft.SampleOp(h); [second] z = com.microsoft.SampleOp(g)
        [down] d = MatMul(z, v); [softmax] y = Softmax(d)"""
    weights = {"w": "float[8,16]", "v": "float[16,4]"}
    return build(body, {"x": "float[n,m,8]"}, weights, declared=declared)


def test_a_list_of_back_ends_must_name_it():
    with pytest.raises(inferloom.Error, match=r"no back end can run these layers:\n.*com\.microsoft\.SampleOp"):
        inferloom.load(foreign(), backends="cpu,reference")


def test_by_default_it_is_added_where_it_is_needed_and_that_is_logged(caplog):
    assert placed(inferloom.load(build("[only] y = Det(x)", {"x": "float[2,2]"}))) == [("reference", "only")]
    assert not caplog.messages
    network, feeds = inferloom.load(foreign()), {"x": numbers(2, 3, 8)}
    assert placed(network) == placed(inferloom.load(foreign(), backends=WITH_ONNXRUNTIME))
    assert_close(network.run(feeds), by_onnxruntime(foreign(), feeds))
    (message,) = caplog.messages
    assert "The onnxruntime back end is added" in message and "'first' (SampleOp)" in message


def test_it_takes_the_refused_subgraph_and_the_layers_after_it_stay_compiled():
    network = inferloom.load(foreign(), backends=WITH_ONNXRUNTIME)
    assert placed(network) == [("cpu", "up"), ("onnxruntime", "first", "second"), ("cpu", "down"), ("cpu", "softmax")]
    assert "cpu: it has no kernel for com.microsoft.SampleOp" in network.steps[1].reason
    requests = [{"x": numbers(2, 3, 8)}, {"x": numbers(1, 7, 8)}]
    for feeds, together in zip(requests, network.run_batch(requests), strict=True):
        assert_close(together, by_onnxruntime(foreign(), feeds))
        assert_same_bits(together, network.run(feeds))
    assert network.run(requests[0], ["g"])["g"].shape == (2, 3, 16)
    with network.session() as session:
        session.set_input("x", requests[0]["x"])
        assert_close(session.run(), network.run(requests[0]))


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize(("name", "provider"), [("cuda", "CUDA"), ("tensorrt", "Tensorrt")])
def test_a_provider_for_gpus_never_gives_way_to_the_cpu(monkeypatch, name, provider):
    """Asked for a provider that cannot start, ONNX Runtime only warns."""
    with pytest.raises(inferloom.Error, match=f"no {name} provider; install onnxruntime-gpu"):
        inferloom.load(foreign(), backends=f"onnxruntime_{name},cpu")
    monkeypatch.setattr(BACKENDS[f"onnxruntime_{name}"], "survey", lambda: (True, "installed"))
    with pytest.raises(inferloom.Error, match=f"cannot start: .*{provider}ExecutionProvider did not start"):
        inferloom.load(foreign(), backends=f"onnxruntime_{name},cpu")


@pytest.mark.parametrize("backends", ["onnxruntime", "onnxruntime,cpu", "cpu,reference,onnxruntime"])
def test_it_runs_in_any_place_of_the_list(backends):
    feeds = {"x": numbers(2, 3, 8)}
    assert_close(inferloom.load(foreign(), backends=backends).run(feeds), by_onnxruntime(foreign(), feeds))


@pytest.mark.parametrize(("claim", "after"), [("float[7,7]", "cpu"), ("float[n]", "cpu"), (None, "onnxruntime")])
def test_the_files_rank_is_used_where_onnxruntime_has_none_and_is_not_trusted(claim, after):
    body = "[grow] g = com.microsoft.ExpandDims(x, axis); [shape] s = Shape(g); [last] y = Neg(g)"
    model = build(body, {"x": "float[n]", "axis": "int32"}, None, "ys", declared={"s": "int64[k]"})
    if claim:
        model.graph.value_info.extend(build(body, {"x": "float[n]"}, declared={"g": claim}).graph.value_info)
    network = inferloom.load(model, backends=WITH_ONNXRUNTIME)
    assert network.layer("last").backend == after
    results = network.run({"x": [1, 2, 3], "axis": 1})
    assert (results["y"].tolist(), results["s"].tolist()) == ([[-1], [-2], [-3]], [3, 1])
    assert network.run({"x": [1, 2, 3], "axis": 0}, ["s"])["s"].tolist() == [1, 3]


def test_it_may_read_sizes_that_its_own_layers_decide():
    body = """u, inverse, counts = com.microsoft.Unique(x); s = Shape(u); t = Cast <to = 6> (s)
        y = com.microsoft.MurmurHash3 <positive = 0> (t)"""
    model = build(body, {"x": "float[n]"}, declared={"y": "int32[1]"})
    for backends in (WITH_ONNXRUNTIME, "onnxruntime,cpu"):
        feeds = {"x": np.float32([2, 1, 2, 5])}
        assert_close(inferloom.load(model, backends=backends).run(feeds), by_onnxruntime(model, feeds))


def test_a_request_that_it_rejects_fails_alone():
    model = build("[grow] y = com.microsoft.ExpandDims(x, axis)", {"x": "float[n]", "axis": "int32"})
    network = inferloom.load(model, backends=WITH_ONNXRUNTIME)
    bad, good = network.run_batch([{"x": numbers(2), "axis": axis} for axis in (7, 1)])
    assert "layer 'grow' (ExpandDims): onnxruntime failed" in str(bad) and good["y"].shape == (2, 1)


def test_its_refusal_is_reported_with_the_others():
    with pytest.raises(inferloom.Error, match=r"cpu: .*; onnxruntime: .*Nothing.*; reference: "):
        inferloom.load(build("y = com.microsoft.Nothing(x)", {"x": "float[n]"}), backends=WITH_ONNXRUNTIME)


@pytest.mark.parametrize(("backends", "start"), [("onnxruntime", "is not available"), ("auto", "SampleOp")])
def test_it_says_what_to_install(monkeypatch, backends, start):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(inferloom.Error, match=rf'(?s){start}.* pip install "\.\[onnxruntime\]"'):
        inferloom.load(foreign(), backends=backends)


def test_a_hint_falls_back_and_a_pin_that_cannot_hold_fails_with_the_reason(registry):
    registry.import_plugins(EVERYTHING)
    model = build("[a] a = Neg(x); [b] b = Relu(a); [c] y = Sqrt(b)", {"x": "float[n]"})
    network = inferloom.load(model, backends="cpu,evaluator", hints={"*": "evaluator"})
    assert placed(network) == [("evaluator", "a", "b"), ("cpu", "c")]
    assert network.steps[1].reason == "evaluator: it knows only Relu and Neg"
    assert network.run({"x": [-4, 1]})["y"].tolist() == [2, 0]
    with pytest.raises(inferloom.Error, match=r"'c' \(Sqrt\): it is pinned to evaluator: it knows only Relu and Neg"):
        inferloom.load(model, backends="cpu,evaluator", pins={"*": "evaluator"})


@pytest.mark.parametrize(
    "file", [Path(inferloom.plugins.__file__).with_name("onnxruntime.py"), EXAMPLE / "inferloom_example/__init__.py"]
)
def test_the_two_real_plugins_use_only_the_public_api(file):
    nodes = list(ast.walk(ast.parse(file.read_text())))
    imported = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    imported |= {
        f"{node.module}.{each.name}" for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names
    }
    ours = {name for name in imported if name.startswith("inferloom")}
    assert ours and ours <= {f"inferloom.plugins.{name}" for name in inferloom.plugins.__all__}
