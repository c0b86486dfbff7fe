"""How a model's files decide its task, and how they reach the server."""

import codecs
import json
import math
import random

import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from inferloom.serving.stamps import stamp
from inferloom.serving.text.tokeniser import Tokeniser, Tokens
from inferloom_client.companions import find_companions
from tests.server import graphs
from tests.server.calls import refused
from tests.text import tiny

TEXT = "a B \u00e9 d"
TOKENS = tiny.hidden(TEXT)
WEIGHT, BIAS = np.random.default_rng(1).standard_normal((2, 4, tiny.WIDTH), np.float32)
BIAS = BIAS[:, 0].copy()
CLS = tiny.modules("Pooling") | {"1_Pooling/config.json": {"pooling_mode_cls_token": True}}


def pooling(config, *later):
    return tiny.modules("Pooling", *later) | {"1_Pooling/config.json": config}


def dense(activation):
    weights = safetensors.numpy.save({"linear.weight": WEIGHT, "linear.bias": BIAS})
    files = {"2_Dense/config.json": {"activation_function": activation}, "2_Dense/model.safetensors": weights}
    return pooling({"pooling_mode": "cls"}, "Dense", "Normalize") | files


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


EVERY_POOLING = {
    "lasttoken": TOKENS[-1],
    "max": TOKENS.max(0),
    "weightedmean": np.average(TOKENS, 0, np.arange(1, len(TOKENS) + 1)),
    "mean_sqrt_len_tokens": TOKENS.sum(0) / len(TOKENS) ** 0.5,
}
EMBEDDINGS = {
    "switches": (
        pooling({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}),
        np.concatenate([TOKENS[0], TOKENS.mean(0)]),
    ),
    "names": (pooling({"pooling_mode": [*EVERY_POOLING]}), np.concatenate([*EVERY_POOLING.values()])),
    "dense": (dense("torch.nn.modules.activation.Tanh"), tiny.unit(np.tanh(WEIGHT @ TOKENS[0] + BIAS))),
    "gelu": (dense("torch.nn.modules.activation.GELU"), tiny.unit(gelu(WEIGHT @ TOKENS[0] + BIAS))),
    "length and case": (
        pooling({})
        | {"sentence_bert_config.json": {"max_seq_length": 4, "do_lower_case": True}}
        | {"tokenizer_config.json": {"model_max_length": 3}},
        tiny.hidden("a b").mean(0),
    ),
    "left": (
        {"tokenizer_config.json": {"model_max_length": 4, "truncation_side": "left"}},
        tiny.unit(tiny.hidden("\u00e9 d").mean(0)),
    ),
    "positions from 2": (
        {"config.json": {"model_type": "roberta", "max_position_embeddings": 5}}
        | {"tokenizer_config.json": {"model_max_length": 10**30}},
        tiny.unit(tiny.hidden("a").mean(0)),
    ),
    "prompt and width": (
        {"config_sentence_transformers.json": {"prompts": {"q": "x "}, "default_prompt_name": "q", "truncate_dim": 2}},
        tiny.unit(tiny.hidden(f"x {TEXT}").mean(0))[:2],
    ),
    "settings": (
        CLS | {"model.toml": b'pooling = "max"\nnormalize = true\nmax_length = 3\nbackends = ["reference"]'},
        tiny.unit(tiny.hidden("a").max(0)),
    ),
}
REASONS = {
    "tokenizer.json is damaged": {"tokenizer.json": json.dumps(tiny.tokenizer()).encode()[:500]},
    "tokenizer.json is a Git LFS pointer": {"tokenizer.json": b"version https://git-lfs.github.com/spec/v1\n"},
    "tokenizer.json is not UTF-8": {"tokenizer.json": json.dumps(tiny.tokenizer()).encode("utf-16")},
    "config.json is not valid JSON": {"config.json": b"{'a': 1}"},
    "config.json is nested too deeply": {"config.json": b'{"a":' + b"[" * 100_000},
    "$.max_seq_length": {"sentence_bert_config.json": {"max_seq_length": "256"}},
    "leaves no room for text": {"sentence_bert_config.json": {"max_seq_length": 2}},
    "there is no 1_Pooling/config.json": tiny.modules("Pooling"),
    "there is no ../config.json": {"modules.json": [{"path": "..", "type": "Pooling"}]},
    "asks for the pooling 'median'": pooling({"pooling_mode": "median"}),
    "lists a LSTM": pooling({}, "LSTM"),
    "the activation Mish": dense("torch.nn.Mish"),
    "model.safetensors cannot be read": dense("Tanh") | {"2_Dense/model.safetensors": b"short"},
    'task = "none"': {"model.toml": b'task = "none"'},
}
QUICK = {"model.toml": b'backends = ["reference"]'}


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.fixture
def load(client, tmp_path):
    return lambda model, files: client.load("m", str(tiny.write(tmp_path / "m", model, files)))


@pytest.mark.parametrize("case", EMBEDDINGS)
def test_embeddings_follow_the_files(client, load, case):
    files, expected = EMBEDDINGS[case]
    # The operator sets spell reductions in two ways.
    assert (
        load(tiny.encoder(13 if case == "names" else 21), files if case in ("names", "dense") else QUICK | files).task
        == "embed"
    )
    close(client.embed("m", [TEXT]), [expected])


def test_an_export_that_pools_by_itself_is_taken_as_it_is(client, load):
    load(tiny.scorer(4, "sentence_embedding"), QUICK)
    close(client.embed("m", [TEXT]), [tiny.logits(4, TEXT)])


@pytest.mark.parametrize(
    ("count", "output", "config", "settings"),
    [
        (2, "logits", {"problem_type": "multi_label_classification"}, b""),
        (1, "out", {}, b'task = "classify"\n'),
        (
            1,
            "out",
            {"architectures": ["BertForSequenceClassification"], "problem_type": "multi_label_classification"},
            b"",
        ),
    ],
)
def test_labels_that_stand_alone_get_a_sigmoid(client, load, count, output, config, settings):
    load(tiny.scorer(count, output), {"config.json": config, "model.toml": settings + QUICK["model.toml"]})
    (found,) = client.classify("m", [TEXT])
    assert list(found) == [f"LABEL_{index}" for index in range(count)]
    close([*found.values()], 1 / (1 + np.exp(-tiny.logits(count, TEXT))))


@pytest.mark.parametrize("reason", REASONS)
def test_a_model_with_bad_files_serves_tensors_and_says_why_it_takes_no_text(client, load, reason):
    description = load(tiny.encoder(), QUICK | REASONS[reason])
    assert description.task is None and reason in description.no_task_reason
    with refused("INVALID_ARGUMENT", "m: it cannot embed, since", reason):
        client.embed("m", [TEXT])


@pytest.mark.parametrize(
    ("tensors", "reason"),
    [
        ("(int64[1, 8] input_ids) => (float[1, 8] y)", "with a dynamic sequence"),
        ("(int64[b, n] input_ids, float[1] past) => (float[b, n] y)", "it needs the input 'past'"),
        ("(int64[b, n] input_ids) => (float[b, n] y)", "no output has a vector for each token"),
    ],
)
def test_a_network_of_another_kind_has_no_task(load, tensors, reason):
    assert reason in load(graphs.parse(f"g {tensors} {{ y = Cast<to=1>(input_ids) }}"), QUICK).no_task_reason


def test_a_task_that_the_settings_ask_for_must_work(load):
    with refused("INVALID_ARGUMENT", "m: it cannot rerank, since output 'logits' has 3 scores"):
        load(tiny.scorer(3), {"model.toml": b'task = "rerank"\n' + QUICK["model.toml"]})


def test_files_as_people_save_them(client, load):
    files = CLS | {"tokenizer.json": tiny.tokenizer(), "config.json": {"_name_or_path": "caf\u00e9"}}
    texts = {name: json.dumps(content, indent=1, ensure_ascii=False) for name, content in files.items()}
    saved = {name: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode() for name, text in texts.items()}
    load(tiny.encoder(), QUICK | saved)
    close(client.embed("m", [TEXT]), [TOKENS[0]])


def test_the_files_travel_with_uploads_and_hub_sources(client, hub_files, tmp_path):
    files, expected = EMBEDDINGS["dense"]
    more = {"generation_config.json": {}, "chat_template.jinja": b"{{ messages }}", "notes.json": {}}
    file = tiny.write(tmp_path, tiny.encoder(), files | more, "onnx/model.onnx")
    assert set(find_companions(file)) == {*files, *more, "tokenizer.json", "config.json"} - {"notes.json"}
    hub_files["org/repo", "main"] = {
        str(each.relative_to(tmp_path)): each.read_bytes() for each in tmp_path.rglob("*.*")
    }
    for name, source in {"uploaded": file, "downloaded": "hf://org/repo"}.items():
        assert client.load(name, source).task == "embed"
        close(client.embed(name, [TEXT]), [expected])


def test_an_upload_follows_no_link_out_of_the_models_folder(client, tmp_path):
    file = tiny.write(tmp_path / "m", tiny.encoder(), {"config.json": None})
    (tmp_path / "private").write_text("{}")
    (tmp_path / "m/config.json").symlink_to(tmp_path / "private")
    with pytest.warns(UserWarning, match="config.json is a link out of the model's folder"):
        assert client.load("m", file).task is None


def test_a_changed_file_is_noticed_and_takes_effect_at_a_reload(client, load, tmp_path):
    load(tiny.encoder(), QUICK | CLS)
    before = stamp(file := tmp_path / "m/model.onnx")
    (tmp_path / "m/1_Pooling/config.json").write_text('{"pooling_mode": "max"}')
    assert stamp(file) != before
    close(client.embed("m", [TEXT]), [TOKENS[0]])
    client.load("m", str(file))
    close(client.embed("m", [TEXT]), [TOKENS.max(0)])


def test_texts_are_cut_and_joined_as_the_library_does_it():
    definition, generator = json.dumps(tiny.tokenizer()), random.Random(0)
    ours, theirs = Tokeniser(definition, False), tokenizers.Tokenizer.from_str(definition).compile()
    for _ in range(500):
        texts = [" ".join(generator.choices("abcd", k=generator.randrange(12))) for _ in range(generator.randint(1, 2))]
        template, length = (ours.single, ours.pair)[len(texts) - 1], generator.randint(5, 20)
        side = generator.choice(["left", "right"])
        tokens = Tokens(template, [*map(ours.split, texts)]).shortened(length, side == "left")
        cut = tokenizers.Truncation(length, direction=side)
        expected = theirs.encode(texts if len(texts) == 2 else texts[0], padding=None, truncation=cut)
        assert (tokens.ids().tolist(), tokens.type_ids().tolist()) == (expected.ids, expected.type_ids)
