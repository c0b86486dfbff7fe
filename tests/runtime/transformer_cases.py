"""Kernel cases for ONNX Runtime's transformer operators and for weights that stay quantised.

`test_transformers.py` also checks them against ONNX Runtime.
"""

# ruff: noqa: E501

import ml_dtypes
import numpy as np

from tests.runtime.case import Case, inside

_RANDOM = np.random.default_rng(5)
# One row, a few, and enough for the weights to be unpacked.
_ROWS = {"m": [1, 3, 4, 0, 29]}
_TOKENS = {"b": [2, 1, 3], "s": [5, 1, 19], "p": [3, 300, 0], "t": [8, 301, 19]}


def codes(*shape):
    return _RANDOM.integers(0, 256, shape, np.uint8)


def scales(*shape, dtype=np.float32):
    return (_RANDOM.uniform(-1, 1, shape) / 8).astype(dtype)


def n_bits(depth, columns, bits, block, zeros=None, attributes="", type_="float", more=""):
    blocks, dtype = -(-depth // block), np.float16 if type_ == "float16" else np.float32
    weights = {"w": codes(columns, blocks, block * bits // 8), "c": scales(columns, blocks, dtype=dtype)}
    if zeros:
        weights["z"] = codes(columns, -(-blocks * bits // 8)) if zeros == "packed" else scales(columns, blocks) * 99
    body = f"y = com.microsoft.MatMulNBits<K={depth}, N={columns}, bits={bits}, block_size={block}{attributes}>(x, w, c{', z' * bool(zeros)}{more})"
    name = f"{depth} by {columns} weights of {bits} bits in blocks of {block}, {type_}, {zeros or 'no'} zero points{attributes}{more}"
    return Case(name, body, {"x": f"{type_}[m,{depth}]"}, _ROWS, weights)


def _with_groups_and_bias():
    """Beside groups, ONNX Runtime ignores zero points that are packed."""
    case = n_bits(128, 20, 4, 32, "float", more=", g, b")
    case.weights |= {"g": _RANDOM.permutation(np.arange(128, dtype=np.int32) // 32), "b": "float[20]"}
    return case


def in_bytes(*arguments):
    """Its activations lose nothing in eight bits, so every back end must give the exact answer."""

    def adjust(feeds):
        x = np.clip(np.rint(feeds["x"] * 60), -127, 127)
        x[:, ::16] = np.copysign(127, x[:, ::16])
        feeds["x"] = x * 2.0 ** -np.arange(len(x), dtype=np.float32)[:, None].clip(0, 3)

    case = n_bits(*arguments, attributes=", accuracy_level=4")
    case.adjust = adjust
    return case


def _nibbles(dtype, *shape):
    return _RANDOM.integers(ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max + 1, shape).astype(dtype)


WEIGHT_ONLY = [
    n_bits(288, 70, 4, 32),
    n_bits(300, 5, 4, 128, "packed"),
    n_bits(64, 129, 8, 16, "packed"),
    n_bits(80, 17, 4, 16, "float"),
    n_bits(64, 24, 2, 32, "packed"),
    n_bits(96, 40, 4, 32, type_="float16"),
    _with_groups_and_bias(),
    in_bytes(96, 70, 4, 32, None),
    in_bytes(200, 9, 4, 128, "packed"),
    in_bytes(48, 65, 8, 16, "packed"),
    Case("bitsandbytes", "y = com.microsoft.MatMulBnb4<K=96, N=21, block_size=64, quant_type=1>(x, w, c); z = com.microsoft.MatMulBnb4<K=96, N=21, block_size=64, quant_type=0>(x, w, c)", {"x": "float[m,96]"}, _ROWS, {"w": codes(96 * 21 // 2), "c": scales(32)}),
    Case("dequantised blocks of four bits", "d = DequantizeLinear<axis=0, block_size=24>(w, c, z); y = MatMul(x, d)", {"x": "float[m,100]"}, _ROWS, {"w": _nibbles(ml_dtypes.int4, 100, 9), "c": scales(5, 9), "z": _nibbles(ml_dtypes.int4, 5, 9)}),
    Case("dequantised columns of eight bits", "d = DequantizeLinear<axis=0>(w, c); y = Gemm<transB=1>(x, d, b)", {"x": "float[m,77]"}, _ROWS, {"w": _nibbles(np.int8, 9, 77), "c": scales(9), "b": "float[9]"}),
    Case("a dequantised embedding that is also the head", "d = DequantizeLinear<axis=1, block_size=16>(w, c); e = Gather(d, i); t = Transpose(d); y = MatMul(e, t)", {"i": "int64[m]"}, _ROWS, {"w": _nibbles(ml_dtypes.uint4, 70, 40), "c": scales(70, 3)}, adjust=inside("i", 70, 0)),
    Case("quantised embeddings", "y = com.microsoft.GatherBlockQuantized<block_size=16>(w, i, c, z); u = com.microsoft.GatherBlockQuantized<block_size=16>(v, i, c)", {"i": "int64[m,2]"}, _ROWS, {"w": codes(70, 24), "c": scales(70, 3), "z": codes(70, 2), "v": _nibbles(ml_dtypes.int4, 70, 41)}, adjust=inside("i", 90, 0)),
]  # fmt: skip


def _masks(feeds):
    mask, keys = feeds["m"], feeds["x"].shape[1] + (feeds["past"].shape[3] if "past" in feeds else 0)
    feeds["m"] = np.abs(mask) % keys + 1 if mask.ndim == 1 else (mask > -4).astype(np.int32)
    if mask.ndim > 1:
        feeds["m"][..., 0] = 1


def grouped(name, attributes, packed=True, rotary=0, is_ragged=False):
    inputs = {"q": "float[b,s,160]"} if packed else {"q": "float[b,s,96]", "k": "float[b,s,32]", "v": "float[b,s,32]"}
    inputs |= {"pk": "float[b,2,p,16]", "pv": "float[b,2,p,16]", "last": "int32[b]", "total": "int32"}
    tables = {"cos": f"float[320,{rotary}]", "sin": f"float[320,{rotary}]"} if rotary else {}
    operands = ", ".join(["q, , " if packed else "q, k, v", "pk, pv, last, total", *tables])

    def adjust(feeds):
        (batch, count, _), past = feeds["q"].shape, feeds["pk"].shape[2]
        # A cache with room to spare, whose rows are filled to different lengths.
        held = past - 4 - 7 * np.arange(batch) if is_ragged else np.full(batch, past)
        feeds["last"], feeds["total"] = (held + count - 1).astype(np.int32), np.array(held.max() + count, np.int32)

    sizes = {"b": [3, 1], "s": [1, 2], "p": [270, 40]} if is_ragged else {"b": [1, 2, 3], "s": [37, 1, 19], "p": [250, 300, 0]}  # fmt: skip
    body = f"y, nk, nv = com.microsoft.GroupQueryAttention<num_heads=6, kv_num_heads=2{attributes}>({operands})"
    return Case(f"grouped-query attention {name}", body, inputs, sizes, tables, adjust=adjust)


def _ids(feeds):
    feeds.update({name: np.abs(each) % (2 if name != "i" else 9) for name, each in feeds.items()})


_NORM = {"g": "float[24]", "e": "float[24]"}
TRANSFORMERS = [
    Case("fused norms and activations", "h = com.microsoft.BiasGelu(x, e); n, , , t = com.microsoft.SkipLayerNormalization(h, x, g, e, g); f = com.microsoft.FastGelu(n, e); r, , , u = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.01>(f, t, g); q = com.microsoft.QuickGelu(r); y = SimplifiedLayerNormalization(q, g)", {"x": "float[b,s,24]"}, _TOKENS, _NORM),
    Case("fused products", "y = com.microsoft.FusedMatMul<alpha=0.5, transB=1, transBatchA=1, transBatchB=1>(x, x); z = com.microsoft.FusedGemm<activation=\"LeakyRelu\", activation_alpha=0.3, transA=1>(w, w)", {"x": "float[s,b,24]", "w": "float[3,24]"}, _TOKENS),
    Case("embedding with its norm", "y, n, t = com.microsoft.EmbedLayerNormalization(i, k, words, places, kinds, g, e, m)", dict.fromkeys("ikm", "int32[b,s]"), _TOKENS, _NORM | {"words": "float[9,24]", "places": "float[20,24]", "kinds": "float[2,24]"}, adjust=_ids),
    Case("attention with its products, and lengths", "y = com.microsoft.Attention<num_heads=2, qkv_hidden_sizes=[10,10,14], scale=0.02>(x, w, c, m)", {"x": "float[b,s,12]", "m": "int32[b]"}, _TOKENS, {"w": "float[12,34]", "c": "float[34]"}, adjust=_masks),
    Case("attention with its products, and a past", "y, now = com.microsoft.Attention<num_heads=3, unidirectional=1, scale=0.02>(x, w, c, m, past)", {"x": "float[b,s,24]", "m": "int32[b,t]", "past": "float[2,b,3,p,8]"}, _TOKENS, {"w": "float[24,72]", "c": "float[72]"}, adjust=_masks),
    Case("multi-head attention", "y, nk, nv = com.microsoft.MultiHeadAttention<num_heads=3, unidirectional=1>(x, k, v, c, , , pk, pv); z = com.microsoft.MultiHeadAttention<num_heads=3>(x, nk, nv, , m, a); w = Neg(nk); u = Neg(nv)", {**dict.fromkeys("xkv", "float[b,s,24]"), "m": "int32[b,t]", "a": "float[1,3,s,t]", "pk": "float[b,3,p,8]", "pv": "float[b,3,p,8]"}, _TOKENS, {"c": "float[72]"}, adjust=_masks),
    grouped("with rotary angles", ", do_rotary=1", rotary=8),
    grouped("with a window and a cap", ", local_window_size=20, softcap=1.5, scale=0.4", packed=False),
    grouped("in a ragged cache", ", do_rotary=1, rotary_interleaved=1", rotary=8, is_ragged=True),
    Case("rotary embeddings", "y = com.microsoft.RotaryEmbedding(x, i, cos, sin); z = com.microsoft.RotaryEmbedding<num_heads=2, rotary_embedding_dim=8, interleaved=1>(x, first, cos, sin)", {"x": "float[b,s,24]", "i": "int64[b,s]"}, _TOKENS, {"cos": "float[30,4]", "sin": "float[30,4]", "first": [3]}, adjust=_ids),
]  # fmt: skip
