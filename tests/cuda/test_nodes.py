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
    cases = [case for case in list(node_cases().values())[share::SHARES] if not expected_failure(case, "cpu,reference")]
    # These have no kernels, and a bare GPU host has no RE2 to load them with.
    cases = [case for case in cases if "regex" not in case.name]
    # Loading them all first lets the emulator compile their kernels in one go.
    networks = [(case, load_on(driver, case.model)) for case in cases]
    claimed = [(case, each) for case, each in networks if any(step.backend == "cuda" for step in each.steps)]
    failures = {}
    for case, network in claimed:
        try:
            check_node_case(network, case)
        except (AssertionError, inferloom.Error) as error:
            failures[case.name] = str(error)[:300]
    print(f"{len(claimed)} cases have a step on cuda")
    assert failures == {}
    assert len(claimed) > 100
