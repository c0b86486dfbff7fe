"""What ONNX's node cases leave out: sizes that come with the request, old operator sets, randomness and text."""

import unittest

import numpy as np
import onnx
import onnx.backend.test
import pytest

import inferloom
from tests.runtime.harness import assert_compiled, build, random_feeds, reference
from tests.runtime.oracle import check, parse

HEADS = {"q": "float[b,6,s,8]", "k": "float[b,2,s,8]", "v": "float[b,2,s,8]"}
CACHE = {"pk": "float[b,2,p,8]", "pv": "float[b,2,p,8]"}
LENGTHS = [{"b": 2, "s": 5, "p": 3, "t": 8}, {"b": 1, "s": 1, "p": 300, "t": 301}, {"b": 3, "s": 17, "p": 1, "t": 18}]


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ("y = Attention<is_causal=1>(q, k, v)", HEADS),
        ("y, nk, nv = Attention(q, k, v, m, pk, pv)", HEADS | CACHE | {"m": "float[b,6,s,t]"}),
        ("y, nk, nv = Attention<is_causal=1>(q, k, v, m, pk, pv)", HEADS | CACHE | {"m": "float[s,t]"}),
        ("y = Attention<q_num_heads=2, kv_num_heads=2, scale=0.1>(q, q, q)", {"q": "float[b,s,32]"}),
    ],
)
def test_attention_reaches_the_fused_kernel(body, inputs):
    network = check(build(f"[layer] {body}", inputs, opset=23), [random_feeds(inputs, sizes) for sizes in LENGTHS])
    assert_compiled(network)
    kernels = " ".join(step.kernel for step in network.steps)
    assert "Attention" in kernels and "Softmax" not in kernels
    assert {step.layers for step in network.steps} == {("layer",)}


def test_attention_gives_zeros_for_a_row_that_is_masked_whole_and_hides_no_nan():
    inputs = HEADS | {"m": "bool[s,s]"}
    feeds = random_feeds(inputs, {"b": 1, "s": 3}) | {"m": np.array([[1, 1, 0], [0, 0, 0], [1, 0, 1]], bool)}
    feeds["q"][:, :, 2] = np.nan
    y = inferloom.load(build("y = Attention(q, k, v, m)", inputs, opset=23), backends="cpu").run(feeds)["y"]
    assert y[:, :, 0].all() and np.isfinite(y[:, :, 0]).all() and not y[:, :, 1].any() and np.isnan(y[:, :, 2]).all()


@pytest.mark.parametrize(
    ("attributes", "shape", "half"),
    [("interleaved=0", "b,3,s,8", 4), ("interleaved=1, num_heads=3, rotary_embedding_dim=4", "b,s,24", 2)],
)
def test_rotary_embedding_compiles_for_any_length(attributes, shape, half):
    inputs, tables = {"x": f"float[{shape}]", "i": "int64[b,s]"}, dict.fromkeys("cd", f"float[20,{half}]")
    requests = [random_feeds(inputs, sizes) for sizes in LENGTHS]
    requests = [feeds | {"i": abs(feeds["i"])} for feeds in requests]
    assert_compiled(check(build(f"y = RotaryEmbedding<{attributes}>(x, c, d, i)", inputs, tables, 23), requests))


STATISTICS = {"s": "float[3,4]", "b": "float[3,4]", "m": "float[3,4]", "v": np.full((3, 4), 2, "f")}


@pytest.mark.parametrize(
    ("opset", "body", "weights"),
    [
        (7, "y = BatchNormalization<spatial=0>(x, s, b, m, v)", STATISTICS),
        (7, "a = Slice<starts=[1,-3], ends=[9,-1], axes=[2,1]>(x); y = Clip<min=-0.5, max=0.7>(a)", {}),
        (7, "a = Pad<pads=[0,1,0,0,0,2], value=1.5>(x); y, z = Split<axis=1, split=[1,3]>(a)", {}),
        (7, "a = Unsqueeze<axes=[0,4]>(x); b = Squeeze<axes=[0]>(a); y = ReduceSum<axes=[1], keepdims=0>(b)", {}),
        (7, "a = Dropout<ratio=0.3>(x); b = PRelu(a, w); y = Softsign(b)", {"w": "float[3,1]"}),
        (7, "y = Softmax(x); z = LogSoftmax<axis=0>(x); w = Hardmax(x)", {}),
        (9, "y = Shrink<bias=0.2>(x); z = MeanVarianceNormalization<axes=[1,2]>(x)", {}),
        (10, "a = ThresholdedRelu<alpha=0.1>(x); y = Mod<fmod=1>(a, k)", {"k": 0.3}),
        (12, "a = Celu<alpha=0.5>(x); y = Hardmax<axis=-1>(a); z = GreaterOrEqual(a, x)", {}),
        (13, "y = Hardmax<axis=1>(x)", {}),
        (18, "a = Mish(x); y = CenterCropPad<axes=[1,2]>(a, s)", {"s": [2, 7]}),
    ],
)
def test_each_operator_set_has_its_own_meaning(opset, body, weights):
    inputs = {"x": "float[n,3,4]"}
    assert_compiled(check(build(body, inputs, weights, opset), [random_feeds(inputs, {"n": n}) for n in (1, 5)]))


@pytest.mark.parametrize("operator", ["Tan", "Sinh", "Cosh", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"])
def test_composed_functions_are_good_to_the_last_places(operator):
    sizes = [
        np.geomspace(1e-30, 3e38, 3001),
        np.linspace(0, 90, 901),
        1 + np.arange(-99, 99) * 2.0**-23,
        [np.inf, np.nan],
    ]
    x = np.concatenate([*sizes, *(-np.array(each) for each in sizes)]).astype(np.float32)
    found = inferloom.load(build(f"y = {operator}(x)", {"x": "float[n]"}), backends="cpu").run({"x": x})["y"]
    exact = reference(build(f"y = {operator}(x)", {"x": "double[n]"})).run({"x": x.astype(float)})["y"]
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(found, exact.astype(np.float32), 5e-7)


@pytest.mark.slow
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "aligned"), [("nearest", 0), ("linear", 0), ("linear", 1), ("cubic", 1)])
def test_grid_sample_compiles_for_any_size(mode, aligned, padding):
    inputs = {"x": "float[n,3,h,w]", "grid": "float[n,4,k,2]"}
    body = f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={aligned}>(x, grid)'
    requests = [random_feeds(inputs, dict(zip("nhwk", sizes, strict=True))) for sizes in ((2, 5, 7, 9), (1, 2, 3, 1))]
    assert_compiled(check(build(body, inputs, opset=20), requests))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (10, "y = RoiAlign<output_height=3, output_width=2, spatial_scale=0.5>(x, corners, images)"),
        (16, "y = RoiAlign<output_height=2, output_width=4>(x, corners, images)"),
        (16, "y = RoiAlign<output_height=2, output_width=4, sampling_ratio=2>(x, corners, images)"),
        (16, "y = MaxRoiPool<pooled_shape=[3,2], spatial_scale=0.5>(x, regions)"),
    ],
)
def test_regions_inside_and_outside_the_image(opset, body):
    random = np.random.default_rng(0)
    corners, images = (
        np.sort(random.uniform(-6, 25, (40, 2, 2)), 1).reshape(-1, 4).astype("f"),
        random.integers(0, 2, 40),
    )
    weights = {"corners": corners, "images": images, "regions": np.column_stack([images, corners]).astype("f")}
    inputs = {"x": "float[2,3,h,w]"}
    check(build(body, inputs, weights, opset), [random_feeds(inputs, {"h": 9, "w": 14})])


def test_suppression_among_many_boxes():
    inputs = {"boxes": "float[2,n,4]", "scores": "float[2,3,n]"}
    model = build(
        "y = NonMaxSuppression(boxes, scores, most, overlap, least)",
        inputs,
        {"most": [50], "overlap": 0.3, "least": 0.1},
    )
    check(model, [random_feeds(inputs, {"n": n}) for n in (400, 1)])


def test_text():
    model = build(
        "t = Cast<to=8>(x); u = Cast<to=8>(i); y = Cast<to=1>(t)",
        {"x": "float[n]", "i": "int64[n]"},
        outputs=["t", "u", "y"],
    )
    check(
        model,
        [{"x": np.float32([0.25, 3, -1.5e10, np.inf, np.nan][n:]), "i": np.arange(5 - n) * -(2**55)} for n in (3, 5)],
    )
    x = np.float32([0.1, 3, -1.5e20, 1e-42, -np.inf])
    results = inferloom.load(model).run({"x": x, "i": [0] * 5})
    assert results["t"][:2].tolist() == ["0.1", "3"] and results["y"].tolist() == x.tolist()


@pytest.mark.parametrize(
    ("call", "mean", "deviation", "dtype"),
    [
        ("RandomNormal<shape=[1,40000], mean=2.0, scale=3.0, dtype=11{}>()", 2, 3, "float64"),
        ("RandomNormalLike<scale=0.5{}>(x)", 0, 0.5, "float32"),
        ("RandomUniform<shape=[1,40000], low=-1.0, high=5.0{}>()", 2, 3**0.5, "float32"),
        ("RandomUniformLike<dtype=10{}>(x)", 0.5, 12**-0.5, "float16"),
        ("Bernoulli<dtype=9{}>(x)", 0.2, 0.4, "bool"),
        ("Multinomial<sample_size=40000{}>(logits)", 1.5, 0.75**0.5, "int32"),
    ],
)
def test_random_operators(call, mean, deviation, dtype):
    def draws(seed):
        model = build(
            f"y = {call.format(seed)}", {"x": "float[1,n]"}, {"logits": np.float32([[0, -np.inf, np.log(3)]])}
        )
        network = inferloom.load(model)
        return [network.run({"x": np.full((1, 40000), 0.2, "f")})["y"] for _ in range(2)]

    (first, second), (again, _) = draws(", seed=5.0"), draws(", seed=5.0")
    assert (first.dtype, first.shape) == (dtype, (1, 40000))
    np.testing.assert_allclose(
        [first.mean(dtype=float), first.std(dtype=float)], [mean, deviation], atol=deviation / 40
    )
    assert (first == again).all() and (first != second).any()
    assert (draws("")[0] != draws("")[0]).any()


def test_the_onnx_backend_takes_lists_and_dicts():
    backend = inferloom.onnx_backend
    model = parse("g (float[n] a, float[n] b) => (float[n] less, float[n] more) { less = Sub(a, b) more = Add(a, b) }")
    prepared, a, b = backend.prepare(model), np.float32([5]), np.float32([2])
    assert [each.tolist() for each in prepared.run([a, b])] == [[3], [7]]
    assert backend.run_model(model, {"b": a, "a": b})["less"].tolist() == [-3]
    assert backend.run_node(onnx.helper.make_node("Clip", ["x", "", "high"], ["y"]), [a, b[0]])[0].tolist() == [2]
    assert backend.is_compatible(model) and not backend.is_compatible(parse("g (float x) => (float y) { y = What(x) }"))
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    with pytest.raises(inferloom.Error, match="3 inputs were given"):
        prepared.run([a, b, a])


@pytest.mark.filterwarnings("ignore")
def test_onnxs_own_runner_drives_the_backend():
    runner = onnx.backend.test.BackendTest(inferloom.onnx_backend, __name__)
    cases = runner.include("test_(loop11|sequence_model1)_cpu").test_suite
    outcome = cases.run(unittest.TestResult())
    assert (outcome.errors, outcome.failures, outcome.testsRun - len(outcome.skipped)) == ([], [], 2)
