"""What ONNX Runtime's quantisers write, with odd sizes, zero points and tails."""

# ruff: noqa: E501

from dataclasses import dataclass

import numpy as np
import onnx

from tests.runtime.case import Case
from tests.runtime.harness import assert_close, assert_same_bits

_RANDOM = np.random.default_rng(5)
_GRID = {"m": [1, 5, 13], "n": [1, 17, 133]}
_ROWS = {"m": [1, 7, 38]}
_IMAGES = {"n": [1, 2], "h": [7, 12], "w": [8, 9]}


@dataclass
class Quantised(Case):
    """`ms.` is the domain com.microsoft. Bytes take their whole range, and `steps` are the kernels on a CPU."""

    steps: str = ""
    # For floats, where the usual one cannot hold.
    tolerance: float | None = None

    @property
    def model(self):
        model = super().model
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        for node in model.graph.node:
            node.domain = node.domain and "com.microsoft"
        return model

    @property
    def requests(self):
        requests, random = super().requests, np.random.default_rng(0)
        for feeds in requests:
            bytes_ = {name: array for name, array in feeds.items() if array.dtype.name in ("int8", "uint8")}
            feeds |= {
                name: np.asarray(random.integers(0, 256, array.shape)).astype(array.dtype)
                for name, array in bytes_.items()
            }
        return requests


def assert_same_steps(results, expected, tolerance):
    """Two orders of float32 arithmetic may put a number on either side of a half, but only rarely."""
    assert list(results) == list(expected)
    for name, wanted in expected.items():
        if wanted.dtype.kind == "f":
            assert_close({name: results[name]}, {name: wanted}, tolerance)
            continue
        assert (results[name].dtype, results[name].shape) == (wanted.dtype, wanted.shape)
        distances = np.abs(results[name].astype(np.int64) - wanted)
        assert distances.max(initial=0) <= 1 and distances.sum() <= wanted.size // 200, name


def check(network, case, oracle):
    alone = [network.run(feeds) for feeds in case.requests]
    for feeds, results, together in zip(case.requests, alone, network.run_batch(case.requests), strict=True):
        assert_same_steps(results, oracle(feeds), case.tolerance)
        assert_same_bits(together, results)


def weights(kind, *shape):
    """Of seven bits, since ONNX Runtime's sums saturate on a processor without VNNI."""
    return (
        _RANDOM.integers(-63, 64, shape).astype(kind)
        if kind == "int8"
        else _RANDOM.integers(0, 256, shape).astype(kind)
    )


def scales(*shape, size=0.01):
    return np.asarray(_RANDOM.uniform(size / 2, size, shape), np.float32)


def grids(kind):
    shift = 128 * (kind == "int8")
    zeros = {name: np.array(zero - shift, kind) for name, zero in (("za", 131), ("zb", 17), ("zy", 99))}
    return zeros | {"sa": 0.0213, "sb": 0.0171, "sy": 0.0337}


def _of_both_signs(kind):
    def case(name, body, shapes, sizes, steps="", **more):
        inputs = {
            key: shape if shape.startswith(("bool", "float", "int", "uint")) else f"{kind}[{shape}]"
            for key, shape in shapes.items()
        }
        given = {key: value for key, value in (grids(kind) | more).items() if key in body}
        return Quantised(f"{name}, {kind}", body, inputs, sizes, given, steps=steps)

    pair, line, image, last = {"a": "m,n", "b": "n"}, {"a": "m,n"}, {"a": "n,19,h,w"}, {"a": "n,h,w,19"}
    real, result = "r = DequantizeLinear(a, sa, za)", "y = QuantizeLinear(t, sy, zy)"
    filters = {"ks": scales(11, size=0.002), "kz": np.zeros(11, "int8")}
    depthwise = {
        "k": weights("int8", 48, 1, 3, 5),
        "ks": scales(48, size=0.002),
        "kz": np.zeros(48, "int8"),
        "c": "float[48]",
    }
    return [
        case("sum", "y = ms.QLinearAdd(a, sa, za, b, sb, zb, sy, zy)", pair, _GRID, "D D+Add+Q"),
        case("product without a zero point", "y = ms.QLinearMul(a, sa, za, b, sb, zb, sy)", pair, _GRID),
        case("scales that arrive with the request", "y = ms.QLinearAdd(a, s, z, b, sb, zb, sy, z)", pair | {"s": "float", "z": kind}, _GRID),
        case("sigmoid", "y = ms.QLinearSigmoid(a, sa, za, fine, zb)", line, _GRID, "Lookup", fine=0.00417),
        case("leaky", "y = ms.QLinearLeakyRelu<alpha=0.23>(a, sa, za, sy, zy)", line, _GRID),
        case("SiLU", "g = ms.QLinearSigmoid(a, sa, za, fine, zb); y = ms.QLinearMul(a, sa, za, g, fine, zb, sy, zy)", line, _GRID, "Lookup", fine=0.00417),
        *(case(f"softmax of set {opset}", f"y = ms.QLinearSoftmax<axis=1, opset={opset}>(a, sa, za, fine, zb)", {"a": "m,3,n"}, _GRID, fine=1 / 256) for opset in (11, 13)),
        case("choice", "y = ms.QLinearWhere(c, a, sa, za, b, sb, zb, sy, zy)", pair | {"c": "bool[m,1]"}, _GRID),
        case("concatenation", "y = ms.QLinearConcat<axis=-1>(sy, zy, a, sa, za, b, sy, zy, a, sb, zb)", {"a": "m,n", "b": "m,3"}, _GRID),
        case("global pool", "y = ms.QLinearGlobalAveragePool(a, sa, za, fine, zy)", image, _IMAGES, "IntegerMean+D+Q", fine=0.00731),
        case("global pool, channels last", "y = ms.QLinearGlobalAveragePool<channels_last=1>(a, sa, za, fine, zy)", last, _IMAGES, fine=0.00731),
        case("average pool", "y = ms.QLinearAveragePool<kernel_shape=[3,2], pads=[1,0,1,1], strides=[2,1]>(a, sa, za, sy, zy)", image, _IMAGES),
        case("average pool, channels last", "y = ms.QLinearAveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1, channels_last=1>(a, sa, za, sy, zy)", last, _IMAGES),
        case("max pool, channels last", "y = ms.NhwcMaxPool<kernel_shape=[3,2], pads=[1,0,1,1], ceil_mode=1, strides=[2,2]>(a)", last, _IMAGES),
        case("convolution, channels last", "y = ms.QLinearConv<channels_last=1, pads=[1,0,1,1]>(a, sa, za, k, ks, kz, sy, zy)", last, _IMAGES, k=weights("int8", 11, 19, 3, 2), **filters),
        case("gemm", "y = ms.QGemm<transB=1, alpha=0.7>(a, sa, za, k, ks, kz, c, sy, zy)", {"a": "m,37"}, _ROWS, k=weights("int8", 11, 37), c=np.arange(11, dtype="i") * 501, **filters),
        case("gemm to floats", "y = ms.QGemm<transA=1>(a, sa, za, k, sb, zb)", {"a": "37,m"}, _ROWS, k=weights(kind, 37, 11)),
        case("product to floats", "y = ms.MatMulIntegerToFloat(a, k, sa, ks, za, kz, c)", {"a": "2,m,37"}, _ROWS, k=weights("int8", 37, 11), c="float[11]", **filters),
        case("product of two activations", "y = QLinearMatMul(a, sa, za, b, sb, zb, wide, zy)", {"a": "2,m,9", "b": "2,9,n"}, _GRID, wide=0.31),
        case(
            "a depthwise block",
            f"{real}; f = DequantizeLinear<axis=0>(k, ks, kz); u = Conv<group=48, pads=[1,2,0,2], strides=[2,1]>(r, f, c); q = QuantizeLinear(u, sa, za); v = DequantizeLinear(q, sa, za); g = Sigmoid(v); t = Mul(v, g); {result}",
            {"a": "n,48,h,w"}, _IMAGES, "pad ConvInteger+Cast+Mul+Add+Q+Lookup copy", **depthwise,
        ),
        case("a pool on one grid", f"{real}; t = MaxPool<kernel_shape=[2,3], pads=[1,1,0,1]>(r); y = QuantizeLinear(t, sa, za)", image, _IMAGES, "MaxPool"),
        case("a pool between grids", f"{real}; t = MaxPool<kernel_shape=[2,3]>(r); {result}", image, _IMAGES),
        case("a split on one grid", f"{real}; t, u = Split<axis=1, num_outputs=2>(r); y = QuantizeLinear(t, sa, za); v = QuantizeLinear(u, sa, za)", image, _IMAGES, "copy copy"),
        *(case(f"a {mode} resize", f'{real}; t = Resize<mode="{mode}">(r, , twice); y = QuantizeLinear(t, sa, za)', image, _IMAGES, twice=np.float32([1, 1, 1, factor])) for mode, factor in (("nearest", 2), ("linear", 3))),
        case("an embedding", "f = DequantizeLinear(k, sa, za); t = Gather(f, i); y = QuantizeLinear(t, sa, za)", {"i": "int64[m,2]"}, _ROWS, "Gather", k=weights(kind, 10, 19)),
        case("a table whose source and result are both read", f"{real}; e = Exp(r); q = QuantizeLinear(e, sy, zb); p = Transpose(q); d = DequantizeLinear(q, sy, zb); t = Tanh(d); y = Add(t, r)", line, _GRID),
    ]  # fmt: skip


_SIGNAL = {"x": "float[m,5,n]"}
CASES = [
    *_of_both_signs("uint8"),
    *_of_both_signs("int8"),
    *(
        Quantised(f"a round trip through {kind}", "q = ms.QuantizeLinear(x, s, z); y = ms.DequantizeLinear(q, s, z); p = ms.QuantizeLinear<axis=1>(y, t, z)", _SIGNAL, _GRID, {"s": scales(5), "t": scales(5), "z": np.arange(5).astype(kind) * 23})
        for kind in ("uint8", "int8", "uint16", "int16")
    ),
    *(
        Quantised(f"a dynamic product by {kind}", "y = ms.DynamicQuantizeMatMul(x, k, s, z, c)", {"x": "float[2,m,37]"}, _ROWS, {"k": weights(kind, 37, 21), "s": scales(*shape), "z": weights(kind, *shape), "c": "float[21]"})
        for kind, shape in (("int8", ()), ("uint8", (21,)))
    ),
    *(
        Quantised(
            f"attention {name}", body, {"x": "uint8[2,m,21]", "mask": "int32[2,m]"} | inputs, _ROWS | {"p": [3, 0, 9]},
            {"k": weights(kind, 21, 63), "c": "float[63]", "sa": 0.0213, "za": np.uint8(131), "s": scales(*shape, size=0.003), "z": weights(kind, *shape) // 8 + 120 * (kind == "uint8")},
            adjust=lambda feeds: feeds.update(mask=(feeds["mask"] > -5).astype("i") | (np.arange(feeds["mask"].shape[1], dtype="i") == 0)),
        )
        for name, kind, shape, inputs, body in (
            ("with a mask", "uint8", (63,), {}, "y = ms.QAttention<num_heads=3, scale=0.3>(x, k, c, sa, s, mask, za, z)"),
            ("with a cache", "int8", (), {"past": "float[2,2,3,p,7]"}, "y, present = ms.QAttention<num_heads=3, unidirectional=1>(x, k, c, sa, s, , za, z, past)"),
        )
    ),
    Quantised(
        "embeddings and their norm",
        "y, lengths = ms.QEmbedLayerNormalization<epsilon=1e-5>(i, j, words, places, kinds, gamma, beta, mask, sa, sb, sy, sa, sb, za, zb, zy, zb, za)",
        dict.fromkeys(("i", "j", "mask"), "int32[2,m]"), _ROWS,
        {name: weights("uint8", *shape) for name, shape in {"words": (10, 19), "places": (40, 19), "kinds": (2, 19), "gamma": (19,), "beta": (19,)}.items()} | grids("uint8"),
        adjust=lambda feeds: feeds.update(i=abs(feeds["i"]), j=feeds["j"] % 2, mask=-np.sort(-(feeds["mask"] % 2))),
    ),
]  # fmt: skip


def _lstm(name, attributes, sides, kind, shape, optional=", , , ", **inputs):
    """Rounding the state to 16 bits costs 2^-16 of its largest element at each step."""
    body = f"y, h, c = ms.DynamicQuantizeLSTM<hidden_size=19{attributes}>(x, w, r, b, {optional}, s, z, s, z)"
    given = {
        "w": weights(kind, sides, 7, 76),
        "r": weights(kind, sides, 19, 76),
        "b": f"float[{sides},152]",
        "peep": f"float[{sides},57]",
    }
    given |= {"s": scales(*shape, size=0.003), "z": np.full(shape, 125 * (kind == "uint8"), kind)}

    def adjust(feeds):
        feeds.update({"lengths": feeds["lengths"] % len(feeds["x"]) + 1} if inputs else {})

    return Quantised(
        name, body, {"x": "float[t,m,7]"} | inputs, _ROWS | {"t": [9, 1, 4]}, given, adjust=adjust, tolerance=1e-4
    )


RECURRENT = [
    _lstm("an LSTM", "", 1, "int8", (1,)),
    _lstm("an LSTM both ways", ', direction="bidirectional"', 2, "uint8", (2, 76), "lengths, h0, c0, peep", lengths="int32[m]", h0="float[2,m,19]", c0="float[2,m,19]"),
]  # fmt: skip
