"""What a protocol supplies to the request path: a codec for one request, and what it knows of the caller."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from inferloom.serving.access import Credentials
from inferloom.serving.model import Model
from inferloom.serving.replays import ReplayKey, Write
from inferloom.serving.sequences import SequenceId
from inferloom.serving.shares import Claim
from inferloom.serving.text.generation import GenerationRun, Piece
from inferloom.serving.text.task import TextRun
from inferloom_client.codec import Payload

# Up to this, shared memory is copied on the event loop. That takes a few milliseconds, as a message of a few MB does.
THREADED_SHARED_BYTES = 32 << 20

Results = Mapping[str, np.ndarray]


class Caller(ABC):
    """Who sent a request, as its transport tells it."""

    # "grpc" or "http".
    transport: str
    credentials: Credentials
    # What the log calls a request that has no id of its own.
    request_id: str
    # When the transport cancels the call, on the monotonic clock. Infinite if it never does.
    deadline: float

    @abstractmethod
    def metadata(self) -> Iterable[tuple[str, str | bytes]]:
        """The call's headers. Only tracing asks for them."""

    @abstractmethod
    def claim(self) -> Claim:
        """This request's place in its client's share of unsent replies. The transport releases it once it has sent."""

    async def send_early(self, reply: bytes) -> None:
        """Sends a reply that is not the last, as slowly as the client reads. Only generation needs it."""
        raise NotImplementedError


class Run(NamedTuple):
    """What a request asks of its model. Defaults and the meaning of a priority may depend on the model's settings."""

    feeds: dict[str, np.ndarray]
    outputs: Sequence[str]
    # Higher goes first, and the default is 0.
    priority: int
    # The most seconds in the model's queue.
    queue_timeout: float | None = None


class InferenceRequest(ABC):
    """One request in the terms of no protocol. A subclass turns bytes into these fields, and results into bytes.

    It decides nothing. Its errors are inferloom's own, and whichever method raises one, no state has changed.
    """

    model: str = ""
    version: int | None = None
    id: str = ""
    # Bytes of the message, and of the inputs that are in shared memory.
    size: int = 0
    # Those that it names, which may be inner tensors.
    outputs: Sequence[str] = ()
    # Seconds from its arrival.
    timeout: float | None = None
    # 0 and "" are no sequence.
    sequence_id: SequenceId = 0
    sequence_start: bool = False
    sequence_end: bool = False
    uses_shared_memory: bool = False
    # Bytes that have gone through shared memory so far.
    shared_bytes_read: int = 0
    shared_bytes_written: int = 0
    # None if it is never replayed.
    replay_key: ReplayKey | None = None
    payloads: Sequence[Payload] = ()
    # Set if its bytes are still to come, through `receive`.
    is_arriving: bool = False

    async def receive(self) -> None:
        """Takes in its bytes. Called once, and only if it `is_arriving` and its caller may use the server."""
        raise NotImplementedError

    @abstractmethod
    def decode(self, caller: Caller) -> None:
        """Fills in the fields."""

    async def read_shared_memory(self) -> None:
        """Copies in the inputs that lie there. Called once, and only if the request uses it and may."""
        raise NotImplementedError

    @abstractmethod
    def read(self, model: Model) -> Run | TextRun | GenerationRun:
        """May be called again, with the model that has replaced this one."""

    def reply_size(self, results: Results, outputs: Sequence[str]) -> int:
        """About how many bytes `encode` will make of them."""
        return sum([results[name].nbytes for name in outputs])

    @abstractmethod
    async def encode(self, model: Model, results: Results) -> bytes:
        """The reply to the latest `read`. `results` may hold more than was asked for."""

    def encode_piece(self, version: int, piece: Piece) -> bytes:
        """In place of `encode`, for each piece of a generation."""
        raise NotImplementedError

    def replay_writer(self, model: Model) -> Write | None:
        """After `encode`. None unless the payloads were the bytes of the feeds, and the outputs went as they are."""
        return None

    def encode_replay(self, model: Model, body: bytes) -> bytes:
        """The reply, given the joined parts from a `replay_writer` of the same key."""
        raise NotImplementedError

    def encode_error(self, error: Exception) -> bytes:
        """The reply that stands for a failure, even one of `decode`. Only a codec that is used on streams needs it."""
        raise NotImplementedError
