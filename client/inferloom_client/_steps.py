"""What a call may ask of the client that runs it.

A call is a generator. It yields each step, and is sent the reply (empty if there is none) or thrown an InferloomError.
"""

from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from inferloom_client._errors import InferloomError


class Rpc(NamedTuple):
    """One exchange with the server. `watch` is given each reply of a method that streams them."""

    method: str
    request: bytes | Iterable[bytes]
    timeout: float | None
    watch: Callable[[bytes], None] | None = None


class Pause(NamedTuple):
    """Wait until this time on the monotonic clock."""

    until: float


class Send(NamedTuple):
    """Put a request on the driver's stream, which is opened if need be."""

    request: bytes


class Receive(NamedTuple):
    """Take the stream's next reply. A failure closes the stream."""

    timeout: float | None


_Result = TypeVar("_Result")
Step: TypeAlias = Rpc | Pause | Send | Receive
Outcome: TypeAlias = bytes | InferloomError
Call: TypeAlias = Generator[Step, bytes, _Result]


def resume(call: Call[Any], outcome: Outcome | None) -> Step:
    """The call's next step; None starts it. Raises StopIteration with its result."""
    if outcome is None:
        return next(call)
    return call.throw(outcome) if isinstance(outcome, InferloomError) else call.send(outcome)
