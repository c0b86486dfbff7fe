"""Tells whether a model's files have changed, without reading its weights."""

import functools
from pathlib import Path
from typing import NamedTuple

from inferloom.serving.checkpoints import named_in
from inferloom.serving.sources import config_files, settings_files
from inferloom_client.companions import find_companions
from inferloom_client.external_data import external_locations


class _State(NamedTuple):
    size: int
    modified: int
    inode: int


class Stamp(NamedTuple):
    """The state of the ONNX file with its external data, and of all else that a load reads. None is a missing file."""

    weights: tuple[_State | None, ...]
    settings: tuple[_State, ...]

    @property
    def size(self) -> int:
        return sum(state.size for state in self.weights if state)

    @property
    def modified(self) -> int:
        """When its weights last changed, in seconds since 1970."""
        return max((state.modified for state in self.weights if state), default=0) // 10**9


def stamp(file: Path) -> Stamp:
    """Blocks."""
    own, settings = _state(file), {each: _state(each) for each in settings_files(file)}
    checkpoints = [path for each, state in settings.items() if state for path in _checkpoints(each, state)]
    companions = [path for _, path in sorted(find_companions(file).items())]
    return Stamp(
        (own, *map(_state, _data_files(file, own))),
        # Only those that exist, so that an upload keeps its stamp when it moves to where more are looked for.
        tuple(filter(None, (*settings.values(), *map(_state, checkpoints + config_files(file) + companions)))),
    )


@functools.lru_cache(maxsize=4096)
def _checkpoints(settings_file: Path, state: _State) -> list[Path]:
    return named_in(settings_file)


@functools.lru_cache(maxsize=4096)
def _data_files(file: Path, state: _State | None) -> list[Path]:
    """Remembered for each `state` of the file. If it is unreadable or damaged, loading it will say how."""
    try:
        return [file.parent / location for location in external_locations(file)]
    except (OSError, ValueError):
        return []


def _state(file: Path) -> _State | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return _State(status.st_size, status.st_mtime_ns, status.st_ino)
