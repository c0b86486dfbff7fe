"""The rules of a model's life cycle, as pure functions of its state. Nothing here waits or changes anything.

Order. The changes to one name are prepared side by side, and leave what they would have left had they run one after
another, in the order accepted. So a rollback does not wait for the slow load that it undoes:

    accepted     load A ------------------------ ready: superseded, and never served
                          load B --- served

Memory. The least recently used models make room, and only if that is enough.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


@dataclass(frozen=True)
class Load:
    # None is the highest version that the operations before it leave, or else 1.
    version: int | None
    # Whether it also writes the version's uploaded files.
    is_stored: bool = False

    def covers(self, version: int) -> bool:
        return version == self.version


@dataclass(frozen=True)
class Unload:
    # None is every version but those that it spares.
    version: int | None
    spared: frozenset[int] = frozenset()
    # Whether it also deletes their uploaded files.
    is_stored: bool = False

    def covers(self, version: int) -> bool:
        return self.version in (None, version) and version not in self.spared


Operation = Load | Unload


class ChangeState(NamedTuple):
    """One call's operations. Those `planned` may yet fail, and are None while it is still finding its versions."""

    done: tuple[Operation, ...] = ()
    planned: tuple[Operation, ...] | None = None


class Outlook(NamedTuple):
    """The versions that some changes will leave: those `certain` however they end, and all that are `possible`."""

    certain: frozenset[int]
    possible: frozenset[int]
    # False if one of them may load versions that it has not named yet.
    is_complete: bool = True

    @property
    def default_version(self) -> int | None:
        """What a load that names no version replaces. None while that depends on how the changes end."""
        highest = max(self.possible, default=1)
        return highest if self.is_complete and (highest in self.certain or self.possible <= {1}) else None

    def may_serve(self, version: int | None) -> bool:
        """That version, or with None any."""
        return not self.is_complete or (bool(self.possible) if version is None else version in self.possible)


def outlook(versions: Iterable[int], changes: Sequence[ChangeState]) -> Outlook:
    """What `changes` make of `versions`."""
    certain = possible = frozenset(versions)
    for change in changes:
        for position, operation in enumerate((*change.done, *(change.planned or ()))):
            is_done = position < len(change.done)
            if isinstance(operation, Unload):
                covered = frozenset(filter(operation.covers, possible))
                certain -= covered
                if is_done:
                    possible -= covered
            elif operation.version is not None:
                possible |= {operation.version}
                if is_done:
                    certain |= {operation.version}
            elif not certain:
                possible |= {1}
    return Outlook(certain, possible, all(change.planned is not None for change in changes))


def is_superseded(version: int, later: Sequence[ChangeState], in_store: bool = False) -> bool:
    """Whether a `later` change has already decided what that version serves, or `in_store`, which files it keeps."""
    return any(each.covers(version) and (each.is_stored or not in_store) for change in later for each in change.done)


class Resident(NamedTuple):
    """A model in memory."""

    name: str
    version: int
    bytes: int
    last_used: float
    is_pinned: bool
    # Requests that waited for its load are about to join its queue. Evicting it first could starve them for ever.
    is_awaited: bool


class NoRoom(Enum):
    NOT_YET = auto()
    BESIDE_PINNED = auto()


def choose_victims(needed: int, limit: int, residents: Sequence[Resident]) -> list[Resident] | NoRoom:
    """Which models to evict so that `needed` more bytes fit."""
    if needed + pinned_bytes(residents) > limit:
        return NoRoom.BESIDE_PINNED
    excess, victims = needed + sum(each.bytes for each in residents) - limit, []
    for resident in sorted(residents, key=lambda each: each.last_used):
        if excess > 0 and resident.bytes and not resident.is_pinned:
            victims.append(resident)
            excess -= resident.bytes
    return NoRoom.NOT_YET if any(each.is_awaited for each in victims) else victims


def may_build(needed: int, ahead: Sequence[int], limit: int, residents: Sequence[Resident]) -> bool:
    """Loads run side by side as long as their models could be in memory together. `ahead` are the earlier ones."""
    return not ahead or needed + sum(ahead) + pinned_bytes(residents) <= limit


def pinned_bytes(residents: Sequence[Resident]) -> int:
    return sum(each.bytes for each in residents if each.is_pinned)
