"""The thread that takes a decoder's streams through one step after another. It exists only while there are streams."""

import logging
import threading
import time

from inferloom.errors import Error, InvalidArgumentError, ResourceExhaustedError
from inferloom.generation.decoder import Decoder
from inferloom.generation.pages import PagePool
from inferloom.generation.scheduler import Counts, Limits, Scheduler
from inferloom.generation.streams import Stream

_log = logging.getLogger(__name__)
# While every stream is paused, deadlines are looked at this often.
_PAUSED_SECONDS = 0.25


class Generator:
    """Thread-safe. Its caller bounds the number of streams that wait."""

    def __init__(self, decoder: Decoder, limits: Limits) -> None:
        self.decoder = decoder
        self.pool = PagePool(decoder.page_bytes, decoder.new_page, limits.max_cache_tokens)
        self._scheduler = Scheduler(self.pool, decoder.chunking, limits)
        self._arrived: list[Stream] = []
        self._lock, self._changed = threading.Lock(), threading.Event()
        self._is_working = self._is_closed = False

    @property
    def counts(self) -> Counts:
        return self._scheduler.counts

    @property
    def running(self) -> int:
        return len(self._scheduler.running)

    @property
    def waiting(self) -> int:
        return len(self._scheduler.waiting) + len(self._arrived)

    def submit(self, stream: Stream) -> None:
        """Unless this raises, the stream's reader is told of its end."""
        size = self.decoder.vocabulary_size
        if not stream.tokens:
            raise InvalidArgumentError("the prompt has no tokens")
        if (stray := next((token for token in stream.tokens if not 0 <= token < size), None)) is not None:
            raise InvalidArgumentError(f"the prompt has the token id {stray}, outside the vocabulary of {size}")
        with self._lock:
            self._arrived.append(stream)
            if not self._is_working:
                self._is_working = True
                threading.Thread(target=self._work, name="inferloom-generate", daemon=True).start()
        self._changed.set()

    def cancel(self, stream: Stream) -> None:
        """It stops before its next kernel."""
        stream.cancellation.cancel()
        self._changed.set()

    def pause(self, stream: Stream, is_paused: bool) -> None:
        """For a reader that has fallen behind. Such a stream is the first to lose its pages."""
        stream.is_paused = is_paused
        self._changed.set()

    def close(self) -> None:
        """The cached prefixes go, as soon as the streams have ended."""
        with self._lock:
            self._is_closed = True
            if not self._is_working:
                self.pool.close()

    def _work(self) -> None:
        scheduler = self._scheduler
        while self._take_arrivals():
            try:
                if work := scheduler.plan(time.monotonic()):
                    self._step(work)
                elif scheduler.running or scheduler.waiting:
                    self._changed.wait(_PAUSED_SECONDS)
            except Exception as error:  # Whatever it is, no stream may be left waiting.
                _log.exception("A step of generation failed")
                for stream in (*scheduler.running, *scheduler.waiting):
                    scheduler.end(stream, _as_error(error))

    def _take_arrivals(self) -> bool:
        """Whether there is any stream. If not, the thread must end."""
        self._changed.clear()
        with self._lock:
            for stream in self._arrived:
                self._scheduler.add(stream)
            self._arrived = []
            self._is_working = bool(self._scheduler.running or self._scheduler.waiting)
            if self._is_closed and not self._is_working:
                self.pool.close()
            return self._is_working

    def _step(self, work: list[tuple[Stream, int]]) -> None:
        scheduler = self._scheduler
        scheduler.counts.steps += 1
        for (stream, count), logits in zip(work, self.decoder.step(work), strict=True):
            if isinstance(logits, Error):
                scheduler.end(stream, logits)
                continue
            scheduler.advance(stream, count)
            if stream.pending:
                continue
            try:
                token = stream.reader.choose(logits)
            except Exception as error:  # It fails this stream alone.
                scheduler.end(stream, _as_error(error))
                continue
            if token is None:
                scheduler.end(stream)
            else:
                stream.tokens.append(token)


def _as_error(error: Exception) -> Error:
    if isinstance(error, MemoryError):
        return ResourceExhaustedError(f"out of memory: {error}")
    return error if isinstance(error, Error) else Error(f"generation failed: {type(error).__name__}: {error}")
