"""Brings one model's files from a bucket, and tells whether they have changed there. Blocks.

Some of its files are known by their names: settings, Triton's configuration and text files. External data and a
checkpoint are known only from the files that name them, once those have come.
"""

import functools
import os
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path, PurePosixPath

from inferloom.errors import CancelledError, Error, InvalidArgumentError, UnavailableError
from inferloom.serving.buckets import BucketPath
from inferloom.serving.checkpoints import named_in
from inferloom.serving.download_folder import DownloadFolder
from inferloom.serving.object_store import Object
from inferloom.serving.sources import Progress, config_files, home_of, is_version, settings_files
from inferloom_client.companions import KEY_FILES, folders_of, is_companion
from inferloom_client.external_data import external_locations


class Download:
    """The model as one listing saw it, at `path` for as long as this object lives. A file that is missing there is left
    for the load to report. With `has_config`, a client has sent Triton's configuration."""

    def __init__(
        self, name: str, origin: BucketPath, cache: Path, progress: Progress, has_config: bool = False
    ) -> None:
        self.origin = BucketPath(origin.bucket, origin.key)
        self._fetched: set[Object] = set()
        self._done = self._total = 0
        try:
            self._folder = DownloadFolder(cache)
            self.path = self._folder.path / origin.key
            try:
                self.stamp = self._fetch_all(origin.seen_anew(), progress, has_config)
            except BaseException:
                self._folder.delete()
                raise
        except CancelledError:
            raise
        except Error as error:
            raise type(error)(f"{name}: {error}") from None
        except OSError as error:
            raise UnavailableError(f"{name}: cannot store the files of {origin}: {error.strerror}") from None

    def _fetch_all(self, file: BucketPath, progress: Progress, has_config: bool) -> Hashable:
        try:
            self._fetch(_known_files(file, has_config), progress)
            named = list(self._named_files(file))
            first_seen = _first_seen(self.origin, _objects(_known_files(file)))
            for each in named:
                first_seen.setdefault(each.key, each.object)
            self._fetch(named, progress)
        finally:
            if self._done:
                self._folder.trim()
        return stamp(file)

    def _fetch(self, files: Iterable[BucketPath], progress: Progress) -> None:
        def advance(size: int) -> None:
            self._done += size
            progress("downloading", self._done, self._total)

        bucket, wanted = self.origin.bucket, [each for each in _objects(files) if each not in self._fetched]
        self._fetched.update(wanted)
        missing = [each for each in wanted if not self._folder.link(bucket, each)]
        self._total += sum(each.size for each in missing)
        for each in missing:
            self._folder.download(bucket, each, advance)

    def _named_files(self, file: BucketPath) -> Iterator[BucketPath]:
        try:
            yield from (file.parent / each for each in (external_locations(self.path) if file.is_file() else ()))
        except ValueError as error:
            raise InvalidArgumentError(str(error)) from None
        home = home_of(self.path)
        for settings in settings_files(self.path):
            for checkpoint in map(os.path.normpath, named_in(settings)):
                if not Path(checkpoint).is_relative_to(home):
                    raise InvalidArgumentError(f"{settings.name} names weights that are outside {home_of(file)}")
                yield file.at(PurePosixPath(checkpoint).relative_to(self._folder.path))


def stamp(file: BucketPath) -> Hashable:
    """By `file`'s own listing. Downloading a model leaves its stamp as it was, though more files count from then on."""
    known = _objects(_known_files(file))
    first_seen = _first_seen(BucketPath(file.bucket, file.key), known).copy()
    return known, tuple((key, now) for key, then in first_seen.items() if (now := file.at(key).object) != then)


@functools.lru_cache(maxsize=16384)
def _first_seen(file: BucketPath, known: tuple[Object, ...]) -> dict[PurePosixPath, Object | None]:
    """Filled in by downloads: the files that those `known` ones name, as the first download found them."""
    return {}


def _objects(files: Iterable[BucketPath]) -> tuple[Object, ...]:
    return tuple(sorted({found for file in files if (found := file.object)}))


def _known_files(file: BucketPath, has_config: bool = False) -> Iterator[BucketPath]:
    yield from (file, *settings_files(file), *_companions(file))
    configs = config_files(file)
    if configs and (has_config or any(each.is_file() for each in configs)):
        # Triton's folder is one model's, and its configuration may name any file there.
        for entry in home_of(file).iterdir():
            if not is_version(entry.name) or file.is_relative_to(entry):
                yield from _files_under(entry)


def _companions(file: BucketPath) -> Iterator[BucketPath]:
    folders = list(map(file.at, folders_of(file.key)))
    if any((folder / name).is_file() for folder in folders for name in KEY_FILES):
        for folder in folders:
            for entry in folder.iterdir():
                if is_companion(entry.name):
                    yield entry
                elif is_companion(f"{entry.name}/config.json"):
                    yield from (each for each in entry.iterdir() if is_companion(f"{entry.name}/{each.name}"))


def _files_under(entry: BucketPath) -> Iterator[BucketPath]:
    pending = [entry]
    while pending:
        if (entry := pending.pop()).is_file():
            yield entry
        else:
            pending += entry.iterdir()
