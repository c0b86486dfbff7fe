"""The faster ways to compute a product: each is chosen where it should be, and gives the reference's answer."""

# ruff: noqa: E501

import logging
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

from inferloom.backends.cpu import backend, microkernels
from inferloom.backends.cpu.overwriting import overwritten
from inferloom.backends.cpu.target import TARGETS, host
from tests.runtime.case import IMAGES, ROWS, Case
from tests.runtime.harness import (
    assert_close,
    assert_compiled,
    assert_same_bits,
    build,
    check_against_reference,
    on_cpu,
    random_feeds,
    reference,
)
from tests.runtime.kernel_cases import CASES

PLAIN = [target for target in TARGETS if target.runs_here]
EXTENDED = [target.extended("avxvnni" if target.vector_bits == 256 else "avx512vnni") for target in TARGETS[:2]]
BFLOAT16 = TARGETS[0].extended("avx512bf16")
PAIRING = [replace(each, pairs=True) for each in PLAIN if "fma" in each.needs]
SKIPPING = [replace(each, skips_zeros=True) for each in PLAIN if "fma" in each.needs]
needs_avx2 = pytest.mark.skipif(not PAIRING, reason="needs AVX2")
RANDOM = np.random.default_rng(2)


def by_name(case):
    return case.name


def kernels(network):
    return [step.kernel for step in network.steps]


def pairs(network):
    return any(kernel.endswith("(paired)") for kernel in kernels(network))


def convolution(channels, filters, pads, sizes="h,w"):
    body = f"c = Conv<pads={pads}>(x, k, b); y = Relu(c)"
    weights = {"k": f"float[{filters},{channels},3,3]", "b": f"float[{filters}]"}
    return Case(f"{channels} by {filters}, {pads}", body, {"x": f"float[n,{channels},{sizes}]"}, IMAGES, weights)


@pytest.mark.parametrize("target", PLAIN, ids=by_name)
@pytest.mark.parametrize(
    "case",
    [convolution(32, 24, [1, 1, 1, 1]), convolution(37, 70, [0, 2, 0, 1]), convolution(390, 340, [1, 1, 1, 1], "7,5")],
    ids=by_name,
)
def test_winograd(target, case):
    network = on_cpu(target)(case.model)
    assert kernels(network)[-1] == "Conv+Relu (Winograd)"
    check_against_reference(network, case.model, case.requests)


def along_one_axis(channels, filters, taps, dilation=1, pads=None):
    pads = pads or [taps // 2 * dilation] * 2
    body = f"c = Conv<pads={pads},dilations=[{dilation}]>(x, k, b); y = Relu(c)"
    weights, lengths = (
        {"k": f"float[{filters},{channels},{taps}]", "b": f"float[{filters}]"},
        (taps * dilation, 101, 333),
    )
    shapes = {"n": (1, 2, 1), "w": lengths}
    return Case(
        f"{channels} by {filters}, {taps} taps {dilation} apart", body, {"x": f"float[n,{channels},w]"}, shapes, weights
    )


@pytest.mark.parametrize("target", PLAIN, ids=by_name)
@pytest.mark.parametrize(
    "case",
    [
        along_one_axis(64, 48, 2),
        along_one_axis(37, 70, 3, pads=[2, 0]),
        along_one_axis(64, 64, 5, 6),
        along_one_axis(70, 64, 7, 3),
        along_one_axis(50, 64, 11, pads=[0, 3]),
        Case("5 by 5", "c = Conv<pads=[2,1,2,3]>(x, k); y = Relu(c)", {"x": "float[n,32,h,w]"}, IMAGES, {"k": "float[40,32,5,5]"}),
        Case("7 by 1", "c = Conv<pads=[3,0,3,0]>(x, k); y = Relu(c)", {"x": "float[n,64,h,w]"}, IMAGES, {"k": "float[64,64,7,1]"}),
        Case("1 by 7, padded across", "c = Conv<pads=[1,3,1,3]>(x, k); y = Relu(c)", {"x": "float[n,64,h,w]"}, IMAGES, {"k": "float[64,64,1,7]"}),
        Case("few channels", "c = Conv<pads=[2,4,2,4]>(x, k); y = Relu(c)", {"x": "float[n,8,h,w]"}, IMAGES, {"k": "float[64,8,5,9]"}),
        Case("volume", "c = Conv<pads=[0,1,1,0,1,1]>(x, k); y = Relu(c)", {"x": "float[n,32,2,h,w]"}, IMAGES, {"k": "float[32,32,1,3,3]"}),
    ],
    ids=by_name,
)  # fmt: skip
def test_winograd_in_other_windows(target, case):
    network = on_cpu(target)(case.model)
    assert "Conv+Relu (Winograd)" in kernels(network)
    check_against_reference(network, case.model, case.requests)


def depthwise(channels, attributes, window):
    x = f"float[n,{channels},{','.join(['3', 'h', 'w'][-len(window) :])}]"
    body = f"c = Conv<group={channels},{attributes}>(x, k, b); y = HardSwish(c)"
    weights = {"k": f"float[{channels},1,{','.join(map(str, window))}]", "b": f"float[{channels}]"}
    return Case(f"{channels} channels, {window}", body, {"x": x}, IMAGES, weights)


@pytest.mark.parametrize("target", PLAIN, ids=by_name)
@pytest.mark.parametrize(
    "case",
    [
        depthwise(32, "pads=[1,1,1,1]", [3, 3]),
        depthwise(3, "pads=[2,0,2,4],strides=[1,2]", [5, 5]),
        depthwise(277, "pads=[1,6,3,6],strides=[2,3],dilations=[2,2]", [3, 7]),
        depthwise(20, "pads=[30,0]", [31]),
        depthwise(9, 'auto_pad="SAME_LOWER"', [2, 3, 4]),
    ],
    ids=by_name,
)
def test_depthwise(target, case):
    network = on_cpu(target)(case.model)
    assert "Conv+HardSwish (depthwise)" in kernels(network)
    check_against_reference(network, case.model, case.requests)


def is_sparse(network):
    return any(kernel.endswith("(sparse)") for kernel in kernels(network))


@pytest.mark.parametrize("target", SKIPPING, ids=by_name)
@pytest.mark.parametrize(
    "case",
    [
        Case("product", "s = Sub(x, t); r = Relu(s); p = MatMul(r, w); y = Add(p, z)", {"x": "float[m,300]", "z": "float[m,70]"}, ROWS, {"w": "float[300,70]", "t": np.float32(0.5)}),
        Case("nearly dense", "s = Add(x, t); r = Relu(s); y = MatMul(r, w)", {"x": "float[m,131]"}, ROWS, {"w": "float[131,64]", "t": np.float32(1)}),
        Case("capped", "r = Clip(x, low, high); y = MatMul(r, w)", {"x": "float[m,48]"}, ROWS, {"w": "float[48,200]", "low": np.float32(0), "high": np.float32(0.5)}),
        Case("window", "s = Sub(x, t); r = Relu(s); y = Conv<strides=[2,2],pads=[1,1,1,1]>(r, k)", {"x": "float[n,150,h,w]"}, IMAGES, {"k": "float[72,150,3,3]", "t": np.float32(0.5)}),
    ],
    ids=by_name,
)  # fmt: skip
def test_skipping_zeros(target, case):
    network = on_cpu(target)(case.model)
    assert is_sparse(network)
    check_against_reference(network, case.model, case.requests)


@pytest.mark.parametrize("target", SKIPPING, ids=by_name)
def test_a_row_has_the_same_bits_whatever_zeros_its_neighbours_have(target):
    w = RANDOM.standard_normal((200, 64), np.float32)
    w[0] = -1e-30
    network = on_cpu(target)(build("r = Relu(x); y = MatMul(r, w)", {"x": "float[m,200]"}, {"w": w}))
    assert is_sparse(network)
    x = RANDOM.standard_normal((60, 200), np.float32) + np.float32(RANDOM.uniform(-3, 2, (60, 1)))
    x[7], x[8], x[20, 5] = -1, 1, np.nan
    # The only product of this row underflows.
    x[7, 0] = 1e-30
    together = network.run({"x": x})["y"]
    assert together.tobytes() == b"".join(network.run({"x": row[None]})["y"].tobytes() for row in x)
    assert np.isnan(together).any(1).nonzero()[0].tolist() == [20]


@needs_avx2
@pytest.mark.parametrize(("rectifier", "weight"), [("Tanh", 1), ("Relu", np.inf)])
def test_zeros_are_not_skipped_where_they_are_rare_or_a_weight_is_infinite(rectifier, weight):
    w = RANDOM.standard_normal((64, 64), np.float32)
    w[3, 4] = weight
    network = on_cpu(SKIPPING[0])(build(f"r = {rectifier}(x); y = MatMul(r, w)", {"x": "float[m,64]"}, {"w": w}))
    assert not is_sparse(network)
    assert np.isnan(network.run({"x": np.zeros((1, 64), np.float32)})["y"][0, 4]) == np.isinf(weight)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.name.startswith(("product", "conv"))][::3], ids=by_name
)
def test_the_shape_of_tile_that_this_processor_does_not_use(case):
    other = replace(host(), wants_tall_tiles=not host().wants_tall_tiles)
    check_against_reference(on_cpu(other)(case.model), case.model, case.requests)


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("p = MatMul(s, w); t = Add(p, r); y = Softmax(t)", 1),
        ("p = MatMul(s, w); t = Add(p, r); v = LogSoftmax(t); q = MatMul(v, w); u = Add(q, t); y = Softmax(u)", 2),
        ("p = MatMul(r, w); t = Add(p, r); y = Softmax(t)", 0),
        ("p = MatMul(s, w); t = Add(p, r); y = MatMul(t, r)", 0),
        ("p = MatMul(s, w); f = Transpose(r); t = Add(p, f); u = Add(t, r); y = Softmax(u)", 0),
        ("p = MatMul(s, w); t = Add(p, x); y = Softmax(t)", 0),
    ],
)
def test_a_result_overwrites_only_a_residual_that_nothing_else_reads(monkeypatch, body, count):
    found = {}
    monkeypatch.setattr(backend, "overwritten", lambda *given: found.update(overwritten(*given)) or found)
    given = {"x": "float[70,70]"}
    model = build(
        f"r = Softmax(x); s = LogSoftmax(x); {body}", given, {"w": np.float32(RANDOM.normal(0, 0.03, (70, 70)))}
    )
    check_against_reference(on_cpu(host())(model), model, [random_feeds(given, {}, seed) for seed in (0, 1)])
    assert len(found) == count


PAIRED = [
    Case("product", "p = MatMul(x, w); y = Add(p, r)", {"x": "float[m,100]", "r": "float[m,200]"}, ROWS, {"w": "float[100,200]"}),
    Case("deep product", "y = Gemm<transB=1>(x, w)", {"x": "float[m,1601]"}, ROWS, {"w": "float[193,1601]"}),
    Case("convolution", "r = Relu(x); y = Conv<strides=[2,1]>(r, k)", {"x": "float[n,96,h,w]"}, IMAGES, {"k": "float[256,96,1,1]"}),
]  # fmt: skip


@pytest.mark.parametrize("target", PAIRING, ids=by_name)
@pytest.mark.parametrize("case", PAIRED, ids=by_name)
def test_pairing(target, case):
    network = on_cpu(target)(case.model)
    assert pairs(network)
    check_against_reference(network, case.model, case.requests)


@needs_avx2
@pytest.mark.parametrize("case", PAIRED, ids=by_name)
def test_the_pairing_of_wide_registers_on_any_processor(case, monkeypatch):
    def add(tile, row, vector, a, b):
        tile._totals[row, vector].value += a * b

    monkeypatch.setattr(microkernels._Tile, "_add_in_place", add)
    network = on_cpu(replace(PAIRING[-1], name="two halves", vector_bits=512, tile_vectors=4))(case.model)
    assert pairs(network)
    check_against_reference(network, case.model, case.requests)


@pytest.mark.parametrize("target", PAIRING, ids=by_name)
@pytest.mark.parametrize("depth", [8192, 8193])
def test_the_deepest_paired_rows_fit_a_workers_memory(target, depth):
    model = build("y = MatMul(x, w)", {"x": f"float[m,{depth}]"}, {"w": np.float32(RANDOM.normal(size=(depth, 192)))})
    network = on_cpu(target)(model)
    assert pairs(network) == (depth == 8192)
    check_against_reference(network, model, [random_feeds({"x": f"float[m,{depth}]"}, {"m": m}) for m in (95, 251)])


@pytest.mark.parametrize("target", PAIRING, ids=by_name)
def test_paired_rows_keep_their_bits_wherever_a_batch_puts_them(target):
    network = on_cpu(target)(PAIRED[0].model)
    requests = [random_feeds({"x": "float[m,100]", "r": "float[m,200]"}, {"m": m}, m) for m in (1, 2, 3, 4, 6, 0, 13)]
    # These rows' squares leave the range of float32, and their neighbours' do not.
    requests[2]["x"][1] *= 1e25
    requests[4]["x"][0] *= 1e-25
    alone = [network.run(feeds) for feeds in requests]
    for first in range(len(requests)):
        for together, own in zip(network.run_batch(requests[first:] * 9), alone[first:] * 9, strict=True):
            assert_same_bits(together, own)


def spread(*shape, decades):
    return 10 ** RANDOM.uniform(-decades, decades, shape)


X, W = RANDOM.standard_normal((40, 768)), RANDOM.standard_normal((768, 192))
BY_FEATURE = spread(768, decades=6)


@pytest.mark.parametrize(
    ("x", "w"),
    [
        pytest.param(X * spread(40, 1, decades=25), W * spread(192, decades=5), id="rows and columns of every size"),
        pytest.param(X * BY_FEATURE, W / BY_FEATURE[:, None], id="features of every size"),
        pytest.param(np.abs(X) + 3, np.abs(W), id="all positive"),
        pytest.param(X * (RANDOM.random(X.shape) < 0.003) * 1e4 + X, W, id="outliers"),
        pytest.param(np.eye(768)[:40], W, id="one-hot rows"),
        pytest.param(
            X * (np.arange(40) % 2)[:, None], W * (np.arange(192) % 3) * (np.arange(768) % 5)[:, None], id="zeros"
        ),
    ],
)
@pytest.mark.parametrize("target", PAIRING, ids=by_name)
def test_pairing_is_accurate_in_every_row_and_column(target, x, w):
    x, w = x.astype(np.float32), w.astype(np.float32)
    network = on_cpu(target)(build("y = MatMul(x, w)", {"x": "float[m,768]"}, {"w": w}))
    assert pairs(network)
    x, w = x.astype(float), w.astype(float)
    # The size that a sum of these terms has if their signs are random, or its real size if that is larger.
    by_depth = np.sqrt(np.mean(w**2, 1))
    typical = np.outer(
        np.linalg.norm(x * by_depth, axis=1), np.sqrt(np.mean((w[by_depth > 0] / by_depth[by_depth > 0, None]) ** 2, 0))
    )
    assert (np.abs(network.run({"x": x})["y"] - x @ w) <= 2e-5 * np.maximum(typical, np.abs(x @ w))).all()


@needs_avx2
@pytest.mark.parametrize(
    "w", [np.eye(768, 192), W * (RANDOM.random(W.shape) < 0.5), W * 1e20, np.where(W > 4, np.inf, W)]
)
def test_sparse_and_extreme_weights_are_not_paired(w):
    assert kernels(on_cpu(PAIRING[0])(build("y = MatMul(x, w)", {"x": "float[m,768]"}, {"w": w.astype("f")}))) == [
        "MatMul"
    ]


def with_weights(place, value):
    w = W.copy()
    w[place] = value
    return w.astype(np.float32)


@needs_avx2
@pytest.mark.parametrize(
    "w", [with_weights(np.s_[5, :96], 0), with_weights(np.s_[5, 0], 1e6), with_weights(np.s_[:400, 7], 0)]
)
def test_a_huge_input_or_weight_spares_the_results_that_do_not_depend_on_it(w):
    x = X.astype(np.float32)
    x[:, 5] = 1e9 if w[5, 7] == 0 else 1
    y = on_cpu(PAIRING[0])(build("y = MatMul(x, w)", {"x": "float[m,768]"}, {"w": w})).run({"x": x})["y"]
    assert_close({"y": y[:, 7].copy()}, {"y": np.float32(x.astype(float) @ w[:, 7])})


@needs_avx2
@pytest.mark.parametrize(("count", "is_paired"), [(1, True), (4, True), (5, False)])
@pytest.mark.parametrize(("body", "x"), [("MatMul(x, w)", "2,m,768"), ("Conv<strides=[2]>(x, w)", "2,768,m")])
def test_a_few_rows_with_a_huge_weight_are_multiplied_apart(body, x, count, is_paired):
    w, rows = W.astype(np.float32), [767, 0, 100, 101, 500][:count]
    w[rows, 3] = 1e4
    model = build(f"y = {body}", {"x": f"float[{x}]"}, {"w": w if "MatMul" in body else w.T[..., None].copy()})
    network, feeds = on_cpu(PAIRING[0])(model), random_feeds({"x": f"float[{x}]"}, {"m": 23})
    assert pairs(network) == is_paired
    ours, exact = (np.moveaxis(each.run(feeds)["y"], 1 + ("MatMul" in body), 0) for each in (network, reference(model)))
    for column in (3, 4):
        assert_close({"y": ours[column].copy()}, {"y": exact[column].copy()})


@needs_avx2
@pytest.mark.parametrize(
    ("body", "x", "w"), [("MatMul(x, w)", (100, 100), (100, 200)), ("Conv(x, w)", (2, 64, 99), (64, 64, 3))]
)
def test_sums_of_whole_numbers_are_exact(body, x, w):
    feeds, weights = ({name: np.float32(RANDOM.integers(1, 10, shape))} for name, shape in (("x", x), ("w", w)))
    model = build(f"p = {body}; y = Cast<to=7>(p)", {"x": f"float{list(x)}"}, weights)
    assert np.array_equal(on_cpu(PAIRING[0])(model).run(feeds)["y"], reference(model).run(feeds)["y"])


def whole_range(feeds):
    for name, array in feeds.items():
        if array.dtype.itemsize == 1:
            feeds[name] = np.asarray(RANDOM.integers(0, 256, array.shape)).astype(array.dtype)


def bytes_of(dtype, *shape):
    return np.asarray(RANDOM.integers(0, 256, shape)).astype(dtype)


def integer(name, body, inputs, sizes, **weights):
    return Case(name, body, inputs, sizes, weights, adjust=whole_range)


def integer_convolution(name, attributes, channels, *shape, kind="uint8"):
    body, inputs = f"y = ConvInteger<{attributes}>(x, k, z)", {"x": f"{kind}[n,{channels},h,w]", "z": kind}
    return integer(f"convolution, {name}", body, inputs, IMAGES, k=bytes_of("int8", *shape))


_PRODUCT = "y = MatMulInteger(x, w, z, v)"
INTEGERS = [
    integer("product", _PRODUCT, {"x": "uint8[m,3100]", "z": "uint8"}, ROWS, w=bytes_of("int8", 3100, 70), v=np.int8(0)),
    integer("product of signed bytes", _PRODUCT, {"x": "int8[2,m,20]", "z": "int8[1]"}, ROWS, w=bytes_of("uint8", 20, 9), v=np.uint8(128)),
    integer("product of odd depth", _PRODUCT, {"x": "uint8[m,37]", "z": "uint8"}, ROWS, w=bytes_of("uint8", 37, 21), v=bytes_of("uint8", 21)),
    integer("product of inputs", _PRODUCT, {"x": "uint8[3,m,7]", "w": "int8[3,7,m]", "z": "uint8", "v": "int8"}, ROWS),
    integer_convolution("padded", "pads=[1,1,1,1]", 16, 19, 16, 3, 3),
    integer_convolution("in patches", "pads=[1,0,2,1]", 38, 29, 38, 3, 3, kind="int8"),
    integer_convolution("in dilated patches", "pads=[2,2,2,2], dilations=[2,2]", 32, 24, 32, 3, 3),
    integer_convolution("of few channels", "pads=[2,1,0,1], strides=[2,2]", 3, 8, 3, 3, 3, kind="int8"),
    integer_convolution("in groups", "pads=[1,1,1,1], group=2", 8, 6, 4, 3, 3, kind="int8"),
    integer_convolution("in odd groups", "pads=[1,1,1,1], group=2", 6, 6, 3, 3, 3),
    integer_convolution("depthwise", "pads=[1,1,1,1], group=9", 9, 9, 1, 3, 3),
    integer(
        "linear convolution",
        "y = QLinearConv<pads=[1,1,1,1]>(x, s, z, k, ks, kz, t, z, b)",
        {"x": "uint8[n,20,h,w]"},
        IMAGES,
        s=0.02, z=np.uint8(120), k=bytes_of("int8", 18, 20, 3, 3), ks=RANDOM.random(18, "f"), kz=np.zeros(18, "int8"), t=20.0, b=np.arange(18, dtype="i") * 999,
    ),
    integer("linear product", "y = QLinearMatMul(x, s, z, w, s, z, t, z)", {"x": "int8[m,32]"}, ROWS, s=0.02, z=np.int8(-3), w=bytes_of("int8", 32, 5), t=0.2),
]  # fmt: skip


@pytest.mark.parametrize(
    "target",
    PLAIN + [each for each in EXTENDED if each.runs_here],
    ids=lambda each: each.needs[-1] if each.needs else each.name,
)
@pytest.mark.parametrize("case", INTEGERS, ids=by_name)
def test_integer_kernels_are_exact(target, case):
    network = on_cpu(target)(case.model)
    assert_compiled(network)
    check_against_reference(network, case.model, case.requests)


@pytest.mark.skipif(PLAIN[0].architecture != "x86_64", reason="only x86 multiplies 16-bit integers in pairs")
@pytest.mark.parametrize(("channels", "has_room"), [(916, True), (918, False)])
def test_integers_take_winograd_only_where_four_times_their_sums_fit(channels, has_room):
    weights = {"w": np.full((24, channels, 3, 3), 255, np.uint8)}
    model = build("y = ConvInteger<pads=[1,1,1,1]>(x, w)", {"x": f"uint8[1,{channels},16,16]"}, weights)
    network = on_cpu(PLAIN[0])(model)
    assert ("Winograd" in " ".join(kernels(network))) == has_room
    check_against_reference(network, model, [{"x": np.full((1, channels, 16, 16), 255, np.uint8)}])


@pytest.mark.parametrize("target", PLAIN, ids=by_name)
@pytest.mark.parametrize("pair", [(64, 64), (65, 64), (-64, -64), (-65, -64), (127, -128), (-128, 0)], ids=str)
def test_pairs_of_bytes_are_added_in_16_bits_only_where_they_fit(target, pair):
    w = RANDOM.integers(-64, 65, (3, 8, 2, 2), np.int8)
    w[1, 2:4, 1, 0] = pair
    model = build("y = ConvInteger<pads=[1,0,0,0]>(x, w, z)", {"x": "uint8[1,8,3,3]"}, {"w": w, "z": np.uint8(7)})
    network = on_cpu(target)(model)
    check_against_reference(network, model, [{"x": np.full((1, 8, 3, 3), 255, np.uint8)}])
    assert ("convert" not in kernels(network)) == (target.architecture == "x86_64" and abs(sum(pair)) <= 128)


@pytest.mark.parametrize(
    ("body", "x", "w", "axis"),
    [
        ("Conv<pads=[1,1,1,1]>(a, b, c)", (2, 16, 5, 6), (8, 16, 3, 3), 0),
        ("Gemm<transB=1>(a, b, c)", (5, 16), (8, 16), 0),
        ("MatMul(a, b)", (2, 5, 16), (16, 8), 1),
    ],
)
def test_dequantised_operands_reach_the_integer_kernels(body, x, w, axis):
    pairs = f"q = QuantizeLinear(x, s, z); a = DequantizeLinear(q, s, z); b = DequantizeLinear<axis={axis}>(w, ws, wz)"
    weights = {
        "s": 0.02,
        "z": np.uint8(130),
        "w": bytes_of("int8", *w),
        "ws": RANDOM.random(8, "f"),
        "wz": np.zeros(8, "int8"),
        "c": "float[8]",
    }
    model = build(f"{pairs}; y = {body}", {"x": f"float{list(x)}"}, weights)
    network, feeds = on_cpu(host())(model), {"x": RANDOM.standard_normal(x, "f")}
    assert "Integer+Cast+Mul" in kernels(network)[-1]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    assert_close(network.run(feeds), {"y": expected})


_ATTENTION = "q = MatMul(x, w); t = Transpose<perm=[0,2,1]>(x); s = MatMul(q, t); p = Softmax(s); y = MatMul(p, x)"
REDUCED = [
    *PAIRED,
    convolution(32, 24, [1, 1, 1, 1]),
    convolution(3, 8, [1, 1, 1, 1]),
    convolution(33, 8, [1, 1, 1, 1]),
    Case("product of inputs", "y = MatMul(a, b)", {"a": "float[m,8]", "b": "float[8,m]"}, ROWS),
    *(Case(f"attention of {d}", _ATTENTION, {"x": f"float[2,m,{d}]"}, ROWS, {"w": RANDOM.normal(0, 0.03, (d, d)).astype("f")}) for d in (34, 7)),
]  # fmt: skip


@pytest.mark.skipif(not BFLOAT16.runs_here, reason="this processor has no bfloat16 instructions")
@pytest.mark.parametrize("case", REDUCED, ids=by_name)
def test_bfloat16(case):
    network = on_cpu(BFLOAT16)(case.model, precision="bf16")
    check_against_reference(network, case.model, case.requests, 1e-2)
    feeds = case.requests[-1]
    assert not np.allclose(network.run(feeds)["y"], reference(case.model).run(feeds)["y"], 1e-5, 1e-5)


@pytest.mark.skipif(not BFLOAT16.runs_here, reason="this processor has no bfloat16 instructions")
@pytest.mark.parametrize("case", [convolution(64, 48, [1, 1, 1, 1]), convolution(86, 70, [0, 2, 0, 1])], ids=by_name)
def test_winograd_in_bfloat16(case):
    network = on_cpu(BFLOAT16)(case.model, precision="bf16")
    assert kernels(network)[-1] == "Conv+Relu (Winograd)"
    check_against_reference(network, case.model, case.requests, 1e-2)


@pytest.mark.parametrize("target", PLAIN, ids=by_name)
@pytest.mark.parametrize(("kind", "planes"), [("float", 2), ("float", 3), ("float16", 4), ("uint8", 3), ("int64", 3)])
def test_a_few_planes_are_interleaved(target, kind, planes):
    body = "p = Pad(x, pads); y = Transpose<perm=[0,2,3,1]>(p)"
    given = {"x": f"{kind}[n,{planes},h,w]"}
    case = Case("planes", body, given, IMAGES, {"pads": np.array([0, 0, 1, 19, 0, 0, 2, 1])})
    check_against_reference(on_cpu(target)(case.model), case.model, case.requests)


@pytest.mark.parametrize("target", [PLAIN[0], replace(host(), has_slow_bfloat16=True)], ids=["absent", "slow"])
def test_without_fast_instructions_bfloat16_stays_float32_and_says_so(target, caplog):
    case = PAIRED[0]
    with caplog.at_level(logging.WARNING):
        check_against_reference(on_cpu(target)(case.model, precision="bf16"), case.model, case.requests)
    assert [record.getMessage().endswith("stay in fp32") for record in caplog.records] == [True]


@pytest.mark.skipif(host().vector_bits < 512, reason="needs AVX-512")
@pytest.mark.parametrize(
    ("body", "shape", "bits"),
    [
        ("y = Transpose(x)", "n,32", 256),
        ("a = MatMul(x, w); y = Softmax(a)", "1,32", 256),
        ("a = MatMul(x, w); y = Softmax(a)", "n,32", 512),
        ("a = MatMul(x, w); y = Softmax(a)", "4000,32", 512),
    ],
)
def test_slight_stages_spare_the_clock_of_a_processor_that_throttles(body, shape, bits, monkeypatch):
    model, used = build(body, {"x": f"float[{shape}]"}, {"w": "float[32,24]"}), set()
    add = backend.Build.add

    def noting(build, identity, source, target):
        used.update([target.vector_bits] if identity.startswith("kernel") else [])
        return add(build, identity, source, target)

    monkeypatch.setattr(backend.Build, "add", noting)
    network = on_cpu(host(), throttles=True)(model)
    check_against_reference(network, model, [random_feeds({"x": f"float[{shape}]"}, {"n": 7})])
    assert used == {bits}
