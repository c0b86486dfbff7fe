"""A decoder that is run as its file has it: each stream carries its own past tensors from step to step."""

from collections.abc import Sequence

import numpy as np

from inferloom.errors import Error
from inferloom.generation.decoder import Decoder, Roles
from inferloom.generation.scheduler import Chunking
from inferloom.generation.streams import Stream
from inferloom.runtime import Engine


class PlainDecoder(Decoder):
    """Its pages hold nothing. They stand, in the memory budget, for the past tensors."""

    chunking = Chunking.WHOLE

    def __init__(self, engine: Engine, roles: Roles) -> None:
        self._engine, self._roles = engine, roles

    def new_page(self) -> None:
        return None

    def step(self, work: Sequence[tuple[Stream, int]]) -> list[np.ndarray | Error]:
        roles, requests = self._roles, []
        for stream, count in work:
            feeds = roles.feeds(stream, count) | (stream.state or roles.empty)
            requests.append(self._engine.request(feeds, [roles.logits], set(roles.presents.values())))
            requests[-1].cancellation = stream.cancellation
        self._engine.run(requests)
        for (stream, _), request in zip(work, requests, strict=True):
            if not request.error:
                stream.state = {past: request.state[present] for past, present in roles.presents.items()}
        return [each.error or last_row(each.results[roles.logits]) for each in requests]


def last_row(logits: np.ndarray) -> np.ndarray:
    return logits.reshape(-1, logits.shape[-1])[-1].astype(np.float32)
