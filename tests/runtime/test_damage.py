"""Damaged files, impossible shapes and oversized graphs end in one of our errors and never in a crash."""

import contextlib
import os

import numpy as np
import onnx
import onnx.parser
import pytest

import inferloom
from inferloom.errors import InvalidModelError, ResourceExhaustedError
from inferloom.runtime import Engine, Options
from tests.runtime.harness import assert_close, build, on_cpu, random_array, reference
from tests.runtime.kernel_cases import CASES

# For a longer search than the default.
COUNT = int(os.environ.get("DAMAGE_SEEDS", "150"))
SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 50)) for seed in range(COUNT)]
EXTREMES = [0, 1, -1, 2, 3, -2, 7, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)]


def load(model):
    return on_cpu(None)(model, max_request_bytes=2**26)


def pick(random, options):
    return options[random.integers(len(options))]


def attempt(network, feeds):
    try:
        return network.run(feeds)
    except inferloom.Error:
        return None


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_bytes(seed):
    random = np.random.default_rng(seed)
    case = pick(random, CASES)
    data = bytearray(case.model.SerializeToString())
    for _ in range(random.integers(1, 4)):
        # The structure lies at the two ends, and weights between them.
        data[int(random.integers(-min(len(data), 120), min(len(data), 400)))] = random.integers(256)
    outcome = "refused"
    with contextlib.suppress(inferloom.Error):
        outcome = attempt(
            load(bytes(data[: len(data) if seed % 5 else random.integers(len(data))])), case.requests[-2:][0]
        )
    assert outcome in ("refused", None) or all(isinstance(array, np.ndarray) for array in outcome.values())


@pytest.mark.parametrize("seed", SEEDS)
def test_extreme_numbers_in_a_model(seed):
    random = np.random.default_rng(seed)
    case = pick(
        random, [case for case in CASES if "<" in case.body or any(map(is_integers, case.model.graph.initializer))]
    )
    model = case.model
    numbers = [each for node in model.graph.node for each in node.attribute if each.ints or each.HasField("i")]
    if targets := numbers + [each for each in model.graph.initializer if is_integers(each)]:
        target, extreme = pick(random, targets), pick(random, EXTREMES)
        if isinstance(target, onnx.TensorProto):
            array = onnx.numpy_helper.to_array(target).copy()
            array.flat[random.integers(array.size)] = extreme
            target.CopyFrom(onnx.numpy_helper.from_array(array, target.name))
        elif target.ints:
            target.ints[random.integers(len(target.ints))] = extreme
        else:
            target.i = extreme
    agree_or_refuse(model, case.requests[-2:])


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_shapes_that_need_not_fit(seed):
    random = np.random.default_rng(seed)
    case = pick(random, [case for case in CASES if not case.name.startswith("attention")])
    model = case.model
    for given in model.graph.input:
        for dimension in given.type.tensor_type.shape.dim:
            dimension.Clear()
    requests = [
        {
            name: random_array(
                random, array.dtype, [pick(random, [min(size, 40)] * 3 + [0, 1, 2]) for size in array.shape]
            )
            for name, array in case.requests[-1].items()
        }
        for _ in range(8)
    ]
    agree_or_refuse(model, requests)


def is_integers(tensor):
    return tensor.data_type == onnx.TensorProto.INT64 and 0 not in tensor.dims


def agree_or_refuse(model, requests):
    """Whatever the compiled plan answers, the reference answers too."""
    try:
        network = load(model)
    except inferloom.Error:
        return
    for feeds in requests:
        if (results := attempt(network, feeds)) is not None:
            assert_close(results, reference(model).run(feeds))


def calling(depth, last="y = Relu(x)"):
    """Each function calls the one before it twice."""
    header = '<domain: "own", opset_import: ["": 21, "own": 1]>'
    functions = [f"{header} f0 (x) => (y) {{ {last} }}"]
    functions += [f"{header} f{n + 1} (x) => (y) {{ t = own.f{n}(x) y = own.f{n}(t) }}" for n in range(depth)]
    graph = f'<ir_version: 10, opset_import: ["": 21, "own": 1]> g (float[1] x) => (y) {{ y = own.f{depth}(x) }}'
    return onnx.parser.parse_model("\n".join([graph, *functions]))


def test_functions_are_measured_before_they_are_expanded():
    assert inferloom.load(calling(3)).run({"x": [-1]})["y"] == 0
    with pytest.raises(ResourceExhaustedError, match="layers, and the limit is 1,000,000"):
        inferloom.load(calling(30))
    with pytest.raises(ResourceExhaustedError, match="nested more than 32 deep"):
        inferloom.load(calling(2000))
    with pytest.raises(InvalidModelError, match="calls itself"):
        inferloom.load(calling(2, "y = own.f1(x)"))


def test_a_constant_too_large_to_fold_is_not_folded():
    model = build("r = Range(a, b, c); y = Add(r, x)", {"x": "float[1]"}, {"a": 0.0, "b": 1e9, "c": 1.0})
    engine = Engine(model, Options(max_request_bytes=2**20))
    engine.run([request := engine.request({"x": np.ones(1, "f")})])
    assert isinstance(request.error, ResourceExhaustedError)
