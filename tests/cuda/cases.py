"""Cases for paths that only this back end has: whole vectors, teams of threads, and the limits of its fused kernels."""

# ruff: noqa: E501

from tests.runtime.kernel_cases import IMAGES, ROWS, Case, attention, convolution, inside

_SHORT = {"b": [1, 2], "s": [3, 21], "t": [5, 40]}

OWN_CASES = [
    Case("layer norm in vectors", "l = LayerNormalization(x, s, b); y = MatMul(l, w)", {"x": "float[m,264]"}, ROWS, {"s": "float[264]", "b": "float[264]", "w": "float[264,8]"}),
    Case("softmax by a whole block", "y = Softmax(x)", {"x": "float[m,5000]"}, {"m": [1, 9]}),
    Case("a team across the positions of each channel", "c = Conv(x, k); y = GlobalAveragePool(c)", {"x": "float[n,2,20,20]"}, {"n": [1, 3]}, {"k": "float[16,2,1,1]"}),
    Case("gather in vectors", "y = Gather(table, i)", {"i": "int64[m]"}, ROWS, {"table": "float16[7,24]"}, adjust=inside("i", 7, 0)),
    Case("a slice that breaks alignment", "s = Slice(x, a, b, c); r = Relu(s); y = MatMul(s, w)", {"x": "float[m,24]"}, ROWS, {"a": [1], "b": [17], "c": [1], "w": "float[16,8]"}),
    Case("an aligned slice of odd depth", "s = Slice(x, a, b, c); y = MatMul(s, w)", {"x": "float[m,24]"}, ROWS, {"a": [8], "b": [19], "c": [1], "w": "float[11,8]"}),
    Case("weights that run backwards", "s = Slice(w, a, b, c, d); y = Add(x, s)", {"x": "float[m,8]"}, ROWS, {"w": "float[16]", "a": [-1], "b": [-99], "c": [0], "d": [-2]}),
    Case("a concat that feeds a product", "r = Relu(x); c = Concat<axis=1>(r, x); y = MatMul(c, w)", {"x": "float[m,16]"}, ROWS, {"w": "float[32,8]"}),
    convolution("in aligned groups", "group=2, pads=[1,1,1,1]", 16, "80,8,3,3", sizes={name: sizes[:3] for name, sizes in IMAGES.items()}),
    convolution("of few channels, with a stride", "strides=[2,2], pads=[3,3,3,3]", 3, "24,3,7,7", sizes={name: sizes[:3] for name, sizes in IMAGES.items()}),
    Case("a convolution of an odd depth whose weights arrive with the request", "y = Conv<pads=[1,1,1,1]>(x, k)", {"x": "float[n,19,5,4]", "k": "float[6,19,3,3]"}, {"n": [1, 3]}),
    Case("a product of many slabs", "y = MatMul(x, w)", {"x": "float[m,712]"}, {"m": [1, 70]}, {"w": "float[712,24]"}),
    Case("integer product", "y = MatMulInteger(x, w, a, b); z = MatMulInteger(x, v, a, c)", {"x": "uint8[m,40]", "a": "uint8", "v": "int8[40,3]", "c": "int8[3]"}, ROWS, {"w": "int8[40,19]", "b": "int8[19]"}),
    Case("integer convolution", "y = ConvInteger<pads=[1,1,1,1], group=2>(x, k, a, b)", {"x": "uint8[n,6,h,w]"}, IMAGES, {"k": "uint8[4,3,3,3]", "a": "uint8", "b": "uint8"}),
    Case("integer products whose right operands arrive with the request", "y = MatMulInteger(x, w, a, b); z = ConvInteger<pads=[1,1]>(x, k, a)", {"x": "int8[n,18,40]", "w": "uint8[n,40,5]", "k": "int8[3,18,3]", "a": "int8", "b": "uint8"}, {"n": [0, 1, 3]}),
    Case("a convolution whose depth is split", "y = Conv<pads=[1,1,1,1]>(x, k)", {"x": "float[n,256,3,4]"}, {"n": [1, 3]}, {"k": "float[24,256,3,3]"}),
    attention("with wide heads", "w = Softmax(s); y = MatMul(w, v)", 128, 128),
    attention("with heads too wide to fuse", "m = Add(s, mask); w = Softmax(m); y = MatMul(w, v)", 16, 136, mask="float[b,1,s,t]"),
]  # fmt: skip

for _case in OWN_CASES[-2:]:
    _case.sizes = _SHORT
