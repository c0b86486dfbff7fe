"""Compiled kernels against the reference, on every vector width."""

import numpy as np
import pytest

import inferloom
from inferloom.backends.cpu.backend import CpuBackend
from inferloom.backends.cpu.compiler import compile_object
from inferloom.backends.cpu.runner import runner_source
from inferloom.backends.cpu.target import TARGETS, host
from tests.runtime.harness import (
    assert_compiled,
    assert_same_bits,
    build,
    check_against_reference,
    cpu_loaders,
    load_with,
    on_cpu,
    reference,
)
from tests.runtime.kernel_cases import CASES
from tests.runtime.random_graphs import random_graph

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.mark.parametrize("load", cpu_loaders())
@every_case
def test_case(load, case):
    network = load(case.model)
    if any("cannot convert float16" in step.reason for step in network.steps):
        pytest.skip("this instruction set has no float16")
    assert_compiled(network)
    check_against_reference(network, case.model, case.requests)


@pytest.mark.slow
@every_case
def test_the_thread_count_changes_no_bit(case):
    one, many = (on_cpu(host())(case.model, threads=threads) for threads in (1, None))
    feeds = case.requests[-1]
    assert_same_bits(many.run(feeds), one.run(feeds))


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(each, marks=pytest.mark.slow) for each in range(12, 40))])
def test_random_graph(seed):
    loaders = cpu_loaders()
    model, requests = random_graph(seed)
    network = loaders[seed % len(loaders)].values[0](model)
    assert_compiled(network)
    check_against_reference(network, model, requests)


@pytest.mark.slow
@pytest.mark.parametrize("target", [each for each in TARGETS if not each.runs_here], ids=lambda target: target.name)
def test_other_instruction_sets_compile(target):
    objects = [compile_object(runner_source(target), target)]

    class NotLoaded:
        def address(self, name):
            return 0

    class CompilingOnly(CpuBackend):
        def _load(self, code):
            objects.extend(code)
            return NotLoaded()

    for case in CASES:
        load_with(case.model, lambda settings: CompilingOnly(settings, target))
    elf_machine = {"x86_64": 62, "aarch64": 183}[target.architecture]
    assert len(objects) > len(CASES)
    assert {(code[:4], code[18]) for code in objects} == {(b"\x7fELF", elf_machine)}


@pytest.mark.parametrize(
    ("operator", "relative", "absolute"),
    [
        ("Exp", 2e-7, 2e-45),
        ("Tanh", 3e-7, 0),
        ("Erf", 3e-7, 0),
        ("Sigmoid", 4e-7, 1e-38),
        ("Gelu", 3e-7, 1e-7),
        ("Log", 3e-7, 0),
        ("Softplus", 5e-7, 2e-45),
        ("Sin", 3e-7, 1e-9),
        ("Cos", 3e-7, 1e-9),
    ],
)
def test_polynomials_are_good_to_the_last_places(operator, relative, absolute):
    x = np.concatenate([np.linspace(-110, 88, 50001), np.linspace(-7, 7, 100001), np.geomspace(1e-30, 1, 1001)])
    x = np.concatenate([x, np.geomspace(1e-45, 1e38, 9001) if operator in ("Log", "Sin", "Cos") else []]).astype(
        np.float32
    )
    found = inferloom.load(build(f"y = {operator}(x)", {"x": "float[n]"}), backends=["cpu"]).run({"x": x})["y"]
    exact = reference(build(f"y = {operator}(x)", {"x": "double[n]"})).run({"x": x})["y"]
    np.testing.assert_allclose(found, exact, relative, absolute)


def test_the_tanh_of_a_recurrence_is_good_to_the_last_places():
    x = np.concatenate([np.linspace(-12, 12, 20001), np.geomspace(1e-30, 1e30, 601)]).astype(np.float32)
    weights = {"w": np.ones((1, 1, 1), np.float32), "r": np.zeros((1, 1, 1), np.float32)}
    network = inferloom.load(build("y = RNN<hidden_size=1>(x, w, r)", {"x": "float[1,n,1]"}, weights), backends=["cpu"])
    np.testing.assert_allclose(network.run({"x": x[None, :, None]})["y"].ravel(), np.tanh(x.astype(float)), 4e-7)
