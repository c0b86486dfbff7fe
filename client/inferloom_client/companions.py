"""The files that come with an ONNX file and tell how it takes text: its tokeniser, configuration and chat template.

They lie beside it, or one folder up from `onnx/` or a version's folder. They travel with uploads and hub downloads.
"""

import os
import re
from pathlib import Path, PurePath
from typing import TypeVar

TOKENIZER = "tokenizer.json"
# With none of these, a file such as config.json is not taken to be the model's.
KEY_FILES = (TOKENIZER, "generation_config.json", "genai_config.json")

_NAMES = (
    *KEY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "chat_template.jinja",
    "chat_template.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
# sentence-transformers gives each module after the network a folder, such as 1_Pooling.
_MODULE_FILE = re.compile(r"[1-9][0-9]*_\w+/(config\.json|model\.safetensors)")
_INNER_FOLDER = re.compile(r"onnx|[0-9]{1,18}")

_Path = TypeVar("_Path", bound=PurePath)


def folders_of(model_file: _Path) -> list[_Path]:
    """Where they may be. Of two files with one name, the first counts."""
    folder = model_file.parent
    return [folder, folder.parent] if _INNER_FOLDER.fullmatch(folder.name) else [folder]


def is_companion(name: str) -> bool:
    """`name` is a path from one of those folders."""
    return name in _NAMES or _MODULE_FILE.fullmatch(name) is not None


def find_companions(model_file: Path) -> dict[str, Path]:
    """By their paths from their folders. A model with none of KEY_FILES has none."""
    folders = folders_of(model_file)
    if not any(os.path.isfile(folder / name) for folder in folders for name in KEY_FILES):
        return {}
    return {
        name: file
        for folder in reversed(folders)
        for file in (*map(folder.joinpath, _NAMES), *sorted(folder.glob("[1-9]*_*/*")))
        if is_companion(name := file.relative_to(folder).as_posix()) and os.path.isfile(file)
    }
