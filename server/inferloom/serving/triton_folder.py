"""Reads a model's folder as Triton lays it out: NAME/config.pbtxt, beside NAME/<version>/model.onnx."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format

from inferloom.errors import InvalidArgumentError, UnsupportedError
from inferloom_client.external_data import check_location
from inferloom_client.v1.open_inference_pb2 import ModelConfig

CONFIG_FILE = "config.pbtxt"
ONNX_PLATFORM, ONNX_BACKEND = "onnxruntime_onnx", "onnxruntime"

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.+-]+|\S""")
_LINE_END = re.compile(r"\r\n?|\n")
_RAGGED_FIELDS = ("batch_input", "batchInput", "batch_output", "batchOutput", "input.allow_ragged_batch")
_OPENERS, _CLOSERS = ("{", "<", "["), ("}", ">", "]")


@dataclass(frozen=True, eq=False)
class TritonConfig:
    """A configuration, with the files that it names: `labels` by output, and `initial_states` by input."""

    message: ModelConfig
    ignored: Sequence[str]
    labels: Mapping[str, Sequence[str]]
    initial_states: Mapping[str, bytes]

    @property
    def is_ragged(self) -> bool:
        return any(field in _RAGGED_FIELDS for field in self.ignored)


def read_config(folder: Path, as_json: str | None = None) -> TritonConfig:
    """The folder's configuration, or one that a client sent in its place. Its errors name neither model nor file."""
    message, ignored = _parse_text(_read_text(folder / CONFIG_FILE)) if as_json is None else parse_json(as_json)
    if not is_onnx(message):
        kind = message.backend or message.platform
        raise UnsupportedError(f"it is for Triton's {kind!r} back end, and only ONNX models are served")
    labels = {
        output.name: _LINE_END.split(_read_text(_inside(folder, output.label_filename)))
        for output in message.output
        if output.label_filename
    }
    initial_states = {
        state.input_name: _read(_inside(folder / "initial_state", initial.data_file))
        for state in message.sequence_batching.state
        for initial in state.initial_state
        if initial.data_file
    }
    return TritonConfig(message, ignored, labels, initial_states)


def peek(folder: Path) -> ModelConfig | None:
    """For finding versions. None if it is missing, or is damaged, which loading the model will report."""
    try:
        return _parse_text(_read_text(folder / CONFIG_FILE))[0]
    except InvalidArgumentError:
        return None


def is_onnx(config: ModelConfig) -> bool:
    if config.default_model_filename.endswith(".onnx"):
        return True
    return config.platform in ("", ONNX_PLATFORM) and config.backend in ("", ONNX_BACKEND)


def chosen_versions(config: ModelConfig, present: Sequence[int]) -> list[int]:
    """With no policy, Triton serves the latest alone."""
    policy = config.version_policy
    if policy.HasField("all"):
        return list(present)
    if policy.HasField("specific"):
        return [version for version in present if version in policy.specific.versions]
    return sorted(present)[-(policy.latest.num_versions or 1) :]


def parse_json(text: str) -> tuple[ModelConfig, list[str]]:
    try:
        fields = json.loads(text)
        message = json_format.ParseDict(fields, ModelConfig(), ignore_unknown_fields=True)
        known = {name for field in ModelConfig.DESCRIPTOR.fields for name in (field.name, field.json_name)}
        return message, [name for name in fields if name not in known]
    except (ValueError, TypeError, RecursionError, json_format.ParseError) as error:
        raise InvalidArgumentError(f"it is not a model configuration in JSON: {error}") from None


def _parse_text(text: str) -> tuple[ModelConfig, list[str]]:
    """Fields that do not apply are blanked out first. protobuf can skip them, but not every kind, and says nothing."""
    ignored: dict[str, None] = {}
    for path, start, end in _unknown_fields([each for each in _TOKEN.finditer(text) if not each[0].startswith("#")]):
        ignored[path] = None
        text = text[:start] + re.sub(r"\S", " ", text[start:end]) + text[end:]
    try:
        return text_format.Parse(text, ModelConfig()), list(ignored)
    except text_format.ParseError as error:
        raise InvalidArgumentError(f"it is not valid protobuf text: {error}") from None


def _unknown_fields(tokens: list[re.Match[str]]) -> Iterator[tuple[str, int, int]]:
    """The name and span of each. It stops where the text is damaged, and leaves the rest for the parser to refuse."""
    words = [*(token[0] for token in tokens), "", ""]
    # For each open brace: its message, and the latest field seen in it.
    messages: list[Any] = [ModelConfig.DESCRIPTOR]
    path, position = [""], 0
    while (word := words[position]) and messages and messages[-1]:
        fields, start, position = messages[-1].fields_by_name, position, position + 1
        if word in ("{", "<"):
            messages.append(fields[path[-1]].message_type if path[-1] in fields else None)
            path.append("")
        elif word in ("}", ">"):
            del messages[-1], path[-1]
        elif word.isidentifier() and words[position] in (":", *_OPENERS):
            path[-1] = word
            if word not in fields:
                if (end := _end_of_value(words, position + (words[position] == ":"))) is None:
                    return
                position = end + (words[end] in (",", ";"))
                yield ".".join(path), tokens[start].start(), tokens[position - 1].end()


def _end_of_value(words: list[str], start: int) -> int | None:
    depth = 0
    for position in range(start, len(words) - 2):
        depth += (words[position] in _OPENERS) - (words[position] in _CLOSERS)
        # Strings in a row are one value.
        if depth <= 0 and not words[position + 1].startswith(("'", '"')):
            return None if depth else position + 1
    return None


def _inside(folder: Path, name: str) -> Path:
    try:
        return folder / check_location(name)
    except ValueError:
        raise InvalidArgumentError(f"{name!r} is not inside the model's folder") from None


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {file.name}: {error.strerror}") from None


def _read_text(file: Path) -> str:
    try:
        return _read(file).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"{file.name} is not UTF-8 text; save it as UTF-8") from None
