"""Classical models, which have no cases in the shared list since they are outside the default domain."""

import numpy as np
import pytest

from tests.cuda.loading import load_on
from tests.runtime.harness import assert_compiled, build, check_against_reference
from tests.runtime.trees import grown, rows_for_trees, stumps


def test_trees(gpu):
    network = load_on(gpu, stumps())
    assert_compiled(network)
    values = np.float32([[0, value] for value in (0.5, 0.49, 0.51, np.nan, np.inf, -np.inf, 0)] * 50)
    check_against_reference(network, stumps(), [{"x": values}, {"x": values[:1]}])


@pytest.mark.parametrize("seed", [0, 1])
def test_trees_of_uneven_depth(gpu, seed):
    network = load_on(gpu, model := grown(seed, trees=9))
    assert_compiled(network)
    check_against_reference(network, model, [{"x": rows_for_trees(count)} for count in (131, 1, 0)])


def test_support_vectors_distances_and_encoders(gpu):
    random = np.random.default_rng(0)

    def floats(count):
        return random.standard_normal(count).round(3).tolist()

    body = f"""label, chances = ai.onnx.ml.SVMClassifier<coefficients={floats(14)}, rho={floats(3)}, \
        prob_a={floats(3)}, prob_b={floats(3)}, support_vectors={floats(7 * 19)}, vectors_per_class=[2, 4, 1], \
        kernel_type="RBF", kernel_params=[0.03, 0.0, 0.0], classlabels_ints=[4, 9, 6]>(x)
        hot = ai.onnx.ml.OneHotEncoder<cats_int64s=[9, 1, 4]>(label)
        far = com.microsoft.CDist<metric="euclidean">(x, x)"""
    network = load_on(gpu, model := build(body, {"x": "float[n,19]"}, outputs=["chances", "hot", "far"]))
    assert_compiled(network)
    check_against_reference(network, model, [{"x": np.float32(floats((count, 19)))} for count in (37, 1)])
