"""Every one of ONNX's node cases that has a step on CUDA must pass there, unless it fails on the CPU too."""

import pytest

import inferloom
from tests.cuda.loading import load_on
from tests.runtime.node_cases import check_node_case, node_cases
from tests.runtime.test_nodes import expected_failure

pytestmark = pytest.mark.slow
SHARES = 8


@pytest.mark.parametrize("share", range(SHARES))
def test_node_cases(driver, share):
    failures, claimed = {}, 0
    for name, case in list(node_cases().items())[share::SHARES]:
        if expected_failure(case, "cpu,reference"):
            continue
        try:
            network = load_on(driver, case.model)
            if any(step.backend == "cuda" for step in network.steps):
                claimed += 1
                check_node_case(network, case)
        except (AssertionError, inferloom.Error) as error:
            failures[name] = str(error)[:300]
    print(f"{claimed} cases have a step on cuda")
    assert failures == {}
    assert claimed > 100
