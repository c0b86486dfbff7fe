"""Builds small networks from text, and loads them on each back end that is under test."""

import re
from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import pytest

import inferloom
from inferloom.backends.cpu.backend import CpuBackend
from inferloom.backends.cpu.target import TARGETS, host
from inferloom.backends.reference import ReferenceBackend
from inferloom.runtime import Engine, Options
from tests.runtime.guarded import GuardedMemory

# The largest difference allowed, over the largest magnitude expected.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def load_with(model, create, **options):
    """`create` makes the preferred back end from its settings. The reference takes what that refuses."""

    class Chosen(Options):
        def create_backends(self):
            return [create(self.settings), ReferenceBackend(self.settings)]

    return inferloom.Network(Engine(model, Chosen(**options)))


def on_cpu(target, throttles=False):
    """Test cases are small, and would never use the widest vectors of a processor that `throttles`."""
    target = replace(target or host(), throttles=throttles)
    return lambda model, **options: load_with(model, lambda each: CpuBackend(each, target, GuardedMemory()), **options)


def cpu_loaders():
    """One for each vector width that this machine can run."""
    narrower = [target for target in TARGETS if target.runs_here and target.name != host().name]
    others = [pytest.param(on_cpu(target), id=target.name, marks=pytest.mark.slow) for target in narrower]
    return [pytest.param(on_cpu(host()), id=host().name), *others]


def reference(model):
    return inferloom.load(model, backends=["reference"])


def parse_type(text):
    """`float[n,3]` as a NumPy type and a list of sizes and names."""
    name, dimensions = re.fullmatch(r"(\w+)(?:\[(.*)\])?", text.replace(" ", "")).groups()
    shape = [int(size) if size.isdigit() else size for size in (dimensions or "").split(",") if size]
    return ir.DataType[name.upper()].numpy(), shape


def random_array(random, dtype, shape):
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(random.integers(0 if dtype.kind == "u" else -9, 10, shape)).astype(dtype)
    return np.asarray(random.standard_normal(shape)).astype(dtype)


def build(body, inputs, weights=None, opset=21, outputs=None):
    """A model from ONNX's text syntax. `inputs` and `weights` map names to types; a weight may be its value instead.

    Unless they are given, the outputs are the tensors that nothing reads.
    """
    random = np.random.default_rng(1)
    if outputs is None:
        made = [
            name
            for line in re.findall(r"(?:^|;|\n)\s*(?:\[\w+\] )?([\w, ]+?) =", body)
            for name in re.findall(r"\w+", line)
        ]
        outputs = [name for name in made if len(re.findall(rf"\b{name}\b", body)) == 1]
    signature = ", ".join(f"{type_} {name}" for name, type_ in inputs.items())
    text = f"g ({signature}) => ({', '.join(outputs)}) {{ {body.replace(';', ' ')} }}"
    contrib = ', "com.microsoft": 1' * ("com.microsoft." in body) + ', "ai.onnx.ml": 4' * ("ai.onnx.ml." in body)
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{contrib}]> {text}')
    for name, weight in (weights or {}).items():
        array = random_array(random, *parse_type(weight)) if isinstance(weight, str) else np.asarray(weight)
        array = array.astype(np.float32) if isinstance(weight, float) else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def random_feeds(inputs, sizes, seed=0):
    random, feeds = np.random.default_rng(seed), {}
    for name, text in inputs.items():
        dtype, shape = parse_type(text)
        feeds[name] = random_array(random, dtype, [sizes.get(size, size) for size in shape])
    return feeds


def assert_close(results, expected, tolerance=None):
    assert list(results) == list(expected)
    for name, wanted in expected.items():
        found = results[name]
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype.name not in TOLERANCES:
            np.testing.assert_array_equal(found, wanted, name)
            continue
        exact = wanted.astype(np.float64)
        allowed = (tolerance or TOLERANCES[wanted.dtype.name]) * np.abs(exact[np.isfinite(exact)]).max(initial=1e-30)
        np.testing.assert_allclose(found.astype(np.float64), exact, 0, allowed, err_msg=name)


def assert_same_bits(results, expected):
    def bits(arrays):
        return {name: (x.shape, x.tolist() if x.dtype.hasobject else x.tobytes()) for name, x in arrays.items()}

    assert bits(results) == bits(expected)


def assert_compiled(network):
    assert [(step.kernel, step.reason) for step in network.steps if step.backend == "reference"] == []


def check_against_reference(network, model, requests, tolerance=None):
    """Each request alone against the reference, and then all as one batch against themselves alone."""
    oracle = reference(model)
    alone = [network.run(feeds) for feeds in requests]
    for feeds, results in zip(requests, alone, strict=True):
        assert_close(results, oracle.run(feeds), tolerance)
    for together, results in zip(network.run_batch(requests), alone, strict=True):
        assert_same_bits(together, results)
