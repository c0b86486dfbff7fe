"""Runs many `infer` calls over one stream, which answers in the order asked.

Each call still converts, retries and falls back by itself. Only its Infer exchange is turned into a send and a receive.
"""

import time
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from inferloom_client._errors import InferloomError
from inferloom_client._results import InferResult
from inferloom_client._steps import Call, Outcome, Receive, Rpc, Send, resume

# The server gives a request up by itself. Only if it says nothing for this much longer is the stream given up.
_GRACE_SECONDS = 1

_Inputs = Mapping[str, object]
_Step = tuple[_Inputs, dict[str, Any]]


@dataclass
class _Slot:
    call: Call[InferResult]
    deadline: float | None = None
    result: InferResult | InferloomError | None = None
    # Whether the error is that of the model or the stream, which later requests would only repeat.
    is_fatal: bool = False


class SequenceMarks:
    """Gives each request of a stream the keywords of `infer` that place it in its sequence, if there is one.

    The first request starts it and the last ends it. Which is last shows only afterwards, so with `end` each is held
    back until the next has come.
    """

    def __init__(self, id: int | str | None, start: bool, end: bool) -> None:
        self._id, self._start, self._end = id, start, end
        self._held: list[_Inputs] = []

    def over(self, requests: Iterable[_Inputs]) -> Iterator[_Step]:
        for inputs in requests:
            yield from self._add(inputs)
        for inputs in self._held:
            yield self._step(inputs, True)

    async def over_async(self, requests: AsyncIterable[_Inputs]) -> AsyncIterator[_Step]:
        async for inputs in requests:
            for step in self._add(inputs):
                yield step
        for inputs in self._held:
            yield self._step(inputs, True)

    def _add(self, inputs: _Inputs) -> list[_Step]:
        """Those that can be sent now."""
        if not self._end:
            return [self._step(inputs, False)]
        ready, self._held = self._held, [inputs]
        return [self._step(each, False) for each in ready]

    def _step(self, inputs: _Inputs, end: bool) -> _Step:
        start, self._start = self._start, False
        return inputs, {"sequence_id": self._id, "sequence_start": start, "sequence_end": end}


class Pipeline:
    """Keeps up to `window` requests on their way."""

    def __init__(self, window: int) -> None:
        if window < 1:
            raise ValueError(f"window is {window}; expected 1 or more")
        self._window = window
        self._slots: deque[_Slot] = deque()
        self._sent: deque[_Slot] = deque()

    def __len__(self) -> int:
        return len(self._slots)

    def add(self, call: Call[InferResult]) -> Call[None]:
        """Send a request. If that fills the window, wait for the oldest."""
        self._slots.append(slot := _Slot(call))
        yield from self._advance(slot, None)
        if len(self._slots) >= self._window:
            yield from self.wait()

    def wait(self) -> Call[None]:
        """Receive until the oldest request has its result."""
        while self._slots[0].result is None:
            deadline = self._sent[0].deadline
            try:
                reply = yield Receive(deadline and max(deadline - time.monotonic(), 0) + _GRACE_SECONDS)
            except InferloomError as error:
                lost, self._sent = self._sent, deque()
                for slot in lost:
                    yield from self._advance(slot, type(error)(*error.args))
            else:
                yield from self._advance(self._sent.popleft(), reply)

    def results(self) -> Iterator[InferResult | InferloomError]:
        """Those that are ready, in order."""
        while self._slots and (result := self._slots[0].result) is not None:
            if self._slots.popleft().is_fatal and isinstance(result, InferloomError):
                raise result
            yield result

    def close(self) -> None:
        for slot in self._slots:
            slot.call.close()

    def _advance(self, slot: _Slot, outcome: Outcome | None) -> Call[None]:
        """Take a call on until it waits for the stream, or ends."""
        while True:
            try:
                step = resume(slot.call, outcome)
            except StopIteration as finished:
                slot.result = finished.value
                return
            except InferloomError as error:
                slot.result, slot.is_fatal = error, error is outcome
                return
            if isinstance(step, Rpc) and step.method == "Infer" and isinstance(step.request, bytes):
                slot.deadline = None if step.timeout is None else time.monotonic() + step.timeout
                yield Send(step.request)
                self._sent.append(slot)
                return
            try:
                outcome = yield step
            except InferloomError as error:
                outcome = error
