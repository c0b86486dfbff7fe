"""Small networks with named layers."""

import numpy as np

from tests.runtime.harness import build, random_feeds

IMAGE = {"image": "float[n,3,h,w]"}


def _weights(**shapes):
    random = np.random.default_rng(5)
    return {name: (random.standard_normal(shape) * 0.3).astype(np.float32) for name, shape in shapes.items()}


WEIGHTS = _weights(stem_w=(10, 3, 3, 3), stem_b=(10,), block_w=(10, 10, 1, 1), head_w=(4, 10), head_b=(4,))


def classifier():
    """`left` and `right` share a weight, and nothing consumes `spare`."""
    return build(
        """[stem] s = Conv<pads=[1,1,1,1]>(image, stem_w, stem_b); [relu] r = Relu(s)
        [left] a = Conv(r, block_w); [right] b = Conv(s, block_w); [gate] g = Sigmoid(b); [join] j = Mul(a, g)
        [skip] k = Add(j, r); [pool] p = GlobalAveragePool(k); [flatten] f = Flatten(p)
        [head] logits = Gemm<transB=1>(f, head_w, head_b); [softmax] y = Softmax(logits); [spare] u = Neg(head_b)""",
        IMAGE,
        WEIGHTS,
        outputs=["y"],
    )


def image(seed=0, n=2, h=6, w=5):
    return random_feeds(IMAGE, {"n": n, "h": h, "w": w}, seed)["image"]


def accumulator():
    """Two states: a running sum, and a running product."""
    body = "[add] sum_out = Add(sum_in, x); [multiply] product_out = Mul(product_in, x)"
    return build(body, {"x": "float[n]", "sum_in": "float[n]", "product_in": "float[n]"})
