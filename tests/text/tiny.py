"""Tiny text models, laid out as exporters leave them, and what each should answer."""

import json
import string

import numpy as np

from tests.server import graphs

WIDTH, POSITIONS = 6, 24
_SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
VOCABULARY = {token: id for id, token in enumerate([*_SPECIALS, *string.ascii_letters, "\u00e9", "\u732b"])}
LABELS = ["sad", "caf\u00e9", "glad"]

_random = np.random.default_rng(0)
_WORDS, _PLACES, _KINDS = (
    _random.standard_normal((rows, WIDTH), np.float32) for rows in (len(VOCABULARY), POSITIONS, 2)
)
_MIX, _SCORES = _random.standard_normal((2, WIDTH, WIDTH), np.float32) / 3

_ENCODER = """
    length = Shape(input_ids)
    count = Gather(length, one)
    places = Range(zero, count, one)
    [word] a = Gather(words, input_ids)
    b = Gather(positions, places)
    c = Gather(kinds, token_type_ids)
    seen = Cast<to=1>(attention_mask)
    share = Einsum<equation="bs,bsw->bsw">(seen, a)
    d = Sum(share, b, c)
    e = MatMul(d, mix)
    last_hidden_state = Tanh(e)
"""
_INPUTS = ", ".join(f"int64[batch, sequence] {name}" for name in ("input_ids", "attention_mask", "token_type_ids"))
_WEIGHTS = {
    "words": _WORDS,
    "positions": _PLACES,
    "kinds": _KINDS,
    "mix": _MIX,
    "zero": np.array(0),
    "one": np.array(1),
}


def encoder(opset=21):
    text = f"g ({_INPUTS}) => (float[batch, sequence, {WIDTH}] last_hidden_state) {{ {_ENCODER} }}"
    return graphs.parse(text, opset, **_WEIGHTS)


def scorer(count, output="logits"):
    head = f"pooled = ReduceMean<axes=[1], keepdims=0>(last_hidden_state)\n{output} = MatMul(pooled, scores)"
    text = f"g ({_INPUTS}) => (float[batch, {count}] {output}) {{ {_ENCODER} {head} }}"
    return graphs.parse(text, 17, **_WEIGHTS, scores=_SCORES[:, :count].copy())


def hidden(*texts):
    """Of one text or a pair, whose words are single letters."""
    ids, kinds = [VOCABULARY["[CLS]"]], [0]
    for kind, text in enumerate(texts):
        ids += [VOCABULARY.get(word, VOCABULARY["[UNK]"]) for word in [*text.split(), "[SEP]"]]
        kinds += [kind] * (len(ids) - len(kinds))
    return np.tanh((_WORDS[ids] + _PLACES[: len(ids)] + _KINDS[kinds]) @ _MIX)


def logits(count, *texts):
    return hidden(*texts).mean(0) @ _SCORES[:, :count]


def unit(vector):
    return vector / np.linalg.norm(vector)


def tokenizer():
    """Like all-MiniLM-L6-v2's, it asks for padding and truncation that must not be applied."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    return {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 5, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 16}, "direction": "Right", "pad_to_multiple_of": None}
        | {"pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"},
        "added_tokens": [{"id": id, "content": token} | flags for id, token in enumerate(_SPECIALS)],
        "normalizer": None,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
        "decoder": None,
        "model": {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
        | {"max_input_chars_per_word": 100, "vocab": VOCABULARY},
    }


def modules(*kinds):
    listed = [("", "Transformer"), *((f"{index}_{kind}", kind) for index, kind in enumerate(kinds, 1))]
    return {"modules.json": [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in listed]}


def write(folder, model, files=None, place="model.onnx"):
    """`files` holds bytes or what becomes JSON, by path. None leaves a file out. Gives the ONNX file."""
    usual = {"tokenizer.json": tokenizer(), "config.json": {"max_position_embeddings": POSITIONS}}
    for name, content in (usual | (files or {})).items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return graphs.save(model, folder / place)
