"""A scikit-learn pipeline and a random forest, through a server, give ONNX Runtime's answers."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.accuracy import require_close
from benchmarks.peers import onnx_runtime
from inferloom_client import Client
from tests.server_process import serve

pytestmark = pytest.mark.models

ESTIMATORS = {
    "pipeline": make_pipeline(SimpleImputer(), StandardScaler(), PCA(30), LogisticRegression(max_iter=500)),
    # A prime number of trees, so that two classes seldom tie.
    "forest": RandomForestClassifier(101, min_samples_leaf=2, random_state=0),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_digits(name, tmp_path):
    images, digits = load_digits(return_X_y=True)
    images = images.astype(np.float32)
    file = tmp_path / f"{name}.onnx"
    file.write_bytes(to_onnx(ESTIMATORS[name].fit(images[:1200], digits[:1200]), images[:1]).SerializeToString())
    peer = onnx_runtime(file, threads=1)
    with serve(file) as server, Client(server.address) as client:
        for rows in (images[1200:], images[1200:1201], images[1300:1307]):
            expected, found = peer({"X": rows}), client.infer(name, {"X": rows})
            probabilities = np.float32([[row[digit] for digit in range(10)] for row in expected["output_probability"]])
            require_close(found, {"output_probability": probabilities})
            np.testing.assert_array_equal(found["output_label"], expected["output_label"])
