"""Strict readiness: a server is not ready while one of the operator's models has failed to load.

Lives on the event loop. A failure counts until that version loads, leaves the operator's folders, or is forgiven.
"""

import asyncio
from collections.abc import Awaitable, Callable

from inferloom.errors import Error
from inferloom.serving.catalogue import Catalogue
from inferloom.serving.repository import Repository
from inferloom.serving.sources import number


class Readiness:
    """Unless it `is_strict`, it knows of no failure."""

    def __init__(self, repository: Repository, catalogue: Catalogue, is_strict: bool) -> None:
        self._repository, self._catalogue, self._is_strict = repository, catalogue, is_strict
        self._reasons: dict[tuple[str, int], str] = {}
        # What the operator's places held at the last look. A client's failed upload is forgotten at the next.
        self._listed: set[tuple[str, int]] = set()
        self._has_looked = not is_strict
        if is_strict:
            repository.on_outcome = self._note

    @property
    def is_ready(self) -> bool:
        return self._repository.is_ready and self._has_looked and self._listed.isdisjoint(self._reasons)

    def reason(self, name: str, version: int) -> str:
        """Why that version is not served."""
        return self._reasons.get((name, version), "not loaded")

    def forgive(self, name: str) -> None:
        self._reasons = {key: reason for key, reason in self._reasons.items() if key[0] != name}

    async def look(self) -> bool:
        """Whether the server is ready."""
        if noted := set(self._reasons):
            try:
                self._listed = {(source.name, number(source)) for source in await self._catalogue.sources()}
            except Error:
                # Until the places can be listed again, the first look blames all and the others change nothing.
                self._listed = self._listed if self._has_looked else noted
            for key in noted - self._listed:
                self._reasons.pop(key, None)
        self._has_looked = True
        return self.is_ready

    async def follow(self, interval: float, tell: Callable[[bool], Awaitable[None]]) -> None:
        """Runs until cancelled, if it is strict."""
        while self._is_strict:
            await asyncio.sleep(interval)
            await tell(await self.look())

    def _note(self, name: str, version: int, error: Exception | None) -> None:
        if error is None:
            self._reasons.pop((name, version), None)
        elif self._repository.entry(name, version) is None:
            self._reasons[name, version] = str(error) if isinstance(error, Error) else type(error).__name__
