"""The `weights` setting: a checkpoint whose weights replace those in a model's own file."""

import tomllib
from pathlib import Path
from typing import Any

from inferloom.runtime.loaders import Checkpoint
from inferloom.serving.sources import absolute

EXPECTED = 'a file such as "tuned.safetensors", or a table of file, only and names'


def fits(value: Any) -> bool:
    if type(value) is not dict:
        return type(value) is str and "\0" not in value
    only, names = value.get("only", []), value.get("names", {})
    if type(only) is not list or type(names) is not dict or value.keys() - {"file", "only", "names"}:
        return False
    return all(type(text) is str and fits(text) for text in (value.get("file"), *only, *names.values()))


def from_setting(value: Any, folder: Path) -> Checkpoint:
    """A relative path starts from `folder`."""
    table = value if isinstance(value, dict) else {}
    return Checkpoint(_path(value, folder), table.get("names"), table.get("only"))


def named_in(settings_file: Path) -> list[Path]:
    """The checkpoint that it names, if any. If it is unreadable or damaged, loading its model will say how."""
    try:
        value = tomllib.loads(settings_file.read_text("utf-8-sig")).get("weights")
    except (OSError, ValueError):
        return []
    return [_path(value, settings_file.parent)] if fits(value) else []


def _path(value: Any, folder: Path) -> Path:
    text = value["file"] if isinstance(value, dict) else value
    return absolute(text) if text.startswith("~") else folder / text
