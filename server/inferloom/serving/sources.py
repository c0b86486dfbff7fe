"""Turns what someone typed into named model versions and the places they are read from. Loads nothing."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar, cast
from urllib.parse import unquote

from inferloom.errors import InvalidArgumentError, NotFoundError
from inferloom.serving import triton_folder
from inferloom.serving.buckets import BUCKET_PREFIXES, BucketPath
from inferloom_client.v1.open_inference_pb2 import ModelConfig

HUB_PREFIX = "hf://"
MODEL_FILE = "model.onnx"
SETTINGS_FILE = "model.toml"
# Holds the name of a kept upload, which is a client's text and so is never part of a path.
NAME_FILE = "name.txt"

Progress = Callable[[str, int, int], None]
"""Called with (stage, done, total) as a load goes on. It may raise, to abandon the load."""

_MAX_NAME_LENGTH = 256
_URLS = "hf://org/repo, s3://bucket/path, gs://bucket/path or az://container/path"
_VERSION = re.compile(r"[0-9]{1,18}")
_HUB_ADDRESS = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/pr/[0-9]+|[^/]+))?(?:/(.*))?")


@dataclass(frozen=True)
class HubFile:
    """A model on the Hugging Face hub. With no `file`, the repository's obvious one."""

    repository: str
    revision: str | None
    file: str | None

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"{HUB_PREFIX}{self.repository}{revision}" + (f"/{self.file}" if self.file else "")


Location = Path | HubFile | BucketPath
_Path = TypeVar("_Path", Path, BucketPath)


@dataclass(frozen=True)
class Source:
    """One version of one model. With no `version`, it replaces the highest that is being served."""

    name: str
    version: int | None
    location: Location
    is_kept_upload: bool = False
    # A client's settings, which replace those in the model's own file.
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)
    # JSON from a client, in place of the model's config.pbtxt.
    config: str | None = field(default=None, compare=False)


Place = tuple[str | None, Location]
"""One SOURCE argument: its NAME, if it has one, and where it points."""


def split_name(text: str) -> tuple[str | None, str]:
    """NAME and SOURCE of `NAME=SOURCE`. An existing path such as `epoch=3.onnx` is not split."""
    name, equals, rest = text.partition("=")
    if not equals or text.startswith((HUB_PREFIX, *BUCKET_PREFIXES)) or os.path.exists(text):
        return None, text
    return check_name(name), rest


def expand(texts: Iterable[str]) -> list[Source]:
    """Everything that the command line's SOURCE arguments name."""
    return gather(parse(texts))


def parse(texts: Iterable[str]) -> list[Place]:
    return [(name, locate(text)) for name, text in map(split_name, texts)]


def gather(places: Iterable[Place]) -> list[Source]:
    """What is at those places now. A kept upload replaces another source of its version, as it did when it came."""
    found: dict[Source, None] = {}
    for name, location in places:
        found |= dict.fromkeys(_find(location) if name is None else find_model(name, None, location))
    kept = {(source.name, source.version): source for source in found if source.is_kept_upload}
    others = [source for source in found if not source.is_kept_upload]
    _refuse_clashes(others)
    return [source for source in others if (source.name, number(source)) not in kept] + list(kept.values())


def number(source: Source) -> int:
    """The version of one of the operator's sources."""
    return 1 if source.version is None else source.version


def upload_folder_name(name: str) -> str:
    return "upload-" + hashlib.sha256(name.encode()).hexdigest()[:32]


def locate(text: str) -> Location:
    """What `text` points at, without looking there."""
    if not text or "\0" in text:
        raise InvalidArgumentError(f"{text!r} is not a source; give an ONNX file, a folder, or {_URLS}")
    if text.startswith(HUB_PREFIX):
        if not (address := _HUB_ADDRESS.fullmatch(text)):
            raise InvalidArgumentError(f"{text} is not of the form hf://org/repo[@revision][/file.onnx]")
        return HubFile(address[1], address[2] and unquote(address[2]), address[3] or None)
    if text.startswith(BUCKET_PREFIXES):
        return BucketPath.parse(text)
    if "://" in text:
        raise InvalidArgumentError(f"{text} is not a source; a URL must be {_URLS}")
    return absolute(text)


def absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def find_model(name: str, version: int | None, location: Location) -> list[Source]:
    """The versions of the one model at `location`, to be served as `name`."""
    check_name(name)
    try:
        found = _find(location)
        if not found:
            raise NotFoundError(f"{location} holds no ONNX file, and no <version>/{MODEL_FILE}")
    except (InvalidArgumentError, NotFoundError) as error:
        raise type(error)(f"{name}: {error}") from None
    if len(names := sorted({source.name for source in found})) > 1:
        raise InvalidArgumentError(f"{name}: {location} holds several models ({', '.join(names)}); name one of them")
    _refuse_clashes(found)
    if version is not None:
        found = [replace(source, version=version) for source in found if source.version in (None, version)]
        if not found:
            raise NotFoundError(f"{name}: {location} has no version {version}")
    return [replace(source, name=name, is_kept_upload=False) for source in found]


def default_name(location: Location) -> str:
    """A file's stem, or for model.onnx the name of its folder or hub repository."""
    if not isinstance(location, HubFile):
        return (location.name == MODEL_FILE and location.parent.name) or location.stem
    file = PurePosixPath(location.file or MODEL_FILE)
    return location.repository.partition("/")[2] if file.name == MODEL_FILE else file.stem


def settings_files(file: _Path) -> list[_Path]:
    """Where a model's settings may be. A later file overrides an earlier one."""
    own, home = file.with_suffix(".toml"), home_of(file)
    return [own] if home == file.parent else [home / SETTINGS_FILE, own]


def config_files(file: _Path) -> list[_Path]:
    """Where a model's config.pbtxt may be. The first that exists counts."""
    home = home_of(file)
    folders = [file.parent] * (file.name == MODEL_FILE) + [home] * (home != file.parent)
    return [folder / triton_folder.CONFIG_FILE for folder in folders]


def home_of(file: _Path) -> _Path:
    """The folder that holds a model's versions, or if it has none, its file."""
    folder = file.parent.parent if file.name == MODEL_FILE and file.parent.suffix == ".onnx" else file.parent
    if is_version(folder.name) and (file.name == MODEL_FILE or (folder.parent / triton_folder.CONFIG_FILE).is_file()):
        return folder.parent
    return file.parent


def find_versions(home: _Path, config: ModelConfig | None) -> list[Source]:
    """Those that `config` chooses, or all. Triton lets model.onnx be a folder, which holds it and its data."""
    files: list[tuple[int, _Path]] = []
    for folder in _entries(home):
        file = folder / ((config and Path(config.default_model_filename).name) or MODEL_FILE)
        if is_version(folder.name):
            files += [(int(folder.name), each) for each in (file, file / MODEL_FILE) if each.is_file()]
    if config and not triton_folder.is_onnx(config):
        # Loading it says why it is not served.
        return [Source(home.name, 1, home / "1" / MODEL_FILE)]
    numbers = [version for version, _ in files]
    chosen = triton_folder.chosen_versions(config, numbers) if config else numbers
    return [_version_source(home, version, file) for version, file in files if version in chosen]


def is_version(name: str) -> bool:
    return _VERSION.fullmatch(name) is not None


def check_name(name: str) -> str:
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise InvalidArgumentError(
            f"{name[:_MAX_NAME_LENGTH]!r} is not a model name; use 1 to {_MAX_NAME_LENGTH} printable characters"
        )
    return name


def _find(location: Location) -> list[Source]:
    if isinstance(location, HubFile):
        return [Source(default_name(location), None, location)]
    if isinstance(location, BucketPath):
        return _find_at(location.seen_anew(with_all_below=True))
    return _find_at(location)


def _find_at(path: _Path) -> list[Source]:
    try:
        if path.is_dir():
            return list(_search_folder(path))
        if not path.is_file():
            raise NotFoundError(f"there is no file or folder {path}")
        return [Source(default_name(path), None, path)]
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {error.filename}: {error.strerror}") from None


def _search_folder(folder: _Path) -> Iterator[Source]:
    """A folder holds name.onnx, name/model.onnx and name/<version>/model.onnx, or is itself one such `name`."""
    yield from find_versions(folder, _peek(folder))
    for entry in _entries(folder):
        if entry.suffix == ".onnx" and entry.is_file():
            yield Source(default_name(entry), None, entry)
        elif is_version(entry.name) and (
            (entry / MODEL_FILE).exists() or (folder / triton_folder.CONFIG_FILE).exists()
        ):
            continue
        # A volume's lost+found cannot be read, and is no reason to serve nothing.
        elif entry.is_dir() and entry.name != "lost+found":
            if (entry / MODEL_FILE).is_file():
                yield Source(entry.name, None, entry / MODEL_FILE)
            yield from find_versions(entry, _peek(entry))


def _peek(folder: _Path) -> ModelConfig | None:
    # It only joins a name to the folder and reads that, which a bucket's path does too.
    return triton_folder.peek(cast(Any, folder))


def _version_source(home: _Path, version: int, file: _Path) -> Source:
    if isinstance(home, Path) and home.name.startswith("upload-") and (home / NAME_FILE).is_file():
        name = (home / NAME_FILE).read_text("utf-8", errors="replace")
        if upload_folder_name(name) == home.name:
            return Source(name, version, file, is_kept_upload=True)
    return Source(home.name, version, file)


def _entries(folder: _Path) -> list[_Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))


def _refuse_clashes(sources: list[Source]) -> None:
    seen: dict[str, list[Source]] = {}
    for source in sources:
        for other in seen.setdefault(check_name(source.name), []):
            if source.version in (None, other.version) or other.version is None:
                raise InvalidArgumentError(
                    f"{source.name}: both {other.location} and {source.location} have this name; "
                    "give one another with NAME=SOURCE"
                )
        seen[source.name].append(source)
