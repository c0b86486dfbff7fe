"""What a decoder's files say about generating, whether transformers and optimum wrote them or the genai builder."""

from typing import Any

import msgspec

from inferloom.errors import InvalidArgumentError
from inferloom.generation.sampling import Sampling
from inferloom.serving.text.files import Companions

_USUAL_CONTEXT, _NO_CONTEXT = 2048, 10**9
_Ids = int | list[int] | None


class _Network(msgspec.Struct):
    """config.json, or `model` in genai_config.json"""

    context_length: int | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    max_seq_len: int | None = None
    seq_length: int | None = None
    eos_token_id: _Ids = None
    text_config: "_Network | None" = None

    @property
    def context(self) -> int | None:
        own = self.context_length or self.max_position_embeddings or self.n_positions or self.max_seq_len
        return own or self.seq_length or (self.text_config.context if self.text_config else None)


class _Search(msgspec.Struct):
    """generation_config.json, or `search` in genai_config.json"""

    eos_token_id: _Ids = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


class _Genai(msgspec.Struct):
    model: _Network = msgspec.field(default_factory=_Network)
    search: _Search = msgspec.field(default_factory=_Search)


class _AddedToken(msgspec.Struct):
    content: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Tokenizer(msgspec.Struct):
    """tokenizer_config.json, special_tokens_map.json or chat_template.json"""

    model_max_length: float | None = None
    chat_template: str | list[_NamedTemplate] | None = None
    bos_token: str | _AddedToken | None = None
    eos_token: str | _AddedToken | None = None
    unk_token: str | _AddedToken | None = None
    sep_token: str | _AddedToken | None = None
    pad_token: str | _AddedToken | None = None


class DecoderFiles:
    """Raises InvalidArgumentError, naming the file."""

    def __init__(self, files: Companions) -> None:
        network, genai = files.optional("config.json", _Network), files.optional("genai_config.json", _Genai)
        has_own = "generation_config.json" in files
        search = files.json("generation_config.json", _Search) if has_own else genai.search
        tokenizer = files.optional("tokenizer_config.json", _Tokenizer)
        stated = (genai.model.context, network.context, tokenizer.model_max_length)
        self.context = int(next((each for each in stated if each and 0 < each < _NO_CONTEXT), _USUAL_CONTEXT))
        ends = (each.eos_token_id for each in (search, genai.model, network, network.text_config) if each)
        ids = next((each for each in ends if each is not None), [])
        self.end_ids = {ids} if isinstance(ids, int) else set(ids)
        self.sampling = _sampling(search, "generation_config.json" if has_own else "genai_config.json")
        self.special_tokens = {
            name: token if isinstance(token, str) else token.content
            for source in (files.optional("special_tokens_map.json", _Tokenizer), tokenizer)
            for name, token in msgspec.structs.asdict(source).items()
            if name.endswith("_token") and token is not None
        }
        self.chat_template = _chat_template(files, tokenizer)


def _sampling(search: _Search, file: str) -> dict[str, Any]:
    names = ("repetition_penalty", *(("temperature", "top_k", "top_p", "min_p") if search.do_sample else ()))
    stated = {name: value for name in names if (value := getattr(search, name)) is not None}
    try:
        Sampling(**stated)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{file}: {error}") from None
    return stated


def _chat_template(files: Companions, tokenizer: _Tokenizer) -> str | None:
    if "chat_template.jinja" in files:
        return files.text("chat_template.jinja")
    found = tokenizer.chat_template or files.optional("chat_template.json", _Tokenizer).chat_template
    if isinstance(found, list):
        return next((each.template for each in found if each.name == "default"), None)
    return found
