"""Checks a network, on the CPU and on the reference alone, against ONNX Runtime."""

import onnx.parser
import onnxruntime

import inferloom
from tests.runtime.harness import assert_close, assert_same_bits


def parse(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "inferloom": 1]> {text}')


def onnx_runtime(model, optimise=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda feeds: dict(zip((each.name for each in session.get_outputs()), session.run(None, feeds), strict=True))


def check(model, requests, oracle=None):
    """Each request alone, and all as one batch. Gives the compiled network."""
    oracle = oracle or onnx_runtime(model)
    for backends in ("reference", "cpu,reference"):
        network = inferloom.load(model, backends=backends)
        alone = [network.run(feeds) for feeds in requests]
        for feeds, results, together in zip(requests, alone, network.run_batch(requests), strict=True):
            assert_close(results, oracle(feeds))
            assert_same_bits(together, results)
        assert not [step for step in network.steps if "onnx.reference" in step.kernel]
    return network
