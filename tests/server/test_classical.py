"""A classifier as scikit-learn's exporter writes it, through a server, against ONNX Runtime."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

CLASSIFIER = """
<ir_version: 8, opset_import: ["": 15, "ai.onnx.ml": 1]>
g (float[n,2] x) => ({type}[n] label, seq(map({type}, float)) probability) {{
    label, scores = ai.onnx.ml.LinearClassifier<
        {linear}, coefficients=[1.0, -2.0, 0.5, 0.25, -1.0, 3.0], intercepts=[0.1, 0.2, -0.3], post_transform="SOFTMAX"
    >(x)
    probability = ai.onnx.ml.ZipMap<{zipped}>(scores)
}}"""
LABELS = {
    "int64": ("classlabels_ints=[7, 3, 5]", "classlabels_int64s=[7, 3, 5]", [7, 3, 5]),
    "string": ('classlabels_strings=["b", "a", "c"]', 'classlabels_strings=["b", "a", "c"]', ["b", "a", "c"]),
}


@pytest.mark.parametrize("type_", LABELS)
def test_zipped_probabilities_are_served_as_a_tensor(client, upload, type_):
    linear, zipped, labels = LABELS[type_]
    model = onnx.parser.parse_model(CLASSIFIER.format(type=type_, linear=linear, zipped=zipped))
    name = upload(model)
    described = client.describe(name).outputs[1]
    assert (described.data_type, described.user_shape) == (np.float32, (-1, 3))

    feeds = {"x": np.random.default_rng(0).standard_normal((9, 2), np.float32)}
    label, maps = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    result = client.infer(name, feeds)
    assert result["label"].tolist() == label.tolist()
    np.testing.assert_allclose(result["probability"], [[row[key] for key in labels] for row in maps], 1e-5)
