"""What scikit-learn's exporter writes, and trees in every mode, against ONNX Runtime."""

import itertools

import numpy as np
import onnxruntime
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import ensemble, impute, linear_model, neighbors, preprocessing, svm, tree
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline

import inferloom
from inferloom.backends.cpu.target import host
from tests.runtime.harness import assert_close, assert_compiled, assert_same_bits, build, cpu_loaders, on_cpu, reference
from tests.runtime.oracle import check as check_operator
from tests.runtime.trees import grown, rows_for_trees, stumps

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


def check(model, x, load=None):
    """Gives the compiled network. `x` is its one input, or all of them by name."""
    network, feeds = (load or on_cpu(host()))(model), x if isinstance(x, dict) else {model.graph.input[0].name: x}
    for each in (network, reference(model)):
        assert_close(each.run(feeds), expected_of(model, feeds))
    requests = [{name: x[rows] for name, x in feeds.items()} for rows in (slice(1), slice(0), slice(5, None))]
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
        (svm.SVC(kernel="linear"), "four classes"),
        (svm.SVR(), "number"),
        (svm.OneClassSVM(), "number"),
    ],
    ids=str,
)
def test_support_vector_machines(estimator, target):
    assert_compiled(check(to_onnx(estimator.fit(X[:60], TARGETS[target][:60]), X[:1]), X[200:]))


@pytest.mark.parametrize(
    "layer",
    [
        "y = ai.onnx.ml.SVMRegressor<coefficients=[1.0, -2.0], rho=[0.5], kernel_params=[0.0, 0.0, 0.0]>(x)",
        "y, z = ai.onnx.ml.SVMClassifier<coefficients=[1.0, -2.0, 0.5, 1.0, -1.0, 0.0], rho=[0.5, 0.0, 0.0],"
        ' kernel_params=[0.0, 0.0, 0.0], classlabels_ints=[4, 5, 6], post_transform="SOFTMAX">(x)',
        "y, z = ai.onnx.ml.SVMClassifier<coefficients=[1.0, -2.0, 0.5, 1.0, -1.0, 0.3], rho=[0.5, 0.1, 0.0],"
        ' support_vectors=[1.0, 0.0, 0.0, 1.0, -1.0, 2.0], vectors_per_class=[1, 1, 1], kernel_type="RBF",'
        ' kernel_params=[0.5, 0.0, 0.0], classlabels_strings=["a", "é", ""], post_transform="LOGISTIC">(x)',
    ],
    ids=["no vectors", "no vectors for classes", "transformed"],
)
def test_support_vector_machines_that_other_exporters_write(layer):
    check(build(layer, {"x": "float[n,2]"}), X[:21, :2].copy())


@pytest.mark.parametrize("features", [3, 19, 67])
def test_neighbours_by_cdist(features):
    x = np.random.default_rng(0).normal(5, 1, (80, features)).astype(np.float32)
    fitted = neighbors.KNeighborsRegressor(weights="distance").fit(x[:37], x[:37, 0])
    assert_compiled(check(to_onnx(fitted, x[:1], options={"optim": "cdist"}), x[37:]))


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
    assert [step.kernel for step in network.steps if step.backend != "cpu"] == ["Gather (numpy)"]
    assert network.run({"X": x})["output_label"].tolist() == pipeline.predict(x).tolist()


def text_columns(*steps):
    """A fitted pipeline's file, and rows for it."""
    words = np.array(["", "Köln", "koln", "東京", "a "], object)
    feeds = {"a": words[RANDOM.integers(0, 5, (60, 1))], "b": words[RANDOM.integers(0, 3, (60, 1))], "c": X[:60, :1]}
    pipeline = make_pipeline(
        make_column_transformer((make_pipeline(*steps), [0, 1]), ("passthrough", [2])),
        ensemble.RandomForestClassifier(**FEW),
    ).fit(np.concatenate(list(feeds.values()), 1), np.array(["non", "sí"])[(SIGNAL[:60] > 0) * 1])
    types = [(name, (FloatTensorType if name == "c" else StringTensorType)([None, 1])) for name in feeds]
    return to_onnx(pipeline, initial_types=types), feeds


FILL = impute.SimpleImputer(missing_values="", strategy="constant", fill_value="none")


@pytest.mark.parametrize(
    "steps",
    [
        [preprocessing.OneHotEncoder(handle_unknown="ignore")],
        [FILL, preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)],
        [FILL, preprocessing.OneHotEncoder(handle_unknown="ignore", drop="first")],
    ],
    ids=["one-hot", "filled ordinal", "filled one-hot"],
)
def test_text_columns_leave_one_compiled_stage_and_a_shortcut(steps):
    model, feeds = text_columns(*steps)
    feeds["a"][1] = "never seen"
    backends = [step.backend for step in check(model, feeds).steps]
    assert [name for name, _ in itertools.groupby(backends)] == ["reference", "cpu", "reference"]
    shortcuts = inferloom.load(model, backends="cpu,reference")._engine.shortcuts
    rows = [{name: x[row : row + 1] for name, x in feeds.items()} for row in range(8)]
    for results, row in zip([shortcuts.run(row) for row in rows], rows, strict=True):
        assert_close(results, expected_of(model, row))


@pytest.mark.parametrize(
    ("steps", "message"),
    [([], "'Bonn' is not one of its categories"), ([FILL], "the text in row 2 is not one of its categories")],
)
def test_a_strange_category_fails_its_request_alone(steps, message):
    model, feeds = text_columns(*steps, preprocessing.OneHotEncoder())
    network, strange = inferloom.load(model, backends="cpu,reference"), feeds | {"b": feeds["b"].copy()}
    strange["b"][2] = "Bonn"
    with pytest.raises(inferloom.Error, match=message):
        network.run(strange)
    assert_close(network.run_batch([strange, feeds])[1], expected_of(model, feeds))


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (
            "LabelEncoder<keys_int64s=[7, -3, 9007199254740993], values_floats=[0.5, 1.5, 2.5]>",
            [7, 8, -3, 2**53, 2**53 + 1],
        ),
        ('LabelEncoder<keys_int64s=[5], values_strings=["é"], default_string="">', [4, 5, 6]),
        ("LabelEncoder<keys_floats=[2.5, nan, 0.0, inf], values_int64s=[1, 2, 3, 4]>", [np.nan, -0.0, 2.5, 2, np.inf]),
        ('LabelEncoder<keys_strings=["b", "", "É"], values_strings=["p", "q", "r"]>', ["É", "é", "", "b"]),
        ('CategoryMapper<cats_strings=["b", "a"], cats_int64s=[3, 1]>', ["a", "c", "b"]),
        ('CategoryMapper<cats_strings=["b", "a"], cats_int64s=[3, 1]>', [1, 2, 3]),
        ("OneHotEncoder<cats_int64s=[3, 0, -1]>", [np.nan, 0, 3.5, -1, 1e30, 2]),
    ],
    ids=lambda each: each[:24] if isinstance(each, str) else "",
)
def test_encoders(layer, x):
    dtype, name = {"U": (object, "string"), "i": (np.int64, "int64"), "f": (np.float32, "float")}[
        np.array(x).dtype.kind
    ]
    x = np.array(x * 7, dtype)
    check_operator(build(f"y = ai.onnx.ml.{layer}(x)", {"x": f"{name}[n]"}), [{"x": x}, {"x": x[:0]}, {"x": x[:1]}])


@pytest.mark.parametrize("load", cpu_loaders())
@pytest.mark.parametrize(("seed", "trees"), [(0, 11), (1, 9), (3, 10), (2, 1)])
def test_trees_of_uneven_depth(load, seed, trees):
    assert_compiled(check(grown(seed, trees), rows_for_trees(531), load))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        *({"nodes_values": [split, 0.0, 0.0] * 12} for split in (-np.inf, np.inf, np.nan)),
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


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"children": np.int32([[-1, -1], [-1, 2**30]])}, "malformed"),
        ({"children": np.int32([[0, -1], [-1, -1]])}, "malformed"),
        ({"children": np.int32([[-1, -1], [0, -1]])}, "cycle"),
        ({"features": np.int32([0, 1])}, "malformed"),
        ({"sets": np.int32([0, 1])}, "malformed"),
    ],
)
def test_tables_that_a_file_brings_are_not_trusted(changes, message):
    tables = {"roots": np.int32([[0]]), "features": np.int32([0, 0]), "bounds": np.float32([[0, 0], [0, 9]])}
    tables |= {"children": np.full((2, 2), -1, np.int32), "sets": np.int32([0, 0]), "members": np.zeros(3, bool)}
    tables |= {"votes": np.float32([[4]])}
    layer = f'y = inferloom.internal.Forest<width=1, combiner="add">(x, {", ".join(tables)})'
    assert inferloom.load(build(layer, {"x": "float[n,1]"}, tables), backends="cpu").run({"x": [[1]]})["y"] == 4
    with pytest.raises(inferloom.Error, match=message):
        inferloom.load(build(layer, {"x": "float[n,1]"}, tables | changes), backends="cpu")
