"""The one list of kernel cases. Every back end must compile each of them whole and agree with the reference.

A case is loaded once and run at each of its sizes, which are chosen to leave tails, to be empty, and to cross the
blocks that kernels work in.
"""

# ruff: noqa: E501

import numpy as np

from tests.runtime.case import GRID, IMAGES, LINE, ROWS, Case, each, inside, with_specials
from tests.runtime.layer_cases import LAYERS
from tests.runtime.transformer_cases import TRANSFORMERS, WEIGHT_ONLY


def nonzero_divisor(feeds):
    feeds["b"][feeds["b"] == 0] = 3


def padding_mask(feeds):
    feeds["mask"] = np.where(feeds["mask"] > 0.5, -np.inf, 0).astype(feeds["mask"].dtype)


HEADS = {"b": [1, 2, 0, 1, 1, 1], "s": [1, 7, 3, 0, 5, 400], "t": [1, 19, 3, 4, 0, 300]}

POINTWISE = [
    Case(
        f"functions of {type_}",
        each("Exp|Tanh|Erf|Sigmoid|Log|Sqrt|Sin|Cos|Reciprocal|Floor|Ceil|Round|Sign|Abs|Neg|IsNaN|IsInf"),
        {"x": f"{type_}[n]"},
        {"n": [0, 1, 7, 37]},
        adjust=with_specials,
    )
    for type_ in ("float", "double")
] + [
    Case(
        "activations",
        each('Relu|LeakyRelu<alpha=0.3>|Elu|Selu|HardSigmoid|HardSwish|Softplus|Gelu|Gelu<approximate="tanh">'),
        {"x": "float[n]"},
        LINE,
    ),
    Case("broadcasting", each("Add|Div|Max|Min|Less|Equal|Pow", "a, b"), {"a": "float[m,n]", "b": "float[n]"}, GRID, adjust=with_specials),
    Case("outer sum", "y = Add(a, b)", {"a": "float[m,1]", "b": "float[1,n]"}, GRID),
    Case(
        "broadcasting that is decided by the request",
        "y = Mul(a, b)",
        {"a": "float[i,j]", "b": "float[k,l]"},
        {"i": [1, 3, 3, 0], "j": [20, 1, 20, 1], "k": [3, 1, 3, 1], "l": [1, 20, 20, 5]},
    ),
    Case("scalars", "s = Mul(a, b); y = Clip(s, low, b)", {"a": "float", "b": "float"}, weights={"low": -0.25}),
    Case("a chain that forks and joins", "s = Sigmoid(x); t = Mul(x, s); u = Pow(t, k); y = Sum(u, s, x)", {"x": "float[n]"}, LINE, {"k": 2.0}),
    Case("logic", "c = Xor(a, b); d = Not(c); e = Or(d, a); y = Where(e, x, k)", {"a": "bool[m,n]", "b": "bool[n]", "x": "int32[m,1]"}, GRID, {"k": np.int32(4)}),
    *(
        Case(f"arithmetic in {type_}", each("Add|Sub|Mul|Div|Max|Greater", "a, b"), {"a": f"{type_}[n]", "b": f"{type_}[n]"}, LINE, adjust=nonzero_divisor)
        for type_ in ("int64", "int8", "uint16", "float16", "bfloat16")
    ),
    *(
        Case(f"bits and remainders in {type_}", each('Mod|Mod<fmod=1>|BitwiseAnd|BitwiseOr|BitwiseXor|BitShift<direction="LEFT">|BitShift<direction="RIGHT">', "a, b") + "; z = BitwiseNot(a)", {"a": f"{type_}[n]", "b": f"{type_}[n]"}, {"n": [0, 7, 999]}, opset=28, adjust=nonzero_divisor)
        for type_ in ("int64", "int8", "uint16")
    ),
    Case("remainders of floats", each("Mod|Mod<fmod=1>", "a, b"), {"a": "float[n]", "b": "float[n]"}, {"n": [1, 37]}, opset=28, adjust=with_specials),
    Case("composed functions", each("Tan|Sinh|Cosh|Asin|Acos|Atan|Asinh|Acosh|Atanh|Expm1|Log1p"), {"x": "float[n]"}, {"n": [1, 37]}, opset=29, adjust=with_specials),
    Case("casts from float", each("|".join(f"Cast<to={to}>" for to in (3, 6, 7, 9, 10, 11, 16))), {"x": "float[n]"}, LINE),
    Case("casts from int", each("|".join(f"Cast<to={to}>" for to in (1, 2, 5, 9, 13, 16))), {"x": "int32[n]"}, LINE),
    Case("a cast rounds inside a chain", "h = Cast<to=16>(x); f = Cast<to=1>(h); y = Sub(f, x)", {"x": "float[n]"}, LINE),
    Case("batch norm", "y = BatchNormalization(x, s, b, m, v)", {"x": "float[n,3,h,w]"}, IMAGES, {"s": "float[3]", "b": "float[3]", "m": "float[3]", "v": np.float32([1, 2, 3])}),
]  # fmt: skip

MOVEMENT = [
    Case("identity, twice", "y = Identity(x); z = Identity(x)", {"x": "float16[m,n]"}, GRID, adjust=with_specials),
    Case("transpose", "y = Transpose<perm=[0,2,3,1]>(x); z = Transpose(x)", {"x": "float[n,3,h,w]"}, IMAGES),
    Case("reshaping a transpose", "t = Transpose(x); r = Reshape(t, s); y = Neg(r)", {"x": "int64[m,n]"}, GRID, {"s": [-1]}),
    Case("slices", "y = Slice(x, a, b, c, d)", {"x": "float[m,n]"}, GRID, {"a": [1, -2], "b": [99, -999], "c": [0, 1], "d": [2, -3]}),
    Case("split", "a, b, c = Split<axis=1, num_outputs=3>(x); y = Mul(a, b)", {"x": "float[m,20]"}, ROWS),
    Case("concat", "y = Concat<axis=1>(a, b, a); z = Concat<axis=0>(b, k)", {"a": "float[m,n]", "b": "float[m,3]"}, GRID, {"k": "float[2,3]"}),
    Case("expand", "s = Shape(x); e = Expand(k, s); f = ConstantOfShape(s); y = Add(e, f)", {"x": "float[m,n]"}, GRID, {"k": "float[1]"}),
    Case("range", "n = Size(x); r = Range(one, n, two); y = Mul(r, n)", {"x": "float[m,n]"}, GRID, {"one": 1, "two": 2}),
    Case("gather rows", "y = Gather(table, i)", {"i": "int64[m,n]"}, GRID, {"table": "float[7,19]"}, adjust=inside("i", 7, 0)),
    Case("gather columns", "y = Gather<axis=1>(x, i)", {"x": "float[m,6]", "i": "int32[n]"}, GRID, adjust=inside("i", "x", 1)),
    Case("gather elements", "y = GatherElements<axis=1>(x, i)", {"x": "int8[m,6]", "i": "int64[m,n]"}, GRID, adjust=inside("i", "x", 1)),
    Case("gather by pairs", "y = GatherND(x, i)", {"x": "float[5,5,n]", "i": "int64[m,2]"}, GRID, adjust=inside("i", "x", 0)),
    Case(
        "pads",
        each('Pad|Pad<mode="edge">|Pad<mode="reflect">|Pad<mode="wrap">', "x, p") + "; z = Pad(x, q, v)",
        {"x": "float[n,2,h,w]"},
        IMAGES,
        {"p": [0, 0, 2, 3, 0, 0, 1, 5], "q": [0, 1, -2, 3, 0, 0, 1, -1], "v": 1.5},
    ),
]  # fmt: skip

REDUCTIONS = [
    *(
        Case(f"reductions over {axes}", each("ReduceSum|ReduceMean|ReduceMax<keepdims=0>|ReduceMin|ReduceL2", "x, a"), {"x": "float[m,3,n]"}, GRID, {"a": axes})
        for axes in ([2], [0], [0, 2], [0, 1, 2])
    ),
    Case("reductions pass on NaN", each("ReduceMax|ReduceMin|ReduceL1", "x, a"), {"x": "float[m,n]"}, GRID, {"a": [1]}, adjust=with_specials),
    Case("reductions of integers", each("ReduceSum|ReduceProd|ReduceMax|ReduceSumSquare", "x, a"), {"x": "int32[m,n]"}, GRID, {"a": [1]}),
    Case("global pools", each("GlobalAveragePool|GlobalMaxPool"), {"x": "float[n,5,h,w]"}, IMAGES),
    Case("softmax", each("Softmax|Softmax<axis=0>|LogSoftmax"), {"x": "float[m,n]"}, GRID),
    Case("softmax of old", each("Softmax<axis=1>"), {"x": "float[n,3,h,w]"}, IMAGES, opset=11),
    Case("softmax over channels", each("Softmax<axis=1>"), {"x": "float16[n,3,h,w]"}, IMAGES),
    Case("layer norm", "y, mean, inverse = LayerNormalization(x, s, b)", {"x": "float[m,37]"}, ROWS, {"s": "float[37]", "b": "float[37]"}),
    Case("layer norm of a transpose", "t = Transpose(x); l = LayerNormalization(t, s); y = Add(l, t)", {"x": "float[24,m]"}, ROWS, {"s": "float[24]"}),
]  # fmt: skip

PRODUCTS = [
    *(
        Case(f"product by weights of {k} x {n}", "p = MatMul(x, w); q = Add(p, b); y = Relu(q)", {"x": f"float[m,{k}]"}, ROWS, {"w": f"float[{k},{n}]", "b": f"float[{n}]"})
        for k, n in ((1, 1), (7, 5), (33, 64), (130, 150), (1601, 70), (0, 9))
    ),
    *(
        Case(f"product in {type_}", "y = MatMul(x, w)", {"x": f"{type_}[2,m,40]"}, ROWS, {"w": f"{type_}[40,50]"})
        for type_ in ("double", "float16", "bfloat16")
    ),
    Case("product of two inputs", "y = MatMul(a, b)", {"a": "float[m,k]", "b": "float[k,n]"}, GRID | {"k": [2, 2, 0, 9, 800, 65]}),
    Case("batches of products", "y = MatMul(a, b)", {"a": "float[2,1,m,9]", "b": "float[3,9,n]"}, GRID),
    Case("batches of weights", "y = MatMul(x, w); z = MatMul(v, x)", {"x": "float[3,m,9]"}, {"m": [4]}, {"w": "float[3,9,21]", "v": "float[5,4]"}),
    Case("products with vectors", "y = MatMul(x, v); t = Transpose(x); z = MatMul(v, t); d = MatMul(v, v)", {"x": "float[m,n]", "v": "float[n]"}, GRID),
    Case("gemm", "y = Gemm<alpha=0.5, beta=2.0, transA=1, transB=1>(a, w, c)", {"a": "float[11,m]", "c": "float[m,1]"}, ROWS, {"w": "float[23,11]"}),
    Case("product with a residual", "p = MatMul(x, w); g = Gelu(p); y = Add(g, x)", {"x": "float[m,48]"}, ROWS, {"w": "float[48,48]"}),
    Case("product beside a gather", "p = MatMul(x, w); g = Gather(w, i); y = Add(p, g)", {"x": "float[m,8]", "i": "int64[m]"}, ROWS, {"w": "float[8,20]"}, adjust=inside("i", 8, 0)),
]  # fmt: skip


def convolution(name, attributes, channels, weights, shape="h,w", sizes=IMAGES, type_="float"):
    body = f"c = Conv{f'<{attributes}>' if attributes else ''}(x, k, b); y = Relu(c)"
    tensors = {"k": f"{type_}[{weights}]", "b": f"{type_}[{weights.split(',')[0]}]"}
    return Case(f"convolution, {name}", body, {"x": f"{type_}[n,{channels},{shape}]"}, sizes, tensors)


WINDOWS = [
    convolution("pointwise", "", 20, "70,20,1,1"),
    convolution("pointwise with a stride", "strides=[2,2]", 17, "9,17,1,1"),
    convolution("padded", "pads=[1,1,1,1]", 19, "33,19,3,3"),
    convolution("padded, in half precision", "pads=[1,1,1,1]", 16, "24,16,3,3", type_="float16"),
    convolution("deep", "pads=[1,0,0,1]", 200, "18,200,3,3"),
    convolution("of few channels", "pads=[3,3,3,3], strides=[2,2]", 3, "16,3,7,7"),
    convolution("in patches", "strides=[3,3]", 3, "10,3,3,3"),
    convolution("dilated", 'dilations=[2,3], auto_pad="SAME_LOWER", strides=[2,1]', 5, "6,5,2,3"),
    convolution("in groups", "group=3, pads=[1,1,1,1]", 12, "15,4,3,3"),
    convolution("depthwise", "group=21, pads=[1,1,1,1], strides=[2,1]", 21, "21,1,3,3"),
    convolution("depthwise and wide", "group=8, pads=[3,3,3,3]", 8, "8,1,7,7"),
    convolution("depthwise with a multiplier", "group=3", 3, "6,1,2,2"),
    convolution("in one dimension", "pads=[2,2], dilations=[2]", 18, "7,18,3", "w"),
    convolution("in three dimensions", "pads=[1,1,1,1,1,1]", 2, "5,2,3,3,3", "3,h,w"),
    Case("convolution by an input", "y = Conv<pads=[1,1,1,1]>(x, k)", {"x": "float[n,17,h,w]", "k": "float[20,17,3,3]"}, IMAGES),
    Case(
        "residual block",
        "a = Conv(x, k); b = Relu(a); c = Conv<pads=[1,1,1,1]>(b, l); d = Add(c, a); p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(d); y = GlobalAveragePool(p)",
        {"x": "float[n,4,h,w]"},
        IMAGES,
        {"k": "float[32,4,1,1]", "l": "float[32,32,3,3]"},
    ),
    Case(
        "pools",
        each(
            "MaxPool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1>|MaxPool<kernel_shape=[6,6], pads=[1,2,3,0]>"
            "|AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>|AveragePool<kernel_shape=[2,2], strides=[2,2]>"
            "|AveragePool<kernel_shape=[3,2], pads=[1,0,1,1], strides=[2,3], dilations=[2,1], ceil_mode=1, count_include_pad=1>"
        ),
        {"x": "float[n,3,h,w]"},
        IMAGES,
    ),
]  # fmt: skip

_SCORES = "kt = Transpose<perm=[0,1,3,2]>(k); p = MatMul(q, kt); s = Mul(p, scale)"


def attention(name, body, depth, channels, type_="float", mask=None, **options):
    inputs = {"q": f"{type_}[b,2,s,{depth}]", "k": f"{type_}[b,2,t,{depth}]", "v": f"{type_}[b,2,t,{channels}]"}
    scale = np.array(0.25, "float32" if type_ == "float" else type_)
    weights = {"scale": scale} | ({"zero": scale * 0} if "zero" in body else {})
    return Case(
        f"attention, {name}", f"{_SCORES}; {body}", inputs | ({"mask": mask} if mask else {}), HEADS, weights, **options
    )


ATTENTION = [
    attention("plain", "w = Softmax(s); y = MatMul(w, v)", 32, 32),
    attention("in half precision", "w = Softmax(s); y = MatMul(w, v)", 16, 16, "float16"),
    attention("of odd sizes", "m = Add(s, mask); w = Softmax(m); y = MatMul(w, v)", 21, 75, mask="float[b,1,s,t]"),
    attention("padded", "m = Add(s, mask); w = Softmax(m); y = MatMul(w, v)", 8, 3, mask="float[b,1,1,t]", adjust=padding_mask),
    attention(
        "with rows masked whole",
        "m = Add(s, mask); w = Softmax(m); bad = IsNaN(w); z = Where(bad, zero, w); y = MatMul(z, v)",
        64,
        64,
        mask="float[s,1]",
        adjust=padding_mask,
    ),
]  # fmt: skip

CASES = POINTWISE + MOVEMENT + REDUCTIONS + PRODUCTS + WINDOWS + ATTENTION + LAYERS + TRANSFORMERS + WEIGHT_ONLY
