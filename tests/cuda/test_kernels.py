"""The shared cases and random graphs against the reference."""

import pytest

from tests.cuda.loading import TOLERANCES, load_on
from tests.runtime.harness import assert_compiled, check_against_reference
from tests.runtime.kernel_cases import CASES
from tests.runtime.random_graphs import random_graph


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(driver, case, precision):
    network = load_on(driver, case.model, precision=precision)
    assert_compiled(network)
    check_against_reference(network, case.model, case.requests, TOLERANCES[precision])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("seed", range(8))
def test_random_graph(driver, seed, precision):
    model, requests = random_graph(seed)
    network = load_on(driver, model, precision=precision)
    assert_compiled(network)
    check_against_reference(network, model, requests, TOLERANCES[precision])
