"""Quantised layers and half-precision norms against the reference."""

import pytest

from tests.cuda.loading import load_on
from tests.runtime.harness import assert_compiled, reference
from tests.runtime.quantised_cases import CASES, RECURRENT, check
from tests.runtime.test_half_precision import NORMS, check_in_halves


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES + RECURRENT, ids=lambda case: case.name)
def test_quantised(driver, case):
    network = load_on(driver, case.model)
    assert_compiled(network)
    check(network, case, reference(case.model).run)


@pytest.mark.slow
@pytest.mark.parametrize("body", NORMS.values(), ids=NORMS)
def test_squares_of_halves_do_not_overflow(driver, body):
    check_in_halves(lambda model: load_on(driver, model), body)
