"""The loads and unloads that are under way, by name and in the order accepted. Lives on the event loop."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Self

from inferloom.serving import policy
from inferloom.serving.policy import ChangeState, Load, Operation, Outlook


class Condition:
    """asyncio's without its lock, so that code which must not wait can notify."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify_all(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait_for(self, predicate: Callable[[], bool]) -> None:
        while not predicate():
            await self._event.wait()


@dataclass
class _History:
    """A name's changes from the oldest that is still open, and the versions that it had before that one."""

    versions: frozenset[int]
    changes: list["Change"] = field(default_factory=list)
    progressed: Condition = field(default_factory=Condition)


class Change:
    """One call's place in the order of its name. It must be closed, as by `with`, however the call ends."""

    def __init__(self, name: str, history: _History, on_close: Callable[[str], None]) -> None:
        self.name, self.state, self.is_open = name, ChangeState(), True
        self._history, self._on_close = history, on_close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def plan(self, operations: Iterable[Operation]) -> None:
        """Say what it has left to do, in order."""
        self.state = self.state._replace(planned=tuple(operations))
        self._history.progressed.notify_all()

    def record(self, operation: Operation) -> None:
        """The first that it planned is done, as `operation`."""
        self.state = self.state._replace(done=(*self.state.done, operation))
        self.plan((self.state.planned or ())[1:])

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.plan(())
            self._on_close(self.name)

    def outlook(self) -> Outlook:
        """What the changes before it will leave."""
        changes = self._history.changes
        return policy.outlook(self._history.versions, [each.state for each in changes[: changes.index(self)]])

    def is_superseded(self, version: int, in_store: bool = False) -> bool:
        changes = self._history.changes
        return policy.is_superseded(version, [each.state for each in changes[changes.index(self) + 1 :]], in_store)

    async def default_version(self) -> int:
        """Settles which version its next load replaces. Waits while that depends on how earlier changes end."""
        await self._history.progressed.wait_for(lambda: self.outlook().default_version is not None)
        version = self.outlook().default_version
        assert version is not None
        self.plan([Load(version), *(self.state.planned or ())[1:]])
        return version


class ChangeLog:
    def __init__(self) -> None:
        self._histories: dict[str, _History] = {}

    def __contains__(self, name: str) -> bool:
        """Whether a change to it is under way."""
        return name in self._histories

    def append(self, name: str, served: Iterable[int]) -> Change:
        """`served` are the versions that it has now."""
        history = self._histories.setdefault(name, _History(frozenset(served)))
        history.changes.append(change := Change(name, history, self._trim))
        return change

    def _trim(self, name: str) -> None:
        history = self._histories[name]
        while history.changes and not history.changes[0].is_open:
            history.versions = policy.outlook(history.versions, [history.changes.pop(0).state]).certain
        if not history.changes:
            del self._histories[name]
