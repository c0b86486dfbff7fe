"""What a decoder's files say, and the text of a tokeniser that marks the starts of words."""

import json

import pytest

from inferloom.errors import InvalidArgumentError
from inferloom.serving.text.decoder_files import DecoderFiles
from inferloom.serving.text.files import Companions
from inferloom.serving.text.tokeniser import Vocabulary
from inferloom.serving.text.transcript import Transcript
from tests.chat import tiny

_PIECES = ["<s>", "\u2581", "a", "\u2581a", "\u2581cat", "s", "<0xE7>", "<0x8C>", "<0xAB>"]


def sentencepiece():
    steps = [
        {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return tiny.tokenizer() | {
        "added_tokens": [tiny.tokenizer()["added_tokens"][0] | {"id": 0}],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "first", "split": False},
        "post_processor": None,
        "decoder": {"type": "Sequence", "decoders": steps},
        "model": {"type": "BPE", "vocab": {piece: id for id, piece in enumerate(_PIECES)}, "merges": [["\u2581", "a"]]},
    }


@pytest.mark.parametrize(("continues", "first"), [(False, "cat"), (True, " cat")])
def test_spaces_and_characters_survive_being_decoded_token_by_token(continues, first):
    transcript = Transcript(Vocabulary(json.dumps(sentencepiece())), (), continues)
    parts = [*map(transcript.add, [4, 5, 0, 3, 1, 6, 7, 8, 4, 99, 6]), transcript.finish()]
    assert parts == [first, "s", "", " a", " ", "", "", "\u732b", " cat", "", "", "\ufffd"]


def read(folder, files):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return DecoderFiles(Companions(folder / "model.onnx"))


def test_sampling_values_count_only_if_the_model_samples(tmp_path):
    search = {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.1}
    assert read(tmp_path, {"genai_config.json": {"search": search}}).sampling == {"repetition_penalty": 1.1}
    assert read(tmp_path, {"generation_config.json": search | {"do_sample": True}}).sampling == search
    with pytest.raises(InvalidArgumentError, match=r"generation_config\.json: top_p is 2"):
        read(tmp_path, {"generation_config.json": {"do_sample": True, "top_p": 2}})


def test_older_spellings(tmp_path):
    templates = [{"name": "tool_use", "template": "b"}, {"name": "default", "template": "a"}]
    files = {
        "generation_config.json": {},
        "config.json": {"n_positions": 77, "eos_token_id": 0},
        "tokenizer_config.json": {"chat_template": templates, "model_max_length": 1e30},
        "special_tokens_map.json": {"bos_token": {"content": "<s>"}},
    }
    found = read(tmp_path, files)
    assert (found.context, found.end_ids, found.chat_template) == (77, {0}, "a")
    assert found.special_tokens == {"bos_token": "<s>"}
