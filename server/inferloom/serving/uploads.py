"""Receives a model's files into a private folder that lasts only as long as the load."""

import asyncio
import errno
import shutil
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path, PurePosixPath

from inferloom.errors import InvalidArgumentError, ResourceExhaustedError
from inferloom.serving.sources import MODEL_FILE, Progress
from inferloom_client.external_data import check_location

_REPORT_EVERY_BYTES = 1 << 20


@asynccontextmanager
async def receive(
    name: str, size: int, external_files: Sequence[tuple[str, int]], chunks: AsyncIterator[bytes], progress: Progress
) -> AsyncIterator[Path]:
    """The ONNX file, once `chunks` has brought its `size` bytes and then each external (location, size)."""
    try:
        files = [(PurePosixPath(MODEL_FILE), size), *((check_location(place), size) for place, size in external_files)]
    except ValueError as error:
        raise InvalidArgumentError(f"{name}: {error}") from None

    with tempfile.TemporaryDirectory(prefix="inferloom-upload-") as temporary:
        folder = Path(temporary)
        total, free = sum(size for _, size in files), shutil.disk_usage(folder).free
        if total > free:
            raise ResourceExhaustedError(f"{name}: the upload is {total} bytes, and the server has room for {free}")
        stream = _Stream(name, chunks, total, progress)
        for location, size in files:
            try:
                await stream.save(folder / location, size)
            except OSError as error:
                kind = ResourceExhaustedError if error.errno in (errno.ENOSPC, errno.EDQUOT) else InvalidArgumentError
                raise kind(f"{name}: cannot store {str(location)!r}: {error.strerror}") from None
        await stream.finish()
        yield folder / MODEL_FILE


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
