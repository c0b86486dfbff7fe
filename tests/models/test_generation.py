"""Decoders from both exporters, through a server, against transformers and ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks import inputs, programs, tools
from benchmarks.peers import onnx_runtime
from benchmarks.tools import FILES
from benchmarks.tools.environments import GENAI, OPTIMUM
from benchmarks.tools.language import SMOLLM, decoder_feeds
from inferloom.generation import Generator, Limits, Stream
from inferloom_client import Client
from tests.generation.networks import Greedy, load_decoder
from tests.server_process import serve

pytestmark = pytest.mark.models

COUNT = 40
STORY = inputs.PROSE.read_text()
# The second is longer than a page, and than the seeded models' sliding windows.
PROMPTS = [{"prompt": "One winter a storm"}, {"prompt": STORY[:330]}]
QUESTION = {"role": "user", "content": "What is a lighthouse for?"}
CHATS = [
    {"messages": [QUESTION]},
    {
        "messages": [
            {"role": "system", "content": "Answer at length."},
            QUESTION,
            {"role": "assistant", "content": "It warns ships."},
            {"role": "user", "content": " Of what?\nTell me in a café \U0001f6a2"},
        ]
    },
]
PRETRAINED = {
    "smollm": {"source": SMOLLM, "count": COUNT, "requests": PROMPTS + CHATS},
    "distilgpt2": {"source": "distilbert/distilgpt2", "count": COUNT, "requests": PROMPTS},
}
FROM_BOTH = ["qwen2", "qwen3", "phi3", "gemma2", "granite", "phi"]
# The builder leaves out Mistral's window, and fails on Gemma 3 with this release of transformers.
FROM_OPTIMUM = ["mistral", "gemma3_text", "gpt_neox", "gptj", "gpt_neo", "opt", "falcon", "gpt_bigcode", "bloom"]
FROM_OPTIMUM += ["mpt", "olmo2", "stablelm"]
UNPAGED = ["bloom", "gpt_neo"]
SEEDED = [(name, "optimum") for name in FROM_BOTH + FROM_OPTIMUM] + [(name, "genai") for name in FROM_BOTH]


def script(name):
    return Path(tools.__file__).with_name("scripts").joinpath(name).read_text()


def by_transformers(cases):
    def decode(folder):
        folder.mkdir()
        (folder / "cases.json").write_text(json.dumps(cases))
        OPTIMUM.run("decode_greedily.py", folder / "cases.json", folder / "answers.json")

    folder = programs.once("greedy-tokens", [json.dumps(cases), script("decode_greedily.py")], decode)
    return json.loads((folder / "answers.json").read_text())


@pytest.fixture(scope="module")
def seeded():
    """The models' folder, and transformers' answers."""

    def make(folder):
        OPTIMUM.run("seed_decoders.py", inputs.PROSE, folder)
        places = [folder / name / kind for name in FROM_BOTH for kind in ("original", "genai")]
        GENAI.run("build_decoder.py", "fp32", *places)

    folder = programs.once("seeded-decoders", [STORY, script("seed_decoders.py"), *FROM_BOTH], make)
    sources = {name: str(folder / name / "original") for name in FROM_BOTH + FROM_OPTIMUM}
    cases = {name: {"source": source, "count": COUNT, "requests": PROMPTS} for name, source in sources.items()}
    return folder, by_transformers(cases)


@pytest.fixture(scope="module")
def server():
    with serve("--backends", "cpu,reference") as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


def greedy(client, **request):
    """The tokens, and their log-probabilities."""
    pieces = list(client.generate("m", **request, max_tokens=COUNT, temperature=0, ignore_eos=True, logprobs=1))
    tokens = [token for piece in pieces for token in piece.token_ids]
    return tokens, [each.logprob for piece in pieces for each in piece.logprobs]


@pytest.mark.parametrize("name", ["smollm-optimum", "smollm-genai", "distilgpt2-optimum"])
def test_pretrained_decoders_give_transformers_tokens(client, name):
    model = name.partition("-")[0]
    assert not client.load("m", FILES[name].path()).slow_reason
    for request, expected in zip(PRETRAINED[model]["requests"], by_transformers(PRETRAINED)[model], strict=True):
        tokens, logprobs = greedy(client, **request)
        assert tokens == expected["tokens"]
        # Only the very same ids in the prompt give the very same bits.
        assert logprobs == greedy(client, prompt=expected["prompt"])[1]


@pytest.mark.parametrize(("name", "exporter"), SEEDED)
def test_other_architectures_give_transformers_tokens(client, seeded, name, exporter):
    folder, answers = seeded
    reason = client.load("m", folder / name / exporter / "model.onnx").slow_reason
    for expected in answers[name]:
        assert greedy(client, prompt=expected["prompt"])[0] == expected["tokens"]
    assert bool(reason) == (name in UNPAGED), reason


class Dictation(Greedy):
    """Takes the tokens of a text, whatever the logits."""

    def __init__(self, tokens):
        super().__init__(len(tokens))
        self.tokens = tokens

    def choose(self, logits):
        return None if super().choose(logits) is None else self.tokens[len(self.rows) - 1]


def perplexity(logits, tokens):
    logits = np.asarray(logits, np.float64)
    return np.exp(np.mean(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(tokens)), tokens]))


@pytest.mark.parametrize("name", ["smollm-genai-int4", "smollm-q4"])
def test_perplexity_in_four_bits_is_onnx_runtimes(name):
    """In process, since no request can dictate its tokens. Some are read as a prompt, and the rest one by one."""
    file, start = FILES[name].path(), 32
    feeds = decoder_feeds(file, 256, 0)
    tokens, theirs = feeds["input_ids"][0].tolist(), onnx_runtime(file, 1)(feeds)["logits"][0, start - 1 : -1]
    decoder, reader = load_decoder(file), Dictation(tokens[start:])
    Generator(decoder, Limits()).submit(Stream(tokens[:start], reader))
    assert reader.ended.wait(300) and reader.errors == [None] and not decoder.reason
    assert perplexity(reader.rows, tokens[start:]) == pytest.approx(perplexity(theirs, tokens[start:]), rel=0.02)
