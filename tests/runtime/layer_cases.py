"""Kernel cases for the layers of vision and speech networks. `test_layers.py` also checks them against ONNX Runtime."""

# ruff: noqa: E501

import numpy as np

from tests.runtime.case import GRID, IMAGES, LINE, ROWS, Case, each, inside

FILLED = {"m": [3, 1, 2, 67], "n": [5, 17, 64, 133]}
# A pointwise convolution leaves the channels adjacent.
ADJACENT = "c = Conv(x, mix); "


def transposed(name, attributes, weights, filters, shape="h,w"):
    body = f"c = ConvTranspose<{attributes}>(x, k, b); y = Relu(c)"
    inputs = {"x": f"float[n,{weights.split(',')[0]},{shape}]"}
    return Case(
        f"transposed convolution, {name}", body, inputs, IMAGES, {"k": f"float[{weights}]", "b": f"float[{filters}]"}
    )


WINDOWS = [
    transposed("doubling", "strides=[2,2], pads=[1,1,1,1]", "9,19,4,4", 19),
    transposed("with gaps", "strides=[3,2], output_padding=[2,1]", "4,3,2,3", 3),
    transposed("dilated and in groups", "strides=[2,1], dilations=[2,3], group=3, pads=[1,0,2,1]", "6,7,3,2", 21),
    transposed("depthwise", "strides=[2], pads=[1,1], output_padding=[1], group=21", "21,1,3", 21, "w"),
    transposed("to one channel", "strides=[5]", "22,1,20", 1, "w"),
    transposed("padded to fit", 'strides=[2,2,1], auto_pad="SAME_LOWER"', "3,6,3,3,2", 6, "2,h,w"),
    Case("transposed convolution by an input", "y = ConvTranspose<strides=[2,2]>(x, k)", {"x": "float[n,5,h,w]", "k": "float[5,6,3,3]"}, IMAGES),
    Case("wide depthwise convolution", "y = Conv<group=75, pads=[2,2,2,2]>(x, k)", {"x": "float[n,75,h,w]"}, IMAGES, {"k": "float[75,1,5,5]"}),
    Case("atrous convolution", "c = Conv<dilations=[6,8], pads=[6,8,6,8]>(x, k, b); y = Relu(c)", {"x": "float[n,129,h,w]"}, {"n": [1, 0, 2], "h": [5, 9, 13], "w": [9, 7, 19]}, {"k": "float[19,129,3,3]", "b": "float[19]"}),
    Case("dilated convolution in patches", "y = Conv<dilations=[2,3], pads=[2,1,0,3]>(x, k)", {"x": "float[n,25,h,w]"}, IMAGES, {"k": "float[27,25,3,3]"}),
    Case("transposed in squares", "y = Transpose<perm=[0,2,1]>(x); z = Transpose(i)", {"x": "float[2,m,n]", "i": "int32[n,17]"}, GRID),
    Case("unpooling", "p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x); s = Shape(x); y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i, s)", {"x": "float[n,3,h,w]"}, IMAGES),
    Case("convolution to few channels", "y = Conv<pads=[1,1,1,1]>(x, k); p = Conv(x, mix); z = Conv<pads=[0,2,0,2]>(p, l)", {"x": "float[n,35,h,w]"}, IMAGES, {"k": "float[1,35,3,3]", "mix": "float[8,35,1,1]", "l": "float[2,8,2,5]"}),
    Case("norm pools", each("LpPool<kernel_shape=[2,3], pads=[1,0,0,1]>|LpPool<kernel_shape=[2,2], p=3, strides=[2,2]>|GlobalLpPool<p=1>"), {"x": "float[n,3,h,w]"}, IMAGES),
    Case("where the maximum is", "y, i = MaxPool<kernel_shape=[3,2], pads=[1,1,1,0], strides=[2,1]>(x); z, j = MaxPool<kernel_shape=[2,2], storage_order=1>(x)", {"x": "int8[n,3,h,w]"}, IMAGES),
]  # fmt: skip


def resize(operators, operands):
    return "; ".join(f"y{number} = Resize<{attributes}>({operands})" for number, attributes in enumerate(operators))


_PLACED = [f'coordinate_transformation_mode="{name}"' for name in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")]  # fmt: skip
RESAMPLING = [
    Case("nearest resize", resize([f'nearest_mode="{name}"' for name in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")], "x, , s"), {"x": "int32[n,2,h,w]"}, IMAGES, {"s": np.float32([1, 1, 2, 0.6])}),
    Case("linear resize", ADJACENT + resize([f'mode="linear", {each}' for each in _PLACED], "c, , s"), {"x": "float[n,3,h,w]"}, IMAGES, {"mix": "float[19,3,1,1]", "s": np.float32([1, 1, 2, 1.7])}),
    Case("cubic resize to a size", resize(['mode="cubic", axes=[2,3]', 'mode="cubic", axes=[2,3], exclude_outside=1, cubic_coeff_a=-0.5'], "x, , , s"), {"x": "float[n,2,h,w]"}, IMAGES, {"s": [5, 41]}),
    Case("resize to another tensor's shape", 's = Shape(like); y = Resize<mode="linear">(x, , , s)', {"x": "float[1,2,3,h,w]", "like": "float[1,2,4,w,h]"}, IMAGES),
    Case("resize that shrinks one axis first", resize(['mode="nearest"', 'mode="linear"'], "x, , s"), {"x": "float[n,2,h,w]"}, IMAGES, {"s": np.float32([1, 1, 0.5, 1.5])}),
    Case("resize between convolutions", ADJACENT + 'r = Resize<mode="linear">(c, , s); y = Conv(r, k)', {"x": "float[n,3,h,w]"}, IMAGES, {"mix": "float[19,3,1,1]", "k": "float[4,19,1,1]", "s": np.float32([1, 1, 2, 1.7])}),
    Case("upsample", each('Upsample|Upsample<mode="linear">', "x, s"), {"x": "float[n,2,h,w]"}, IMAGES, {"s": np.float32([1, 1, 2, 3])}, opset=9),
    Case("resize of old", "y = Resize(x, s)", {"x": "float[n,2,h,w]"}, IMAGES, {"s": np.float32([1, 1, 1.5, 0.7])}, opset=10),
]  # fmt: skip

_AFFINE = {"s": "float[18]", "b": "float[18]"}
NORMS = [
    Case("instance and group norm", each("InstanceNormalization|GroupNormalization<num_groups=3>", "x, s, b"), {"x": "float[n,18,h,w]"}, IMAGES, _AFFINE),
    Case("norms with adjacent channels", ADJACENT + each("InstanceNormalization|GroupNormalization<num_groups=2>", "c, s, b"), {"x": "float[n,3,w]"}, {"n": [1, 2, 1], "w": [5, 33, 1001]}, _AFFINE | {"mix": "float[18,3,1]"}),
    Case("group norm as PyTorch exports it", ADJACENT + "g = Reshape(c, to); i = InstanceNormalization(g, s, b); back = Shape(c); y = Reshape(i, back)", {"x": "float[n,3,h,w]"}, IMAGES | {"n": [1, 3, 2, 1]}, {"mix": "float[20,3,1,1]", "to": [0, 4, -1], "s": "float[4]", "b": "float[4]"}),
    Case("root mean square norm", each("RMSNormalization|RMSNormalization<axis=1>", "x, s"), {"x": "float[m,3,37]"}, ROWS, {"s": "float[37]"}, opset=23),
    Case("unit length", each("LpNormalization|LpNormalization<p=1, axis=0>"), {"x": "float[m,n]"}, GRID),
    Case("local response", each("LRN<size=5, alpha=0.3>|LRN<size=3, beta=0.4, bias=2.0>"), {"x": "float[n,7,h,w]"}, IMAGES),
    Case("logarithms of sums", "p = Abs(x); y = ReduceLogSum(p, a); z = ReduceLogSumExp<keepdims=0>(x, a)", {"x": "float[m,n]"}, FILLED, {"a": [1]}),
]  # fmt: skip


def starts(feeds):
    feeds["i"] = feeds["i"] % 5


_REDUCTIONS = ("none", "add", "mul", "max")
PLACING = [
    *(Case(f"where the extreme is in {type_}", each("ArgMax<axis=1>|ArgMin<keepdims=0>|ArgMax<axis=1, select_last_index=1>"), {"x": f"{type_}[m,n]"}, FILLED) for type_ in ("float", "int32")),
    *(Case(f"top k of {type_}", "y, i = TopK(x, k); z, j = TopK<axis=0, largest=0>(x, one)", {"x": f"{type_}[m,n]"}, FILLED, {"k": [5], "one": [1]}) for type_ in ("float", "int64")),
    *(Case(f"many of the top of {type_}", "y, i = TopK(x, k); z, j = TopK<largest=0>(x, k)", {"x": f"{type_}[m,n]"}, {"m": [2, 0, 1], "n": [11, 12, 1301]}, {"k": [11]}) for type_ in ("float", "double", "int32")),
    Case("running totals", "y = CumSum(x, one); z = CumSum<exclusive=1, reverse=1>(x, zero); w = CumSum<reverse=1>(x, one)", {"x": "float[m,n]"}, GRID, {"zero": 0, "one": 1}),
    Case("running totals of integers", "y = CumSum<exclusive=1>(x, one)", {"x": "int64[2,m,n]"}, GRID, {"one": 1}),
    Case("scatter elements", each("|".join(f'ScatterElements<axis=1, reduction="{name}">' for name in _REDUCTIONS), "x, i, u"), {"x": "int32[2,6,n]", "i": "int64[2,m,n]", "u": "int32[2,m,n]"}, GRID, adjust=inside("i", "x", 1)),
    Case("scatter rows", each("|".join(f'ScatterND<reduction="{name}">' for name in _REDUCTIONS[:2]), "x, i, u"), {"x": "float[5,5,n]", "i": "int64[m,2]", "u": "float[m,n]"}, GRID, adjust=inside("i", "x", 0)),
    Case("scatter into a cache", each('TensorScatter|TensorScatter<mode="circular">', "x, u, i"), {"x": "float[m,7,n]", "u": "float[m,3,n]", "i": "int64[m]"}, FILLED, opset=24, adjust=starts),
    Case("tile", "y = Tile(x, r)", {"x": "float[m,2,n]"}, GRID, {"r": [2, 1, 3]}),
    Case("triangles", "y = Trilu(x); z = Trilu<upper=0>(x, k)", {"x": "float[2,m,n]", "k": "int64"}, GRID),
    Case("one hot", each("OneHot|OneHot<axis=0>", "i, d, v"), {"i": "int64[m,n]"}, FILLED, {"d": 7, "v": np.float32([2, 5])}),
    Case("blocks", 'y = DepthToSpace<blocksize=2, mode="CRD">(x); d = DepthToSpace<blocksize=2>(x); e = Neg(d); z = SpaceToDepth<blocksize=2>(e)', {"x": "float[n,12,h,w]"}, IMAGES),
]  # fmt: skip


def scattered_boxes(feeds):
    """Whole numbers, so that scores are equal and overlaps are exactly at the threshold."""
    feeds["boxes"] = np.round(feeds["boxes"] * 3)
    feeds["scores"] = np.round(feeds["scores"] * 4) / 4


def centred_boxes(feeds):
    feeds["boxes"][..., 2:] = np.abs(feeds["boxes"][..., 2:])
    feeds["most"], feeds["least"] = np.abs(feeds["most"]) * 3, -np.abs(feeds["least"])


def regions(feeds):
    corners = np.sort(feeds["corners"].reshape(-1, 2, 2), 1).reshape(-1, 4)
    feeds["corners"], feeds["images"] = corners * 9 + 4, feeds["images"] % len(feeds["x"])


def mostly_zero(feeds):
    for array in feeds.values():
        array[np.arange(array.size).reshape(array.shape) % 1500 > 700] = 0


_BOXES, _DETECTED = {"boxes": "float[b,n,4]", "scores": "float[b,c,n]"}, {"b": [1, 2, 0, 1, 1], "c": [1, 3, 2, 2, 1], "n": [1, 37, 5, 0, 301]}  # fmt: skip
DETECTION = [
    Case("suppression", "y = NonMaxSuppression(boxes, scores, most, overlap)", _BOXES, _DETECTED, {"most": [2**63 - 1], "overlap": 0.25}, adjust=scattered_boxes),
    Case("suppression within limits that a request gives", "y = NonMaxSuppression<center_point_box=1>(boxes, scores, most, overlap, least)", _BOXES | {"most": "int64[1]", "least": "float[1]"}, _DETECTED, {"overlap": 0.1}, adjust=centred_boxes),
    Case("suppression of all but one box, or of all", "y = NonMaxSuppression(boxes, scores, one); z = NonMaxSuppression(boxes, scores)", _BOXES, _DETECTED, {"one": [1]}),
    Case("elements that are not zero", "y = NonZero(x); z = NonZero(p); again = NonZero(p)", {"x": "float[m,3,n]", "p": "bool[k]"}, {"m": [0, 1, 2, 5], "n": [4, 1, 17, 133], "k": [0, 1, 512, 2001]}, adjust=mostly_zero),
    *(
        Case(f"regions of {channels} channels, {attributes}", f"y = RoiAlign<output_height=3, output_width=2, {attributes}>(x, corners, images)", {"x": f"float[n,{channels},h,w]", "corners": "float[r,4]", "images": "int64[r]"}, IMAGES | {"n": [1, 1, 2, 1], "r": [1, 0, 9, 5]}, adjust=regions)
        for channels, attributes in ((37, "sampling_ratio=2, spatial_scale=0.5"), (1, "spatial_scale=3.0"), (6, 'mode="max", spatial_scale=2.0'), (9, 'coordinate_transformation_mode="output_half_pixel"'))
    ),
]  # fmt: skip


def einsum(equation, *shapes, type_="float"):
    inputs = {name: f"{type_}[{shape}]" for name, shape in zip("abc", shapes, strict=False)}
    return Case(f"einsum {equation}", f'y = Einsum<equation="{equation}">({", ".join(inputs)})', inputs, FILLED)


CONTRACTIONS = [
    einsum("bqhd,bkhd->bhqk", "2,m,3,8", "2,n,3,8"),
    einsum("...ij,jkl->...lik", "2,m,n", "n,3,4"),
    einsum("ij,jk,kl", "m,n", "n,5", "5,2"),
    einsum("iij,k->ji", "m,m,n", "3"),
    einsum("ij,kj->ik", "m,n", "4,n", type_="int64"),
    Case("short-time Fourier transform", "y = STFT(x, step, window)", {"x": "float[2,n,1]"}, {"n": [20, 24, 1003]}, {"step": 5, "window": "float[20]"}),
    Case("transform of a signal without its last axis", "y = STFT(x, step, , length)", {"x": "float[1,n]"}, {"n": [50, 333]}, {"step": 7, "length": 50}),
    Case("transform of a complex signal", "y = STFT<onesided=0>(x, step, , length)", {"x": "float[1,n,2]"}, {"n": [8, 77]}, {"step": 3, "length": 8}),
]  # fmt: skip


def lengths(feeds):
    feeds["l"] = feeds["l"] % (len(feeds["x"]) + 1)


def recurrent(name, operator, attributes, rest="b", hidden=19, **options):
    gates, sides = {"RNN": 1, "GRU": 3, "LSTM": 4}[operator] * hidden, 1 + ("bidirectional" in attributes)
    random = np.random.default_rng(2)
    shapes = {"w": (sides, gates, 7), "r": (sides, gates, hidden), "b": (sides, 2 * gates), "p": (sides, 3 * hidden)}
    used = ["x", "w", "r", *rest.split(", ")]
    weights = {name: random.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items() if name in used}
    types = {"x": "float[t,n,7]", "l": "int32[n]", "h": f"float[{sides},n,{hidden}]", "c": f"float[{sides},n,{hidden}]"}
    body = (
        f"y, last{', cell' * (operator == 'LSTM')} = {operator}<hidden_size={hidden}, {attributes}>({', '.join(used)})"
    )
    inputs = {name: type_ for name, type_ in types.items() if name in used}
    return Case(f"{operator}, {name}", body, inputs, {"t": [1, 5, 40, 3], "n": [1, 7, 2, 53]}, weights, **options)


RECURRENT = [
    recurrent("both ways", "LSTM", 'direction="bidirectional"', "b, , h, c", hidden=32),
    recurrent("with lengths and peepholes", "LSTM", 'direction="bidirectional", clip=0.9', "b, l, h, c, p", adjust=lengths),
    recurrent("coupled", "LSTM", 'input_forget=1, activations=["HardSigmoid","Relu","Softsign"], activation_alpha=[0.3], activation_beta=[0.4]', hidden=3),
    recurrent("backwards", "GRU", 'direction="reverse"', "b, l, h", adjust=lengths),
    recurrent("as PyTorch has it", "GRU", "linear_before_reset=1"),
    Case("LSTM by weights that a request gives", "y = LSTM<hidden_size=5>(x, w, r)", {"x": "float[3,n,2]", "w": "float[1,20,2]", "r": "float[1,20,5]"}, {"n": [1, 3]}),
    recurrent("with two activations", "RNN", 'direction="bidirectional", activations=["Tanh","Relu"]', ", , h"),
]  # fmt: skip

QUANTISING = [
    Case("quantise", "y = QuantizeLinear(x, s, z); v = QuantizeLinear(x, s)", {"x": "float[n]"}, LINE, {"s": 0.01, "z": np.int8(-3)}),
    Case("quantise by axis", "q = QuantizeLinear(x, s, z); y = DequantizeLinear(q, s, z)", {"x": "float[n,3,h,w]"}, IMAGES, {"s": np.float32([0.1, 0.02, 1]), "z": np.uint8([0, 128, 7])}),
    Case("dequantise in blocks", "y = DequantizeLinear<block_size=8>(x, s, z)", {"x": "int8[m,37]", "s": "float[m,5]", "z": "int8[m,5]"}, {"m": [1, 6]}),
    Case("quantise dynamically", "y, scale, zero = DynamicQuantizeLinear(x)", {"x": "float[m,n]"}, GRID),
]  # fmt: skip

LAYERS = WINDOWS + RESAMPLING + NORMS + PLACING + DETECTION + CONTRACTIONS + RECURRENT + QUANTISING
