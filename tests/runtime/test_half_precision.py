"""A float16 file whose inner values leave that type's range, as the squares in a norm do."""

# ruff: noqa: E501

import numpy as np
import pytest

from inferloom.backends.cpu.target import host
from tests.runtime.harness import assert_close, build, on_cpu, reference

_CENTRED = "m = ReduceMean<axes={0}>(x); d = Sub(x, m); p = Pow(d, two); v = ReduceMean<axes={0}>(p); w = Add(v, e); s = Sqrt(w); y = Div(d, s)"
_UNCENTRED = "p = Mul(x, x); v = ReduceMean<axes={0}>(p); w = Add(v, e); s = Sqrt(w); r = Div(one, s); y = Mul(x, r)"
RECOGNISED = {
    f"{name} over {axes}": body.format(axes)
    for name, body in (("LayerNormalization", _CENTRED), ("RMSNormalization", _UNCENTRED))
    for axes in ([1], [-1], [0, 2])
}
NORMS = RECOGNISED | {
    "unit length": "p = Pow(x, two); v = ReduceSum(p, channels); w = Max(v, e); s = Sqrt(w); y = Div(x, s)",
    "mean of squares less square of mean": "p = Mul(x, x); q = ReduceMean<axes=[1]>(p); m = ReduceMean<axes=[1]>(x); u = Mul(m, m); v = Sub(q, u); s = Sqrt(v); d = Sub(x, m); y = Div(d, s)",
}
OTHERS = {
    "a product": "p = MatMul(x, big); y = Softmax(p)",
    "movements and sweeps": "b = Mul(x, large); t = Tile(b, twice); c = CumSum(t, last); j = Concat<axis=1>(c, t); m = ReduceMax<axes=[1]>(j); y = Div(m, large)",
}


def check_in_halves(load, body):
    """Against the same network in double precision."""

    def model(name, dtype):
        numbers = {"one": 1, "two": 2, "e": 2**-16, "large": 1024, "big": np.eye(5) * 512}
        weights = {key: np.array(value, dtype) for key, value in numbers.items()}
        weights |= {"channels": [1], "twice": [1, 1, 2, 1], "last": 3}
        return build(body, {"x": f"{name}[n,37,3,5]"}, weights, opset=17)

    x = np.random.default_rng(0).normal(0, 300, (2, 37, 3, 5)).astype(np.float16)
    network, exact = load(model("float16", np.float16)), reference(model("double", np.float64)).run({"x": x})["y"]
    assert_close(network.run({"x": x}), {"y": exact.astype(np.float16)})
    return network


@pytest.mark.parametrize("load", [on_cpu(host()), reference], ids=["cpu", "reference"])
@pytest.mark.parametrize("name", RECOGNISED)
def test_a_spelt_out_norm_is_recognised(load, name):
    assert check_in_halves(load, RECOGNISED[name]).steps[-1].kernel.startswith(name.split()[0])


@pytest.mark.parametrize("name", sorted((NORMS | OTHERS).keys() - RECOGNISED.keys()))
def test_the_cpu_keeps_inner_values_in_float32(name):
    check_in_halves(on_cpu(host()), (NORMS | OTHERS)[name])
