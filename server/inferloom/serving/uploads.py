"""Receives a model's files from a client, and serves them."""

import asyncio
import errno
import shutil
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import tomli_w

from inferloom.errors import Error, InvalidArgumentError, ResourceExhaustedError, UnavailableError
from inferloom.serving.changes import Change
from inferloom.serving.repository import Loaded, Repository
from inferloom.serving.sources import MODEL_FILE, SETTINGS_FILE, Progress, Source
from inferloom.serving.upload_store import UploadStore
from inferloom_client.external_data import check_location

_REPORT_EVERY_BYTES = 1 << 20
_MOST_FILES = 20_000
_HIGHEST_VERSION = 10**18 - 1


class Uploads:
    """An upload's files stay after its load if the store is lasting, or if it may be `evicted` and loaded again."""

    def __init__(self, store: UploadStore, repository: Repository, max_bytes: int, evicted: bool) -> None:
        self._store = store
        self._repository = repository
        self._max_bytes = max_bytes
        self._retains = evicted or store.is_lasting

    def accept(self, name: str, versions: Sequence[int | None]) -> Change:
        """An upload takes its place in the order when it begins, however long its files take to arrive."""
        return self._repository.accept(name, versions)

    async def load(
        self,
        change: Change,
        version: int | None,
        size: int,
        external_files: Sequence[tuple[str, int]],
        chunks: AsyncIterator[bytes],
        progress: Progress,
        settings: Mapping[str, Any] | None = None,
    ) -> Loaded:
        """`chunks` brings the ONNX file's `size` bytes, and then each external (location, size)."""
        name = change.name
        files = [(PurePosixPath(MODEL_FILE), size), *_check_files(name, external_files)]
        if (total := sum(size for _, size in files)) > self._max_bytes:
            raise ResourceExhaustedError(
                f"{name}: the upload is {total} bytes, and --max-upload-bytes is {self._max_bytes}"
            )
        if version is not None and version > _HIGHEST_VERSION:
            raise InvalidArgumentError(f"{name}: version {version} is above the highest, {_HIGHEST_VERSION}")
        with _storing(name, "the upload"):
            staged = self._store.stage()

        def store(number: int) -> Path:
            with _storing(name, "the upload"):
                return self._store.commit(name, number, staged)

        try:
            await _receive(name, files, staged, _Stream(name, chunks, total, progress))
            if self._retains:
                with _storing(name, "the upload"):
                    if settings:
                        (staged / SETTINGS_FILE).write_text(tomli_w.dumps(settings), "utf-8")
                    await asyncio.to_thread(self._store.prepare, name, staged)
            source = Source(name, version, staged / MODEL_FILE, settings={} if self._retains else settings or {})
            return await self._repository.load(change, source, progress, store if self._retains else None)
        finally:
            await asyncio.shield(asyncio.to_thread(self._store.discard, name, staged))

    async def unload(self, name: str, version: int | None, delete_kept: bool) -> None:
        """Takes effect before it first waits. Its files go with it, so an upload that follows keeps its own."""
        withdrawn: list[Path] = []

        def withdraw(number: int) -> None:
            if staged := self._store.withdraw(name, number):
                withdrawn.append(staged)

        def discard() -> None:
            for staged in withdrawn:
                self._store.discard(name, staged)

        deletes = delete_kept or not self._store.is_lasting
        try:
            try:
                drained = self._repository.unload(name, version, withdraw if deletes else None)
            finally:
                await asyncio.shield(asyncio.to_thread(discard))
        except OSError as error:
            raise UnavailableError(f"{name}: it is unloaded, but its files remain: {error.strerror}") from None
        await drained


def _check_files(name: str, external_files: Sequence[tuple[str, int]]) -> list[tuple[PurePosixPath, int]]:
    if len(external_files) > _MOST_FILES:
        raise ResourceExhaustedError(f"{name}: an upload has at most {_MOST_FILES} files; save the weights in one")
    try:
        files = [(check_location(location), size) for location, size in external_files]
    except ValueError as error:
        raise InvalidArgumentError(f"{name}: {error}") from None
    if any(location.parts[0] == SETTINGS_FILE for location, _ in files):
        raise InvalidArgumentError(f"{name}: external data may not be named {SETTINGS_FILE}, which is for settings")
    return files


async def _receive(name: str, files: list[tuple[PurePosixPath, int]], folder: Path, stream: "_Stream") -> None:
    total, free = sum(size for _, size in files), shutil.disk_usage(folder).free
    if total > free:
        raise ResourceExhaustedError(f"{name}: the upload is {total} bytes, and the server has room for {free}")
    for location, size in files:
        with _storing(name, repr(str(location)), InvalidArgumentError):
            await stream.save(folder / location, size)
    await stream.finish()


@contextmanager
def _storing(name: str, what: str, otherwise: type[Error] = UnavailableError) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = ResourceExhaustedError if error.errno in (errno.ENOSPC, errno.EDQUOT) else otherwise
        raise kind(f"{name}: cannot store {what}: {error.strerror}") from None


class _Stream:
    """Cuts a run of chunks into files, and holds it to its announced length."""

    def __init__(self, name: str, chunks: AsyncIterator[bytes], total: int, progress: Progress) -> None:
        self._name = name
        self._chunks = chunks
        self._total = total
        self._progress = progress
        self._unwritten = memoryview(b"")
        self._received = self._reported = 0

    async def save(self, path: Path, size: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            while size:
                if not self._unwritten and not await self._read():
                    raise InvalidArgumentError(
                        f"{self._name}: the upload ended after {self._received} of {self._total} bytes"
                    )
                piece, self._unwritten = self._unwritten[:size], self._unwritten[size:]
                size -= await asyncio.to_thread(file.write, piece)

    async def finish(self) -> None:
        while await self._read():
            pass
        self._progress("uploading", self._total, self._total)

    async def _read(self) -> bool:
        if (chunk := await anext(self._chunks, None)) is None:
            return False
        self._unwritten = memoryview(chunk)
        self._received += len(chunk)
        if self._received > self._total:
            raise InvalidArgumentError(f"{self._name}: the upload is longer than the {self._total} bytes it announced")
        if self._reported + _REPORT_EVERY_BYTES <= self._received < self._total:
            self._reported = self._received
            self._progress("uploading", self._received, self._total)
        return True
