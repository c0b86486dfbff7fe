"""What the renderers of terms share: a position in some loops, and the values that have been computed there."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Generic, Self, TypeVar

from inferloom.backends.lowering.terms import Term, invariants

_Index = TypeVar("_Index")
_Value = TypeVar("_Value")


class Scope(ABC, Generic[_Index, _Value]):
    """A term's value is remembered for as long as the loops that it was computed in last."""

    def __init__(self) -> None:
        # An axis with no entry is at 0, unless it is among those whose loops are still to come.
        self.position: dict[int, _Index] = {}
        self._values: dict[Term, _Value] = {}

    def at(self, position: Mapping[int, _Index], given: Mapping[Term, _Value] | None = None) -> Self:
        inner = copy.copy(self)
        inner.position = {**self.position, **position}
        inner._values = {term: value for term, value in self._values.items() if term.axes.isdisjoint(position)}
        inner._values.update(given or {})
        return inner

    def hoist(self, root: Term, coming: Iterable[int]) -> None:
        """Compute here whatever does not change in the loops over the `coming` axes."""
        for term in invariants(root, coming):
            self.value(term)

    def value(self, term: Term) -> _Value:
        if term not in self._values:
            self._values[term] = self._compute(term)
        return self._values[term]

    @abstractmethod
    def _compute(self, term: Term) -> _Value: ...
