"""Small networks in ONNX's text syntax that between them use every gradient rule.

A case is (body, inputs, constants, operator set). `T` is the floating-point type, and every input is differentiated.
"""

# ruff: noqa: E501

import numpy as np

SIZES = {"n": 2, "m": 3, "one": 1, "single": 1, "h": 7, "w": 6}
MATRIX, IMAGE = {"x": "T[n,m]"}, {"x": "T[n,4,h,w]"}
STILL = {"x": "T[n,4,7,6]"}
UNIT = {"x": "T[n,4,m]", "s": "T[4]", "b": "T[4]"}

CASES = []


def case(body, inputs=MATRIX, opset=21, **constants):
    CASES.append((body, inputs, constants, opset))


# fmt: off
for name in ["Neg", "Abs", "Exp", "Sin", "Cos", "Tan", "Tanh", "Erf", "Sigmoid", "Softplus", "Softsign", "Relu", "LeakyRelu<alpha=0.2>", "Elu<alpha=0.7>", "Selu", "HardSigmoid<alpha=0.9>", "Gelu", "Mish", "Identity", "Dropout", "Floor", "Ceil", "Round", "Sign", "EyeLike", "Trilu<upper=0>"]:
    case(f"y = {name}(x)")
case('y = Gelu<approximate="tanh">(x)')
case("t = Sum(x, x, x); y = HardSwish(t)")
case("y = Swish<alpha=1.5>(x)", opset=24)
for name in ("Log", "Sqrt", "Reciprocal"):
    case(f"p = Exp(x); y = {name}(p)")
case("d = Cast<to=11>(x); y = CastLike(d, x)")
for name in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "Mean", "PRelu"):
    case(f"y = {name}(a, b)", {"a": "T[n,4,m]", "b": "T[4,1]"})
case("y = Mul(a, b)", {"a": "T[one,m]", "b": "T[n,single]"})
case("y = Max(a, b, a)", {"a": "T[n,m]", "b": "T"})
case("p = Exp(a); y = Pow(p, b)", {"a": "T[n,m]", "b": "T[m]"})
case("y = Pow(x, three)", three=np.int64(3))
case("c = Less(a, b); y = Where(c, a, b)", {"a": "T[n,m]", "b": "T[m]"})
case("h = Abs(a); l = Neg(h); y = Clip(x, l, h)", {"x": "T[h,w]", "a": "T"})
case("y = Clip(x, , h)", {"x": "T[h,w]", "h": "T"}, opset=11)

for a, b in [("n,m", "m,4"), ("n,5,m", "m,4"), ("5,m", "n,m,4"), ("n,1,5,m", "3,m,4"), ("m", "n,m,4"), ("n,5,m", "m"), ("m", "m")]:
    case("y = MatMul(a, b)", {"a": f"T[{a}]", "b": f"T[{b}]"})
for flip_a, flip_b in np.ndindex(2, 2):
    case(f"y = Gemm<transA={flip_a}, transB={flip_b}, alpha=0.5, beta=2.0>(a, b, c)", {"a": "T[m,n]" if flip_a else "T[n,m]", "b": "T[4,m]" if flip_b else "T[m,4]", "c": "T[4]"})
case('y = Einsum<equation="...qd,...kd->...qk">(a, b)', {"a": "T[n,4,m]", "b": "T[n,5,m]"})
case('y = Einsum<equation="ijk,k->j">(a, b)', {"a": "T[n,4,m]", "b": "T[m]"})

for name in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"):
    case(f"y = Reduce{name}<keepdims=0>(x, axes)", {"x": "T[n,4,m]"}, axes=[0, -1])
case("p = Exp(x); y = ReduceLogSum(p)")
case("y = ReduceMean<axes=[-1]>(x)", opset=11)
case("y = GlobalAveragePool(x)", IMAGE)
case("y = GlobalMaxPool(x)", IMAGE)
case("y = CumSum<exclusive=1>(x, axis)", axis=np.int64(1))

case("y = Softmax<axis=0>(x)")
case("y = LogSoftmax(x)")
case("y = Softmax<axis=1>(x)", {"x": "T[n,4,m]"}, opset=11)
case("y = LayerNormalization<axis=1>(x, s, b)", {"x": "T[n,4,m]", "s": "T[4,m]", "b": "T[4,m]"})
case("y = RMSNormalization<stash_type=11>(x, s)", {"x": "T[n,4,m]", "s": "T[m]"}, opset=23)
case("y = InstanceNormalization(x, s, b)", UNIT)
case("y = GroupNormalization<num_groups=2, stash_type=11>(x, s, b)", UNIT)
case("v = Exp(l); y = BatchNormalization(x, s, b, u, v)", UNIT | {"u": "T[4]", "l": "T[4]"})
case("y = LpNormalization<p=1>(x)")
case("y = LpNormalization<axis=0>(x)")

case("y = Reshape(x, shape)", IMAGE, shape=[0, -1, 2])
case("u = Unsqueeze(x, axes); s = Squeeze(u, axes); y = Flatten<axis=3>(s)", IMAGE, axes=[1])
case("y = Transpose<perm=[2,0,3,1]>(x)", IMAGE)
case("y = Expand(x, shape)", {"x": "T[n,1]"}, shape=[3, 1, 4])
case("y = Tile(x, repeats)", repeats=[2, 3])
case("y = Slice(x, starts, ends, axes, steps)", IMAGE, starts=[1, -2, 1], ends=[3, 0, 99], axes=[1, 2, 3], steps=[1, -2, 3])
case("a, y, c = Split<axis=2, num_outputs=3>(x)", IMAGE)
case("y = Concat<axis=-1>(a, b, a)", {"a": "T[n,m]", "b": "T[n,w]"})
case('y = DepthToSpace<blocksize=2, mode="CRD">(x)', {"x": "T[n,8,h,w]"})
case("y = DepthToSpace<blocksize=2>(x)", {"x": "T[n,8,h,w]"})
case("y = SpaceToDepth<blocksize=2>(x)", {"x": "T[n,2,4,6]"})
case("y = Gather<axis=2>(x, picks)", IMAGE, picks=[[0, -1], [0, 3]])
case("y = Gather<axis=1>(x, pick)", pick=np.int32(1))
case("y = GatherElements<axis=1>(x, picks)", picks=[[0, 0], [2, -2]])
case("y = GatherND<batch_dims=1>(x, picks)", {"x": "T[2,m,4]"}, picks=[[[1], [1]], [[0], [2]]])
case("y, i = TopK(x, k)", k=[2])
case("y = Pad(x, pads, fill)", MATRIX | {"fill": "T"}, pads=[1, -1, 0, 2])
for mode in ("edge", "reflect", "wrap"):
    case(f'y = Pad<mode="{mode}">(x, pads)', {"x": "T[m,h]"}, pads=[1, 2, 0, 3])
case("y = Resize(x, , scales)", IMAGE, scales=np.float32([1, 1, 2, 1.5]))
case('y = Resize<mode="linear", coordinate_transformation_mode="align_corners", axes=[2,3]>(x, , , size)', IMAGE, size=[4, 9])
case('y = Resize<mode="cubic">(x, , scales)', STILL, scales=np.float32([1, 1, 2, 0.5]))

for image in (IMAGE, STILL):
    for options in ("pads=[1,0,2,1]", "strides=[2,3], pads=[1,1,0,1]", "strides=[2,1], dilations=[1,2]", 'strides=[2,2], auto_pad="SAME_LOWER"', "pads=[4,0,0,3]"):
        case(f"y = Conv<{options}, group=2>(x, k, b)", image | {"k": "T[6,2,3,2]", "b": "T[6]"})
    for options in ("strides=[2,2], pads=[1,1,1,1]", "strides=[2,3], ceil_mode=1", "strides=[1,2], dilations=[2,1], pads=[1,0,1,1]", 'strides=[2,2], auto_pad="SAME_UPPER"'):
        case(f"y = MaxPool<kernel_shape=[3,2], {options}>(x)", image, opset=22)
        case(f"y = AveragePool<kernel_shape=[3,2], {options}>(x)", image)
case("y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x)", IMAGE)
case("y = Conv<strides=[2,2]>(x, k)", STILL | {"k": "T[3,4,1,1]"})
case("y = Conv<group=4, pads=[1,1]>(x, k)", {"x": "T[n,4,h]", "k": "T[4,1,3]"})
case("y = ConvTranspose<strides=[2,3], pads=[1,0,0,1], output_padding=[1,1], group=2>(x, k, b)", IMAGE | {"k": "T[4,3,3,2]", "b": "T[6]"})
case('y = ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(x, k)', STILL | {"k": "T[4,2,3,3]"})

# It has no rule, and is differentiated as the operators that define it.
case("y = Attention<is_causal=1>(q, k, v)", {"q": "T[n,2,m,4]", "k": "T[n,2,m,4]", "v": "T[n,2,m,4]"}, opset=23)
# fmt: on
