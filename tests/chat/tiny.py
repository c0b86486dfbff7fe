"""Small seeded decoders with a tokeniser of bytes, laid out as exporters leave them."""

from tests.generation.networks import VOCABULARY, decoder
from tests.text.tiny import write as write_files

CONTEXT = 1024
# Tokens, layers, keys and values, heads, their size, float32.
PAGE_BYTES = 64 * 2 * 2 * 2 * 16 * 4
BOS, EOS, END_OF_TURN = 256, 257, 258
SPECIALS = ["<s>", "</s>", "<|end|>"]
# Tokens of several bytes, which no text is split into. The network's last few ids have no token at all.
WORDS = [b" the", b" cat", b"\n\n", b"   ", b'": "', b"\xe7\x8c", b"\xab!", b"END", b"ing"]
TEMPLATE = """{{ bos_token }}{% for message in messages %}
{% if message.role not in ("system", "user", "assistant") %}{{ raise_exception("no such role") }}{% endif %}
{{ message.role }}: {{ message.content }}<|end|>{% endfor %}
{% if add_generation_prompt %}assistant: {% endif %}"""
# With these biases it writes only small letters, which are tokenised again as they were generated.
LETTERS = dict.fromkeys(range(ord("a"), ord("z") + 1), 100)

_BYTES = [*(bytes([byte]) for byte in range(256)), *(b"" for _ in SPECIALS), *WORDS]
_BYTES += [b""] * (VOCABULARY - len(_BYTES))


def text_of(ids):
    return b"".join(_BYTES[id] for id in ids).decode(errors="replace")


def chat_ids(messages):
    turns = ([*f"{each['role']}: {each['content']}".encode(), END_OF_TURN] for each in messages)
    return [BOS, *(id for turn in turns for id in turn), *b"assistant: "]


def tokenizer():
    """Byte-level, as GPT-2's. Like Llama's, it puts a BOS before a text."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    letters = {byte: chr(byte) for byte in shown} | {byte: chr(256 + n) for n, byte in enumerate(hidden)}
    vocabulary = {"".join(map(letters.get, token)): id for id, token in enumerate(_BYTES) if token}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    first, second = ({"Sequence": {"id": id, "type_id": 0}} for id in "AB")
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    return {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": token} | flags for id, token in enumerate(SPECIALS, BOS)],
        "normalizer": None,
        "pre_tokenizer": level,
        "post_processor": {"type": "TemplateProcessing", "single": [start, first], "pair": [start, first, second]}
        | {"special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}}},
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary | {token: id for id, token in enumerate(SPECIALS, BOS)}}
        | {"merges": []},
    }


def write(folder, spelling="spelt out", files=None, settings=""):
    """With the genai builder's files for its spelling, and otherwise optimum's. Gives the ONNX file."""
    ends, special = {"eos_token_id": [EOS, END_OF_TURN]}, {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    usual = {"tokenizer.json": tokenizer(), "model.toml": settings.encode()}
    if spelling == "grouped":
        usual |= {"config.json": None, "genai_config.json": {"model": {"context_length": CONTEXT} | ends}}
        usual |= {"tokenizer_config.json": special, "chat_template.jinja": TEMPLATE.encode()}
    else:
        usual |= {"config.json": {"max_position_embeddings": CONTEXT, "eos_token_id": EOS}}
        usual |= {"generation_config.json": ends, "tokenizer_config.json": special | {"chat_template": TEMPLATE}}
    return write_files(folder, decoder(spelling), usual | (files or {}))
