"""Classical models and text pipelines from scikit-learn and the boosting libraries, fitted to seeded data."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.accuracy import Answer, MismatchError, require_close
from benchmarks.inputs import Tensors
from benchmarks.peers import onnx_runtime
from benchmarks.tools.base import Environment, ToolFile

_BOOSTING = Environment(
    "boosting",
    (
        *("lightgbm==4.7.0", "xgboost-cpu==3.2.0", "catboost==1.2.10"),
        *("onnxmltools==1.16.0", "skl2onnx==1.20.0", "onnx==1.24.0", "scikit-learn==1.9.1"),
    ),
)
_FITTED, _ASKED = 2000, 1000
_NAMES = np.array(["déclin", "steady", "growth"])
_CATEGORICAL = [16, 17, 18, 19]


def _table(missing: float = 0) -> tuple[np.ndarray, np.ndarray]:
    """Sixteen measurements and four codes of 40 categories, and one of three classes."""
    random, rows = np.random.default_rng(0), _FITTED + _ASKED
    numbers, codes = random.standard_normal((rows, 16)), random.integers(0, 40, (rows, 4))
    signal = numbers[:, 0] * numbers[:, 1] + np.sin(2 * numbers[:, 2]) + numbers[:, 3:8].sum(1) / 2
    signal += random.standard_normal((4, 40))[range(4), codes].sum(1) / 2 + random.standard_normal(rows) / 2
    numbers[random.random(numbers.shape) < missing] = np.nan
    return np.concatenate([numbers, codes], 1, dtype=np.float32), np.digitize(signal, [-0.8, 0.8])


def _measurements() -> np.ndarray:
    return _table()[0][:, :16].copy()


def _columns() -> Tensors:
    """One input for each column, as a data frame is exported. Four of them hold text."""
    x = _table(missing=0.05)[0]
    words = np.array([f"région {code}" for code in range(40)], object)
    numbers = {f"number{column}": x[:, [column]] for column in range(6)}
    return numbers | {f"text{column}": words[x[:, [column]].astype(int)] for column in _CATEGORICAL}


def _documents() -> np.ndarray:
    """About forty words each, as unevenly used as a language's. Each class has some of its own."""
    random = np.random.default_rng(0)
    syllables = ["ka", "lo", "mi", "ren", "tu", "sha", "po", "vin", "da", "el", "or", "qu", "ne", "bi", "st", "fé"]
    words = np.array(["".join(random.choice(syllables, random.integers(1, 5))) for _ in range(4000)])

    def document(label: int) -> str:
        ranks = random.zipf(1.2, random.integers(5, 75)) % len(words)
        sentences = np.array_split(words[np.where(ranks % 7, ranks, ranks + label) % len(words)], 3)
        return ". ".join(" ".join(each).capitalize() for each in sentences) + "!"

    return np.array([document(label) for label in _table()[1]], object)


def _boost(kind: str, missing: float, labels: np.ndarray, folder: Path) -> None:
    x, y = (each[:_FITTED] for each in _table(missing))
    np.savez(folder / "table.npz", x=x, y=labels[y], categorical=_CATEGORICAL)
    _BOOSTING.run("boosted.py", kind, folder)


def _export(folder: Path, fitted: Any, x: np.ndarray | None = None, **options: Any) -> None:
    from skl2onnx import to_onnx

    onnx.save(to_onnx(fitted, x, **options), folder / "model.onnx")


def _make_columns(folder: Path) -> None:
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType
    from sklearn import compose, impute, linear_model, pipeline, preprocessing

    columns = _columns()
    steps = compose.make_column_transformer(
        (pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), list(range(6))),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), list(range(6, 10))),
    )
    fitted = pipeline.make_pipeline(steps, linear_model.LogisticRegression(max_iter=500))
    fitted.fit(np.concatenate(list(columns.values()), 1)[:_FITTED], _NAMES[_table()[1][:_FITTED]])
    types = [
        (name, (StringTensorType if x.dtype == object else FloatTensorType)([None, 1])) for name, x in columns.items()
    ]
    _export(folder, fitted, initial_types=types)


def _make_neighbours(folder: Path) -> None:
    from sklearn.neighbors import KNeighborsClassifier

    x = _measurements()[:_FITTED]
    _export(folder, KNeighborsClassifier().fit(x, _table()[1][:_FITTED]), x[:1])


def _make_support_vectors(folder: Path) -> None:
    from sklearn.svm import SVC

    x = _measurements()[:1000]
    _export(folder, SVC(probability=True, random_state=0).fit(x, _table()[1][:1000]), x[:1])


def _make_text(weighs: bool, folder: Path) -> None:
    from skl2onnx.common.data_types import StringTensorType
    from sklearn import linear_model, naive_bayes, pipeline
    from sklearn.feature_extraction import text

    if weighs:
        steps = text.TfidfVectorizer(ngram_range=(1, 2), max_features=5000), linear_model.LogisticRegression()
    else:
        steps = text.CountVectorizer(), naive_bayes.MultinomialNB()
    fitted = pipeline.make_pipeline(*steps).fit(_documents()[:_FITTED], _NAMES[_table()[1][:_FITTED]])
    # ONNX Runtime's own choice, en_US.UTF-8, is missing from many machines.
    options = {type(steps[0]): {"locale": "C.UTF-8"}}
    _export(folder, fitted, initial_types=[("text", StringTensorType([None, 1]))], options=options)


def _workloads(data: Callable[[], np.ndarray | Tensors], file: Path) -> Mapping[str, Tensors]:
    """Rows that the model has not seen."""
    given = data()
    feeds = given if isinstance(given, dict) else {onnx.load(file).graph.input[0].name: given}
    counts = {"1 row": 1, f"{_ASKED:,} rows": _ASKED}
    return {size: {name: x[_FITTED:][:count] for name, x in feeds.items()} for size, count in counts.items()}


def _same_classes(file: Path, feeds: Tensors, answer: Answer) -> str:
    """The peer gives a map for each row, in the order of its keys. Ours are rows, in the order of the classes."""
    (label, labels), (name, scores) = onnx_runtime(file, 1)(feeds).items()
    if isinstance(scores, list):
        (zip_map,) = (node for node in onnx.load(file).graph.node if node.op_type == "ZipMap")
        (keys,) = map(onnx.helper.get_attribute_value, zip_map.attribute)
        scores = np.float32([[row[key.decode() if isinstance(key, bytes) else key] for key in keys] for row in scores])
    if answer[label].tolist() != labels.tolist():
        raise MismatchError(f"output {label!r} has other labels than the peer's")
    return f"{require_close(answer, {name: scores}):.0e}"


def _file(name: str, make: Callable[[Path], None], data: Callable[[], np.ndarray | Tensors]) -> ToolFile:
    return ToolFile(name, make, partial(_workloads, data), _same_classes)


FILES = [
    _file("lightgbm-categorical", partial(_boost, "lightgbm", 0.05, np.int64([0, 1, 1])), lambda: _table(0.05)[0]),
    _file("xgboost", partial(_boost, "xgboost", 0.05, np.arange(3)), lambda: _table(0.05)[0]),
    _file("catboost-text-labels", partial(_boost, "catboost", 0, _NAMES), lambda: _table()[0]),
    _file("column-transformer", _make_columns, _columns),
    _file("nearest-neighbours", _make_neighbours, _measurements),
    _file("svc", _make_support_vectors, _measurements),
    _file("tfidf-vectorizer", partial(_make_text, True), lambda: _documents()[:, None]),
    _file("count-vectorizer", partial(_make_text, False), lambda: _documents()[:, None]),
]
