"""What scikit-learn's exporter writes, and trees in every mode, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from skl2onnx import to_onnx
from sklearn import ensemble, impute, linear_model, preprocessing, svm, tree
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline

import inferloom
from inferloom.backends.cpu.target import host
from tests.runtime.harness import assert_close, assert_compiled, assert_same_bits, build, on_cpu, reference
from tests.runtime.trees import stumps

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((300, 6)).astype(np.float32)
SIGNAL = X[:, 0] * X[:, 1] + X[:, 2]
TARGETS = {
    "two classes": (SIGNAL > 0) * 5 + 3,
    "four classes": np.digitize(SIGNAL, [-1, 0, 1]),
    "number": SIGNAL,
    "numbers": np.stack([SIGNAL, X[:, 3]], 1),
}
FEW = {"n_estimators": 7, "random_state": 0}
CLASSIFIERS = [
    linear_model.LogisticRegression(),
    linear_model.RidgeClassifier(),
    svm.LinearSVC(),
    tree.DecisionTreeClassifier(random_state=0),
    ensemble.RandomForestClassifier(**FEW),
    ensemble.GradientBoostingClassifier(**FEW),
]
ESTIMATORS = [
    *((estimator, target) for estimator in CLASSIFIERS for target in ("two classes", "four classes")),
    (linear_model.LinearRegression(), "numbers"),
    (ensemble.ExtraTreesRegressor(**FEW), "numbers"),
    (ensemble.GradientBoostingRegressor(**FEW), "number"),
    *((preprocessing.Normalizer(norm), "number") for norm in ("l1", "l2", "max")),
    (preprocessing.StandardScaler(), "number"),
    (preprocessing.Binarizer(threshold=0.3), "number"),
]


def expected_of(model, feeds):
    """With each map of ZipMap as a row."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    results = session.run(None, feeds)
    rows = [np.float32([list(row.values()) for row in each]) if isinstance(each, list) else each for each in results]
    return dict(zip((each.name for each in session.get_outputs()), rows, strict=True))


def check(model, x):
    """Gives the compiled network."""
    network, name = on_cpu(host())(model), model.graph.input[0].name
    for each in (network, reference(model)):
        assert_close(each.run({name: x}), expected_of(model, {name: x}))
    requests = [{name: x[:1]}, {name: x[:0]}, {name: x[5:]}]
    for feeds, together in zip(requests, network.run_batch(requests), strict=True):
        assert_same_bits(together, network.run(feeds))
    return network


@pytest.mark.parametrize(("estimator", "target"), ESTIMATORS, ids=lambda each: str(each).partition("(")[0])
def test_an_estimator_compiles_whole(estimator, target):
    model = to_onnx(estimator.fit(X[:200], TARGETS[target][:200]), X[:1])
    assert_compiled(check(model, X))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("estimator", "target"),
    [
        (svm.SVC(kernel="poly", coef0=0.5), "two classes"),
        (svm.SVC(kernel="sigmoid"), "four classes"),
        (svm.SVC(probability=True, random_state=0), "two classes"),
        (svm.SVC(probability=True, random_state=0), "four classes"),
        (svm.SVR(), "number"),
        (svm.OneClassSVM(), "number"),
    ],
    ids=str,
)
def test_support_vector_machines(estimator, target):
    check(to_onnx(estimator.fit(X[:60], TARGETS[target][:60]), X[:1]), X[200:])


def test_a_pipeline_with_missing_values_categories_and_named_classes():
    x = np.concatenate([np.where(X > 1.5, np.nan, X), RANDOM.integers(0, 4, (len(X), 1))], 1, dtype=np.float32)
    columns = make_column_transformer(
        (make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), [0, 1, 2, 4]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [6]),
    )
    labels = np.array(["a", "b", "c", "d"])[TARGETS["four classes"]]
    pipeline = make_pipeline(columns, linear_model.LogisticRegression()).fit(x, labels)
    x[0, 6] = 9
    network = check(to_onnx(pipeline, x[:1]), x)
    assert not any("onnx.reference" in step.kernel for step in network.steps)
    assert network.run({"X": x})["output_label"].tolist() == pipeline.predict(x).tolist()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"nodes_values": [-np.inf, 0.0, 0.0] * 12},
        *({"aggregate_function": how, "target_ids": [0, 1, 2] * 8} for how in ("SUM", "AVERAGE", "MIN", "MAX")),
        *({"post_transform": how} for how in ("SOFTMAX", "SOFTMAX_ZERO", "LOGISTIC", "PROBIT")),
    ],
    ids=lambda changes: str(next(iter(changes.values()), ""))[:12],
)
def test_every_mode_at_and_round_its_threshold(changes):
    half = np.float32(0.5)
    values = [half, np.nextafter(half, 0), np.nextafter(half, 1), np.nan, np.inf, -np.inf, 0]
    check(stumps(**changes), np.float32([[0, value] for value in values]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0] * 12}, "cycle"),
        ({"nodes_truenodeids": [7, 0, 0] * 12}, "names a node that it lacks"),
        ({"nodes_featureids": [-1, 0, 0] * 12}, "out of range"),
        ({"target_ids": [12] * 24}, "out of range"),
        ({"nodes_values": [0.5]}, "nodes_values has 1 entries; expected 36"),
    ],
)
def test_malformed_trees_are_refused(changes, message):
    with pytest.raises(inferloom.Error, match=message):
        inferloom.load(stumps(**changes))


@pytest.mark.parametrize("backends", ["cpu", "reference"])
def test_a_request_with_too_few_features_is_refused(backends):
    with pytest.raises(inferloom.Error, match=r"shape \[3, 1\], and its trees read 2 features"):
        inferloom.load(stumps(), backends=backends).run({"x": np.zeros((3, 1))})


def test_tables_that_a_file_brings_are_not_trusted():
    tables = {"r": np.int32([0]), "f": np.int32([0]), "t": np.float32([0]), "c": np.int32([[2**30] * 3])}
    model = build("y = inferloom.internal.Leaves<depth=2, width=1>(x, r, f, t, c)", {"x": "float[n,1]"}, tables)
    with pytest.raises(inferloom.Error, match="its tables are malformed"):
        inferloom.load(model, backends="cpu")
