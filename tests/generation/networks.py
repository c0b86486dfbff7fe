"""Small seeded decoders, in the spellings that exporters use, and greedy decoding with ONNX Runtime."""

import threading

import numpy as np

from inferloom.generation import Generator, Limits, Stream, find_decoder
from inferloom.runtime import Engine, Options
from inferloom.runtime.plan import unreported
from tests.runtime.harness import build
from tests.runtime.oracle import onnx_runtime

VOCABULARY, _WIDTH, _LAYERS = 300, 64, 2

_GROUPED = """a{n}, present_{n}_key, present_{n}_value = com.microsoft.GroupQueryAttention
    <num_heads=4, kv_num_heads=2, do_rotary=1>(q{n}, k{n}, v{n}, past_{n}_key, past_{n}_value, last, total, cos, sin)"""
_LENGTHS = """sum = ReduceSum<keepdims=0>(attention_mask, one); less = Sub(sum, one); last = Cast<to=6>(less)
    length = Shape<start=1>(attention_mask); total = Cast<to=6>(length); x0 = Gather(words, input_ids)"""
_HEADS = "{x}r = Reshape({x}, by_head); {x}h = Transpose<perm=[0,2,1,3]>({x}r)"
_REPEATED = """{present} = Concat<axis=2>({past}, {x}h); {x}u = Unsqueeze({present}, two); {x}e = Expand({x}u, twice)
    {x}all = Reshape({x}e, four_heads)"""
_SPELT_OUT = """t{n} = Transpose<perm=[0,1,3,2]>(k{n}all); s{n} = MatMul(q{n}h, t{n})
    {softmax}; o{n} = MatMul(p{n}, v{n}all); j{n} = Transpose<perm=[0,2,1,3]>(o{n})
    a{n} = Reshape(j{n}, joined)"""
_SOFTMAXES = {
    "plain": "m{n} = Add(s{n}, mask); p{n} = Softmax(m{n})",
    "unfused": "m{n} = Add(s{n}, mask); w{n} = Softmax(m{n}); p{n} = Mul(w{n}, w{n})",
    "eager": """e{n} = Div(s{n}, cap); h{n} = Tanh(e{n}); c{n} = Mul(h{n}, cap); far{n} = Cast<to=1>(keys)
        b{n} = Sin(far{n}); l{n} = Add(c{n}, b{n}); m{n} = Where(seen, l{n}, lowest); f{n} = Cast<to=1>(m{n})
        w{n} = Softmax(f{n}); p{n} = Cast<to=1>(w{n})""",
}
_MASK = """length = Shape<start=1>(attention_mask); end = Squeeze(length); keys = Range(zero, end, step)
    places = Unsqueeze(position_ids, outer); seen = LessOrEqual({keys}, places); mask = Where(seen, nothing, lowest)
    word = Gather(words, input_ids); place = Gather(positions, position_ids); x0 = Add(word, place)"""


def decoder(spelling):
    """`grouped` is the genai builder's spelling, and `spelt out` optimum's.

    The others are `spelt out` with something that matters to generation: `quantised` scales all new tokens together,
    `unfused` changes the softmax's result, `eager` caps, biases and selects scores, and `bidirectional` lets tokens
    see those after them.
    """
    random = np.random.default_rng(0)

    def drawn(*shape, spread=0.3):
        return random.normal(0, spread, shape).astype(np.float32)

    is_grouped = spelling == "grouped"
    inputs = {"input_ids": "int64[b,s]", "attention_mask": "int64[b,t]"}
    weights = {
        "words": drawn(VOCABULARY, _WIDTH, spread=1),
        "head": drawn(_WIDTH, VOCABULARY),
        "g": np.ones(_WIDTH, "f"),
    }
    if is_grouped:
        angles = np.arange(1024)[:, None] * 0.5 ** np.arange(8)
        lines = [_LENGTHS]
        weights |= {"one": [1], "cos": np.cos(angles).astype("f"), "sin": np.sin(angles).astype("f")}
    else:
        lines = [_MASK.format(keys="zero" if spelling == "bidirectional" else "keys")]
        inputs["position_ids"] = "int64[b,s]"
        weights |= {"positions": drawn(1024, _WIDTH), "zero": 0, "step": 1, "outer": [1, 3], "two": [2]}
        weights |= {"nothing": 0.0, "lowest": -3e38, "twice": [1, 1, 2, 1, 1], "four_heads": [0, 4, -1, 16]}
        weights |= {"by_head": [0, 0, -1, 16], "joined": [0, 0, _WIDTH], "cap": 5.0}
    presents = []
    for n in range(_LAYERS):
        lines.append(f"n{n} = LayerNormalization(x{n}, g)")
        if spelling == "quantised":
            lines.append(f"i{n}, c{n}, z{n} = DynamicQuantizeLinear(n{n}); r{n} = DequantizeLinear(i{n}, c{n}, z{n})")
        else:
            lines.append(f"r{n} = Identity(n{n})")
        for part, width in (("q", _WIDTH), ("k", 32), ("v", 32)):
            lines.append(f"{part}{n} = MatMul(r{n}, to_{part}{n})")
            lines += [] if is_grouped else [_HEADS.format(x=f"{part}{n}")]
            weights[f"to_{part}{n}"] = drawn(_WIDTH, width, spread=0.12)
        for part in ("key", "value"):
            inputs[f"past_{n}_{part}"] = "float[b,2,p,16]"
            presents.append(f"present_{n}_{part}")
            lines += (
                []
                if is_grouped
                else [_REPEATED.format(x=f"{part[0]}{n}", past=f"past_{n}_{part}", present=presents[-1])]
            )
        if is_grouped:
            lines.append(_GROUPED.format(n=n))
        else:
            softmax = _SOFTMAXES.get(spelling, _SOFTMAXES["plain"]).format(n=n)
            lines.append(_SPELT_OUT.format(n=n, softmax=softmax))
        lines.append(f"d{n} = MatMul(a{n}, down{n}); x{n + 1} = Add(x{n}, d{n})")
        weights[f"down{n}"] = drawn(_WIDTH, _WIDTH)
    lines.append(f"logits = MatMul(x{_LAYERS}, head)")
    return build("\n".join(lines), inputs, weights, outputs=["logits", *presents])


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, length).tolist()


def greedy_by_onnx_runtime(model, tokens, count):
    """The logits of each token."""
    run, names, rows = onnx_runtime(model), [each.name for each in model.graph.input], []
    past, held = {name: np.zeros((1, 2, 0, 16), np.float32) for name in names if name.startswith("past")}, 0
    for _ in range(count):
        places = np.arange(held, held := held + len(tokens))[None]
        feeds = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, held), np.int64),
            "position_ids": places,
        }
        answer = run({name: (feeds | past)[name] for name in names})
        past = {name: answer[name.replace("past", "present")] for name in past}
        rows.append(answer["logits"][0, -1])
        tokens = [rows[-1].argmax()]
    return np.array(rows)


class Greedy:
    def __init__(self, count):
        self.count, self.rows, self.errors, self.ended = count, [], [], threading.Event()

    def choose(self, logits):
        self.rows.append(logits.copy())
        return int(logits.argmax()) if len(self.rows) < self.count else None

    def end(self, error):
        self.errors.append(error)
        self.ended.set()


def load_decoder(model, options=None):
    return find_decoder(Engine(model, options or Options(backends=("cpu", "reference"))), unreported)


def generate(generator, prompts, count):
    """For each prompt, the logits of each token."""
    generator = generator if isinstance(generator, Generator) else Generator(generator, Limits())
    readers = [Greedy(count) for _ in prompts]
    for tokens, reader in zip(prompts, readers, strict=True):
        generator.submit(Stream(tokens, reader))
    for reader in readers:
        assert reader.ended.wait(120) and reader.errors == [None]
    return [np.array(reader.rows) for reader in readers]
