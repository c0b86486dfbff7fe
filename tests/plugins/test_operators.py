"""Operators, prototypes and activations from plugins, against NumPy on every back end."""

import numpy as np
import pytest

import inferloom
from inferloom.backends.cuda import nvrtc
from tests.cuda.conftest import driver  # noqa: F401
from tests.cuda.loading import load_on
from tests.plugins.networks import EVERYTHING, build, by_onnxruntime, embedder, numbers, placed
from tests.runtime.harness import assert_close, assert_same_bits, cpu_loaders, reference

guarded_cpu = cpu_loaders()[0].values[0]


@pytest.fixture(params=["reference", "cpu", "cuda"])
def backend(request):
    return request.param


@pytest.fixture
def load(backend, request):
    if backend == "cuda":
        return lambda model, **options: load_on(request.getfixturevalue("driver"), model, **options)
    return guarded_cpu if backend == "cpu" else reference


def same_shape(call, x, *others):
    return x.shape


def test_the_example_matches_onnxruntime_and_keeps_its_bits_in_a_batch(example, load, backend):
    network = load(embedder())
    requests = [{"x": numbers(rows, 8)} for rows in (1, 5, 0, 40)] + [{"x": np.zeros((2, 8), np.float32)}]
    for feeds, together in zip(requests, network.run_batch(requests), strict=True):
        assert_close(together, by_onnxruntime(embedder(), feeds))
        assert_same_bits(together, network.run(feeds))
    if backend != "reference":
        last = network.steps[-1]
        assert (last.backend, last.kernel, len(network.steps)) == (backend, "Normalise", 2)
        assert {"norm", "clip", "expand", "divide"} <= set(last.layers)


def test_the_example_operator_takes_half_precision_and_a_transposed_input(example, load):
    body = "t = Transpose(x); y = example.Normalise <epsilon = 3.0> (t)"
    model = build(body, {"x": "float16[9,n]"}, declared={"y": "float16[n,9]"})
    x = numbers(9, 6).astype(np.float16)
    rows = x.T.astype(np.float64)
    expected = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 3)
    assert_close(load(model).run({"x": x}), {"y": expected.astype(np.float16)})


def test_nvrtc_compiles_the_example(example, tmp_path, monkeypatch):
    sources, compile_source = [], nvrtc.compile_source
    monkeypatch.setattr(nvrtc, "compile_source", lambda *given: sources.append(given[0]) or compile_source(*given))
    model = build("y = example.Normalise(x)", {"x": "float[n,m]"})
    options = inferloom.runtime.Options(("cuda",), cache_dir=tmp_path, architecture="sm_90")
    assert [step.backend for step in inferloom.runtime.Engine(model, options).steps] == ["cuda"]
    assert len(sources) == 1 and "block_sum(squares)" in sources[0]


def test_loops_with_padding_indices_optional_inputs_and_two_outputs(registry, load, backend):
    def smooth(call, loop, x, taps, rows, bias):
        row, column = loop.index
        total = loop.sum(taps.shape[0], lambda k: x.get((rows[row], 2 * column + k - 1), -1.5) * taps[k])
        return total if bias is None else total + bias[0]

    def peak(call, loop, x, taps, rows, bias):
        highest = loop.max(x.shape[1], lambda k: x[loop.index[0], k])
        return (highest - loop.min(x.shape[1], lambda k: x[-1, k])) / x.shape[1] + (loop.index[0] - 2) % 3

    registry.add_prototype(
        "test.Smooth",
        inputs={"x": None, "taps": None, "rows": "int32"},
        optional_inputs=["bias"],
        outputs=["y", "peak"],
        shapes=lambda call, x, taps, rows, bias: [(rows.shape[0], x.shape[1] // 2), x.shape[:1]],
        loops=[smooth, peak],
    )
    inputs = {"x": "float[n,m]", "rows": "int32[r]"}
    network = load(build("[s] y, p = test.Smooth(x, taps, rows)", inputs, {"taps": np.float32([1, 2, 4])}, "yp"))
    assert {step.backend for step in network.steps} == {backend}
    assert network.describe({"x": (4, 41), "rows": (3,)}).outputs[0].user_shape == (3, 20)
    x = numbers(4, 41)
    good, bad = network.run_batch([{"x": x, "rows": [3, 0, 9]}, {"x": x[:0], "rows": [0]}])
    padded = np.pad(x, ((0, 6), (1, 1)), constant_values=-1.5)[[3, 0, 9]]
    y = padded[:, 0:40:2] + 2 * padded[:, 1:41:2] + 4 * padded[:, 2:42:2]
    assert_close(good, {"y": y, "p": (x.max(1) - x[-1].min()) / 41 + np.float32([1, 2, 0, 1])})
    assert bad["y"].tolist() == [[-10.5] * 20] and bad["p"].shape == (0,)


def test_a_read_that_the_shape_rule_let_through_fails_its_request_alone(registry, load):
    registry.add_prototype(
        "test.Add", inputs=["a", "b"], shapes=same_shape, loops=lambda call, loop, a, b: a[loop.index] + b[loop.index]
    )
    network = load(build("[add] y = test.Add(a, b)", {"a": "float[n]", "b": "float[m]"}))
    a = numbers(37)
    good, bad = network.run_batch([{"a": a, "b": a}, {"a": a, "b": a[:36]}])
    assert_close(good, {"y": a + a})
    assert "layer 'add' (Add): index 36 is out of range for an axis of 36 elements" in str(bad)


def test_an_activation_joins_the_kernel_before_it_or_runs_by_itself(registry, load, backend):
    registry.import_plugins(EVERYTHING)
    body = """[product] h = MatMul(x, w); [fused] a = test.Snake <alpha = 0.5> (h)
        [sort] s, order = test.Sort(a); [alone] y = test.Snake(s)"""
    w, x = numbers(8, 20, seed=1), numbers(3, 8)
    network = load(build(body, {"x": "float[n,8]"}, {"w": w}))
    inner = np.sort(x @ w + np.sin(x @ w / 2) ** 2 * 2)
    assert_close(network.run({"x": x}), {"y": inner + np.sin(inner) ** 2})
    if backend != "reference":
        assert placed(network) == [(backend, "product", "fused"), ("reference", "sort"), (backend, "alone")]


def test_cuda_source_alone_runs_on_a_gpu_and_is_refused_elsewhere(registry, driver):  # noqa: F811
    source = """
    __device__ void kernel(Tensor<float> x, Tensor<float> bias, Tensor<float> y, Tensor<long long> top, long long by) {
      float most = -1e30f;
      for (long long i = threadIdx.x; i < x.size; i += blockDim.x) most = x.get(i) > most ? x.get(i) : most;
      most = block_max(most);
      for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < x.size; i += gridDim.x * blockDim.x) {
        y.set(i, x.get(i) * by + (bias.data ? bias.get(0) : 0));
        if (x.get(i) == most) top.set(0, i);
      }
    }"""
    registry.add_prototype(
        "test.Scale",
        inputs=["x"],
        optional_inputs=["bias"],
        outputs={"y": None, "top": "int64"},
        attributes={"by": int},
        types=["float32"],
        shapes=lambda call, x, bias: [x.shape, ()],
        cuda=source,
    )
    body = "h, unread = test.Scale <by = 3> (x); y, top = test.Scale <by = -2> (h, b)"
    model = build(body, {"x": "float[n]"}, {"b": np.float32([1])}, ["y", "top"], declared={"top": "int64"})
    x = numbers(700)
    assert_close(load_on(driver, model).run({"x": x}), {"y": 1 - 6 * x, "top": np.array(x.argmax())})
    with pytest.raises(inferloom.Error, match="only a CUDA kernel, and the back ends in use are cpu, reference"):
        inferloom.load(model, backends="cpu,reference")
    with pytest.raises(inferloom.Error, match=r"pinned to reference: test\.Scale has only a CUDA kernel"):
        load_on(driver, model, pins={"*": "reference"})
    assert "test.Scale" not in [each.operator for each in registry.kernels("cpu")]


def test_cuda_source_gets_the_declared_type_in_reduced_precision(example, driver):  # noqa: F811
    feeds = {"x": numbers(3, 8)}
    assert_close(load_on(driver, embedder(), precision="fp16").run(feeds), by_onnxruntime(embedder(), feeds), 1e-2)


def test_python_runs_once_for_each_request_on_arrays_that_it_cannot_change(registry):
    seen = []

    def compute(call, x):
        seen.append((x.shape, x.flags.writeable))
        return x[: len(x) - call["lose"]].astype(np.float64)

    registry.add_operator("test.Copy", inputs=["x"], attributes={"lose": 0}, shapes=same_shape, compute=compute)
    network = inferloom.load(build("y = test.Copy(x)", {"x": "float[n]"}))
    results = network.run_batch([{"x": numbers(2)}, {"x": numbers(3)}])
    assert seen == [((2,), False), ((3,), False)]
    assert_same_bits(results[1], {"y": numbers(3)})
    with pytest.raises(inferloom.Error, match=r"its plugin gave 'y' the shape \[2\]; its shape rule says \[3\]"):
        inferloom.load(build("y = test.Copy <lose = 1> (x)", {"x": "float[n]"})).run({"x": numbers(3)})


def test_a_layer_is_checked_against_the_definition(registry):
    def shapes(call, a, b):
        call.require_equal(a.shape[-1], b.shape[0], "rows of {} meet {} weights")
        return call.broadcast(a.shape, b.shape)

    registry.add_operator("test.Weigh", inputs=["a", "b"], shapes=shapes, compute=lambda call, a, b: a * b)
    for body, b, message in [
        ("y = test.Weigh(a, b)", "float[5]", "rows of 4 meet 5 weights"),
        ("y = test.Weigh(a, b)", "int64[4]", "its input 'b' is int64; expected float32"),
        ("y = test.Weigh(b, b)", "int64[4]", "its input 'a' is int64; expected float32 or float64"),
        ("y = test.Weigh(a)", "float[4]", "input size 1"),
        ("y = test.Weigh <size = 1> (a, b)", "float[4]", "Unrecognized attribute: size"),
        ("y = test.Weigh(a, b)", "float", "tuple index out of range"),
    ]:
        with pytest.raises(inferloom.Error, match=message):
            inferloom.load(build(body, {"a": "float[n,4]", "b": b}))
    network = inferloom.load(build("[w] y = test.Weigh(a, b)", {"a": "float[n,4]", "b": "float[m]"}))
    assert [slot.name for slot in network.layer("w").input_slots] == ["a", "b"]
    with pytest.raises(inferloom.Error, match="rows of 4 meet 1 weights"):
        network.run({"a": numbers(2, 4), "b": numbers(1)})


def test_a_kernel_that_branches_on_an_element_is_told_how_to_choose(registry):
    registry.add_activation("test.Bad", lambda call, x: x if x > 0 else 0)
    with pytest.raises(inferloom.Error, match=r"layer 'bad' \(Bad\): its kernel failed with TypeError.*where"):
        inferloom.load(build("[bad] y = test.Bad(x)", {"x": "float[n]"}))


def test_every_function_of_an_element(registry, load):
    def formula(call, x):
        size = abs(x) + 1
        smooth = x.exp() + size.log() + size.sqrt() + x.tanh() + x.cos() + size**0.3 + 2**x + 1 / size + (1 - x).erf()
        steps = x.floor() + x // 0.75 + x % 0.75 + (x.astype("int32") - 1) // 2 + (-x).minimum(0.25).maximum(-1)
        return (((x >= 1) | (x <= -1)) & ~(x == 2) & (x != 3)).where(smooth, steps) + (x < 0)

    registry.add_activation("test.All", formula)
    x = np.float32([-2.5, -1, -0.875, -0.25, 0, 0.5, 1, 1.75, 2, 3])
    erf = by_onnxruntime(build("y = Erf(x)", {"x": "float[n]"}), {"x": 1 - x})["y"]
    size = abs(x) + 1
    smooth = np.exp(x) + np.log(size) + np.sqrt(size) + np.tanh(x) + np.cos(x) + size**0.3 + 2**x + 1 / size + erf
    steps = np.floor(x) + x // 0.75 + x % 0.75 + (x.astype(np.int32) - 1) // 2 + np.clip(-x, -1, 0.25)
    expected = np.where((abs(x) >= 1) & (x != 2) & (x != 3), smooth, steps) + (x < 0)
    assert_close(load(build("y = test.All(x)", {"x": "float[n]"})).run({"x": x}), {"y": expected.astype(np.float32)})


def test_nested_and_empty_reductions(registry, load):
    def loops(call, loop, x):
        rows, columns = x.shape
        peaks = loop.sum(rows, lambda i: loop.max(columns, lambda j: x[i, j] * x[loop.index[0], j]))
        return peaks + loop.sum(columns, lambda k: 1) + loop.sum(rows - 2, lambda k: x[k + 2, 0])

    registry.add_prototype("test.Peaks", inputs=["x"], shapes=lambda call, x: x.shape[:1], loops=loops)
    network = load(build("h = test.Peaks(x); y = Neg(h)", {"x": "float[n,m]"}))
    for x in (numbers(1, 3), numbers(19, 70)):
        expected = (x[:, None] * x).max(2).sum(1) + x.shape[1] + x[2:, 0].sum()
        assert_close(network.run({"x": x}), {"y": -expected})
