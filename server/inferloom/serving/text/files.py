"""Reads the files that come with a model. Only the keys that have a say in an answer are looked at."""

from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np
import safetensors.numpy

from inferloom.errors import InvalidArgumentError
from inferloom.graph.weights import LFS_POINTER
from inferloom.serving.json_text import decode_json, to_text
from inferloom_client.companions import find_companions

_Shape = TypeVar("_Shape")


class NetworkConfig(msgspec.Struct):
    """config.json"""

    architectures: list[str] | None = None
    model_type: str | None = None
    problem_type: str | None = None
    id2label: dict[int, str | int] | None = None
    hidden_size: int | None = None
    dim: int | None = None
    d_model: int | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None


class TokenizerConfig(msgspec.Struct):
    """tokenizer_config.json"""

    # transformers writes 1e30 for no limit.
    model_max_length: float | None = None
    truncation_side: Literal["left", "right"] = "right"


class SentenceConfig(msgspec.Struct):
    """sentence_bert_config.json"""

    max_seq_length: int | None = None
    do_lower_case: bool = False


class LibraryConfig(msgspec.Struct):
    """config_sentence_transformers.json"""

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class Module(msgspec.Struct):
    """An entry of modules.json."""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


class DenseConfig(msgspec.Struct):
    activation_function: str = "Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"


class Companions:
    """Raises InvalidArgumentError, naming the file. A name is only ever looked up among the files that were found."""

    def __init__(self, model_file: Path) -> None:
        self._files = find_companions(model_file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def text(self, name: str) -> str:
        return to_text(self._read(name), name)

    def json(self, name: str, shape: type[_Shape]) -> _Shape:
        return decode_json(self.text(name), shape, name)

    def optional(self, name: str, shape: type[_Shape]) -> _Shape:
        """A file that is absent says nothing."""
        return self.json(name, shape) if name in self else shape()

    def weights(self, name: str) -> dict[str, np.ndarray[Any, Any]]:
        try:
            return safetensors.numpy.load(self._read(name))
        except (safetensors.SafetensorError, KeyError) as error:
            raise InvalidArgumentError(f"{name} cannot be read: {error}") from None

    def _read(self, name: str) -> bytes:
        if name not in self._files:
            raise InvalidArgumentError(f"there is no {name} beside its ONNX file")
        try:
            content = self._files[name].read_bytes()
        except OSError as error:
            raise InvalidArgumentError(f"{name} cannot be read: {error.strerror}") from None
        if content.startswith(LFS_POINTER):
            raise InvalidArgumentError(f"{name} is a Git LFS pointer, not the file itself; run `git lfs pull`")
        return content
