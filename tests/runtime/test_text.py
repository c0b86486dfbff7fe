"""Operators on strings, and scikit-learn's text pipelines, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import inferloom
from inferloom.runtime import Engine, Options
from inferloom_client import Client
from tests.runtime.harness import assert_close, build
from tests.runtime.oracle import check, onnx_runtime
from tests.server_process import serve

TEXTS = np.array(
    [
        "Café crème, s'il vous plaît!",
        "",
        "  two  spaces\tand\na\vtab\N{NO-BREAK SPACE}x ",
        "ΟΔΟΣ İstanbul Straße ǆ ﬁ",
        "abab a_b 12ab3 a-b,,c. 東京🙂",
        "a\0",
        ",",
        "the fox and the dog and THE fox",
    ],
    object,
)
REQUESTS = [{"x": TEXTS}, {"x": TEXTS[1:2]}, {"x": TEXTS[4:5]}]


def layer(op_type, x="string[n]", outputs="y", **attributes):
    model = build(f"{outputs} = {op_type}(x)", {"x": x})
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*pair) for pair in attributes.items())
    return model


def tokenizer(x="string[n]", **attributes):
    return layer("com.microsoft.Tokenizer", x, **{"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        *({"tokenexp": each} for each in ("[a-zA-Z0-9_]+", r"\w+", r"\b\w\w+\b", r"\b[a-z]{2,3}\b", r"\S+", r"[^ ,]+")),
        *({"tokenexp": each} for each in (".", "..", r"\W\w", "a|ab|aba", r"\pL+", "[[:alpha:]]+", "b*", r"(?i)\bthe")),
        {"tokenexp": r"\w+", "mincharnum": 3},
        {"tokenexp": r"\w+", "mark": 1, "pad_value": ""},
        {"separators": [""], "mark": 1},
        {"separators": [" ", "[.]", r"\?", ",", r"\s+"], "mincharnum": 2},
        {"separators": ["ab", "a|a_", "é"], "mark": 1},
        {"separators": ["^a", " "]},
    ],
    ids=str,
)
def test_tokenizer(attributes):
    check(tokenizer(**attributes), REQUESTS)


def test_tokenizer_of_a_table_and_of_nothing():
    network = check(tokenizer("string[n,m]", tokenexp=r"\w+"), [{"x": TEXTS.reshape(4, 2)}])
    assert network.run({"x": np.empty((0, 2), object)})["y"].shape == (0, 2, 0)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"tokenexp": r"(?u)\w+"}, "is not an RE2 expression"),
        ({"tokenexp": "[z-a]+"}, "is not an RE2 expression"),
        ({}, "neither separators nor a tokenexp"),
        ({"tokenexp": ".", "mincharnum": 2}, "single characters"),
    ],
)
def test_a_malformed_tokenizer_is_refused(attributes, message):
    with pytest.raises(inferloom.Error, match=message):
        inferloom.load(tokenizer(**attributes))


def test_padding_counts_against_the_memory_of_a_request():
    network = inferloom.Network(Engine(tokenizer(tokenexp="."), Options(max_request_bytes=2**20)))
    with pytest.raises(inferloom.Error, match="it needs 8,008,000 bytes"):
        network.run({"x": ["a" * 1000, *[""] * 1000]})


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
@pytest.mark.parametrize("action", ["LOWER", "UPPER", "NONE"])
@pytest.mark.parametrize("more", [{}, {"stopwords": ["", "CAFÉ CRÈME, s'il vous plaît!"]}, {"is_case_sensitive": 1}])
def test_normaliser(locale, action, more):
    letters = np.array(["".join(map(chr, [*range(1, 0x530), *range(0x1E00, 0x2000)]))], object)
    check(layer("StringNormalizer", case_change_action=action, locale=locale, **more), [*REQUESTS, {"x": letters}])


@pytest.mark.parametrize(("locale", "expected"), [({}, "köln ii"), ({"locale": "tr_TR.UTF-8"}, "köln \u0131i")])
def test_a_locale_need_not_be_installed(locale, expected):
    network = inferloom.load(layer("StringNormalizer", "string[1,n]", case_change_action="LOWER", **locale))
    assert network.run({"x": [["KÖLN Iİ"]]})["y"].tolist() == [[expected]]


@pytest.mark.parametrize("delimiter", [{}, {"delimiter": ","}, {"delimiter": "ab"}], ids=str)
@pytest.mark.parametrize("most", [{}, {"maxsplit": 0}, {"maxsplit": 2}], ids=str)
def test_split(delimiter, most):
    check(layer("StringSplit", outputs="y, z", **delimiter, **most), [*REQUESTS, {"x": TEXTS[:0]}])


def test_concat():
    check(build("y = StringConcat(x, x)", {"x": "string[n]"}), [*REQUESTS, {"x": TEXTS[:0]}])


@pytest.mark.parametrize("pattern", [r"\w*", r"[\pL\pP ]+", r"\D*", "[[:punct:]]", r".*\s.*", ""])
def test_full_match(pattern):
    check(layer("RegexFullMatch", pattern=pattern), [*REQUESTS, {"x": np.array(["Köln", "abc", "٣"], object)}])


@pytest.mark.parametrize("attributes", [{}, {"positive": 0, "seed": -7}], ids=str)
def test_hashes(attributes):
    texts = np.array([*TEXTS, *(f"{number}é"[: number % 7] for number in range(10**6, 10**6 + 150))], object)
    check(layer("com.microsoft.MurmurHash3", **attributes), [{"x": texts}, {"x": texts[:0]}])
    for name, dtype in (("int32", np.int32), ("int64", np.int64), ("float", np.float32)):
        numbers = np.arange(-9, 10, dtype=dtype) * 1001
        check(layer("com.microsoft.MurmurHash3", f"{name}[n]", **attributes), [{"x": numbers}, {"x": numbers[:2]}])


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("least", "most", "skips"), [(1, 1, 0), (1, 3, 0), (2, 3, 2), (3, 3, 50)])
def test_ngrams(mode, least, most, skips):
    random = np.random.default_rng(0)
    model = layer(
        "TfIdfVectorizer",
        "int64[n,m]",
        mode=mode,
        min_gram_length=least,
        max_gram_length=most,
        max_skip_count=skips,
        pool_int64s=[0, 2, *(0, 1, 1, 1, 2, 0), *(1, 2, 0, 0, 1, 1)],
        ngram_counts=[0, 2, 8],
        ngram_indexes=random.permutation(7).tolist(),
        weights=random.random(7).tolist(),
    )
    check(model, [{"x": random.integers(0, 4, shape)} for shape in ((7, 33), (21, 501), (1, 1), (9, 2), (2, 0))])


def test_ngrams_of_a_large_vocabulary():
    pairs = np.arange(2000).reshape(-1, 2)
    counting = {"mode": "TF", "min_gram_length": 2, "max_gram_length": 2, "max_skip_count": 0, "ngram_counts": [0, 0]}
    model = layer("TfIdfVectorizer", "int64[n]", pool_int64s=pairs.ravel(), ngram_indexes=range(1000), **counting)
    check(model, [{"x": np.int64([1998, 1999, 1999, 4, 5, 6, 7, 9, 4, 5, 2000, 0])}])


def pipeline(vectoriser, **options):
    fitted = make_pipeline(vectoriser, LogisticRegression()).fit(TEXTS, ["oui", "né"] * 4)
    options = {type(vectoriser): {"locale": "C.UTF-8", **options}, LogisticRegression: {"zipmap": False}}
    return to_onnx(fitted, initial_types=[("x", StringTensorType([None, 1]))], options=options)


@pytest.mark.parametrize(
    ("vectoriser", "options"),
    [
        (TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), {}),
        (TfidfVectorizer(), {"keep_empty_string": True, "separators": [" ", ",", "[.]"]}),
        (CountVectorizer(binary=True, lowercase=False, token_pattern=r"\b\w{2,}\b"), {}),
    ],
    ids=["bigrams", "separators", "counts"],
)
def test_a_pipeline_counts_straight_from_text(vectoriser, options):
    model = pipeline(vectoriser, **options)
    # The last has too many characters to be brief.
    requests = [{"x": each[:, None]} for each in (TEXTS, TEXTS[:1], TEXTS[1:2], TEXTS[-1:] * 99)]
    network = check(model, requests)
    assert not any("Tokenise" in step.kernel for step in network.steps)
    assert [network._engine.shortcuts.run(feeds) is None for feeds in requests] == [False, False, False, True]


def test_tokens_that_something_else_needs_are_still_made():
    counter = (
        'TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=1, max_skip_count=0,'
        ' pool_strings=["fox", "and"], ngram_counts=[0], ngram_indexes=[0, 1]>'
    )
    cut = 't = com.microsoft.Tokenizer<mark=0, mincharnum=1, pad_value="#", tokenexp="[a-z]+">(x)'
    check(build(f"{cut}; y = {counter}(t); z = Shape(t)", {"x": "string[n]"}), REQUESTS)


def test_strings_that_are_compared_and_chosen():
    words = {"known": np.array(["", ","], object), "none": np.array("néant", object)}
    body = "c = Unsqueeze(x, one); same = Equal(c, known); y = Where(same, none, c); z = Where(same, none, known)"
    check(
        build(f"{body}; w = Equal(y, c)", {"x": "string[n]"}, words | {"one": [1]}, outputs=["y", "z", "w"]), REQUESTS
    )


def test_a_served_pipeline(tmp_path):
    onnx.save(model := pipeline(TfidfVectorizer()), tmp_path / "text.onnx")
    with serve(tmp_path / "text.onnx") as server, Client(server.address) as client:
        for texts in (TEXTS, *TEXTS[:, None]):
            feeds = {"x": texts[:, None]}
            assert_close(dict(client.infer("text", feeds)), onnx_runtime(model)(feeds))
