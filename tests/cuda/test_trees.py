"""The descent of tree ensembles, which has no case in the shared list since it is outside the default domain."""

import numpy as np

from tests.cuda.loading import load_on
from tests.runtime.harness import assert_compiled, check_against_reference
from tests.runtime.trees import stumps


def test_trees(driver):
    network = load_on(driver, stumps())
    assert_compiled(network)
    values = np.float32([[0, value] for value in (0.5, 0.4, 0.6, np.nan, np.inf)])
    check_against_reference(network, stumps(), [{"x": values}, {"x": values[:1]}])
