"""Sizes that are not known until a request arrives: integer polynomials over symbols.

A `Size` is a plain int whenever its value is known, so code written for sizes also runs on a concrete shape. `==`
asks whether two sizes are provably the same. A condition is a size that is 0 or 1.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

_LARGEST = 2**63
_TYPICAL = 61
_serials = itertools.count()


class Atom:
    """A symbol, or a function of sizes that no polynomial expresses. Equal atoms are the same object."""

    __slots__ = ("__weakref__", "arguments", "function", "high", "low", "name", "serial", "symbols")

    def __init__(self, name: str, low: int, high: int, function: str = "", arguments: tuple[Size, ...] = ()) -> None:
        self.name, self.low, self.high, self.function, self.arguments = name, low, high, function, arguments
        self.serial = next(_serials)
        self.symbols: frozenset[Atom] = symbols_of(arguments) if function else frozenset([self])

    def __repr__(self) -> str:
        return f"{self.function}{self.arguments}" if self.function else self.name or "?"


_Monomial: TypeAlias = tuple[Atom, ...]
_Terms: TypeAlias = dict[_Monomial, int]


class Expression:
    """A polynomial that is not a constant. Immutable."""

    __slots__ = ("_hash", "atom", "terms")

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        (monomial, factor), *others = terms.items()
        self.atom = monomial[0] if not others and factor == 1 and len(monomial) == 1 else None

    def __reduce__(self) -> tuple[type, tuple[_Terms]]:
        """The hash is of the atoms' identities, which do not outlast a pickle."""
        return Expression, (self.terms,)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} is not known yet")

    def __add__(self, other: Size) -> Size:
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _collect(terms)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return _collect({monomial: factor * other for monomial, factor in self.terms.items()})
        terms: _Terms = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), _terms(other).items()):
            monomial = tuple(sorted(left + right, key=lambda atom: atom.serial))
            terms[monomial] = terms.get(monomial, 0) + a * b
        return _collect(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other)

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __repr__(self) -> str:
        return " + ".join(
            "*".join(([str(factor)] if factor != 1 or not monomial else []) + [repr(atom) for atom in monomial])
            for monomial, factor in self.terms.items()
        )


Size: TypeAlias = int | Expression
Shape: TypeAlias = tuple[Size, ...]
Known: TypeAlias = dict[Atom, int]


def symbol(name: str = "", signed: bool = False) -> Expression:
    """A new unknown. Its name is only for display."""
    return Expression({(Atom(name, -_LARGEST if signed else 0, _LARGEST),): 1})


def as_symbol(size: Size) -> Atom | None:
    atom = _as_atom(size)
    return None if atom is None or atom.function else atom


def symbols_of(sizes: Iterable[Size]) -> frozenset[Atom]:
    unknown = [size for size in sizes if isinstance(size, Expression)]
    return frozenset().union(*[atom.symbols for size in unknown for monomial in size.terms for atom in monomial])


def evaluate(size: Size, known: Known) -> int:
    """The value of `size`. `known` must hold its symbols, and gains the atoms worked out on the way."""
    if isinstance(size, int):
        return size
    total = 0
    for monomial, factor in size.terms.items():
        for atom in monomial:
            if atom not in known:
                known[atom] = _FUNCTIONS[atom.function](*[evaluate(argument, known) for argument in atom.arguments])
            factor *= known[atom]
        total += factor
    return total


def typical(size: Size) -> int:
    """A stand-in value, for choices that affect speed and never the result."""
    return evaluate(size, dict.fromkeys(symbols_of([size]), _TYPICAL))


def bounds(size: Size) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    low = high = 0
    for monomial, factor in _terms(size).items():
        least = most = factor
        for atom in monomial:
            corners = (least * atom.low, least * atom.high, most * atom.low, most * atom.high)
            least, most = min(corners), max(corners)
        low, high = low + least, high + most
    return low, high


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def exact_quotient(a: Size, b: Size) -> Size | None:
    """The polynomial q with q * b == a, if there is one."""
    if b == 0:
        return None
    divisor, divisor_factor = _leading(b)
    quotient: Size = 0
    while a != 0:
        monomial, factor = _leading(a)
        rest = list(monomial)
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % divisor_factor:
            return None
        step = _collect({tuple(rest): factor // divisor_factor})
        quotient, a = quotient + step, a - step * b
    return quotient


def floor_divide(a: Size, b: Size) -> Size:
    """Rounds down. The value for a divisor of 0 is arbitrary: callers rule that case out with a guard."""
    if isinstance(a, int) and isinstance(b, int):
        return _FUNCTIONS["floor_divide"](a, b)
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    if isinstance(b, int) and b > 0:
        # Whole multiples move outside, so that (h + 1) // 2 and (h - 1) // 2 + 1 are the same expression.
        whole = _collect({key: factor // b for key, factor in _terms(a).items() if not key or factor % b == 0})
        rest = a - whole * b
        low, high = bounds(rest)
        return whole + _apply("floor_divide", (rest, b), low // b, high // b)
    low, high = bounds(a)
    most = max(-low, high)
    return _apply("floor_divide", (a, b), 0 if low >= 0 and bounds(b)[0] >= 0 else -most, most)


def ceiling_divide(a: Size, b: Size) -> Size:
    """Rounds up, for a positive divisor."""
    return floor_divide(a + b - 1, b)


def scaled(size: Size, factor: float) -> Size:
    """Rounds down the product in float32, as exporters expect: 10 scaled by the float32 just under 0.7 is 7."""
    numerator, denominator = factor.as_integer_ratio()
    if denominator == 1:
        return size * numerator
    divisor = round(1 / factor)
    if divisor * factor >= 1 and factor == np.float32(1 / divisor):
        return floor_divide(size, divisor)
    if isinstance(size, int):
        return _FUNCTIONS["scaled"](size, numerator, denominator)
    return _apply("scaled", (size, numerator, denominator), 0, bounds(size)[1] * (numerator // denominator + 1))


def less(a: Size, b: Size) -> Size:
    low, high = bounds(a - b)
    return 1 if high < 0 else 0 if low >= 0 else _apply("is_negative", (a - b,), 0, 1)


def at_most(a: Size, b: Size) -> Size:
    return less(a, b + 1)


def equal(a: Size, b: Size) -> Size:
    if a == b:
        return 1
    low, high = bounds(a - b)
    return 0 if low > 0 or high < 0 else _apply("is_zero", (a - b,), 0, 1)


def choose(condition: Size, a: Size, b: Size) -> Size:
    if isinstance(condition, int) or a == b:
        return b if condition == 0 else a
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _apply("choose", (condition, a, b), min(a_low, b_low), max(a_high, b_high))


def minimum(a: Size, b: Size) -> Size:
    low, high = bounds(a - b)
    if high <= 0 or low >= 0:
        return a if high <= 0 else b
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _apply("minimum", (a, b), min(a_low, b_low), min(a_high, b_high))


def maximum(a: Size, b: Size) -> Size:
    low, high = bounds(a - b)
    if high <= 0 or low >= 0:
        return b if high <= 0 else a
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _apply("maximum", (a, b), max(a_low, b_low), max(a_high, b_high))


either = maximum
both = minimum


def broadcast(a: Size, b: Size) -> Size:
    """The size that two dimensions broadcast to, given that they can."""
    for one, other in ((a, b), (b, a)):
        if other == 1 or other == one or (isinstance(one, int) and one != 1):
            return one
        # A table of c > 1 positions cut to a length is 1 long only if that length is 1.
        atom = _as_atom(other)
        if atom and atom.function == "minimum" and one in atom.arguments:
            limit = atom.arguments[atom.arguments[0] == one]
            if bounds(limit)[0] > 1:
                return one
    members: set[Size] = set()
    for size in (a, b):
        atom = _as_atom(size)
        members.update(atom.arguments if atom and atom.function == "broadcast" else [size])
    return _apply("broadcast", tuple(sorted(members, key=hash)), 0, max(bounds(a)[1], bounds(b)[1]))


_FUNCTIONS: dict[str, Callable[..., int]] = {
    "floor_divide": lambda a, b: a // b if b else 0,
    "scaled": lambda size, numerator, denominator: int(np.float32(size * numerator / denominator)),
    "is_negative": lambda a: int(a < 0),
    "is_zero": lambda a: int(a == 0),
    "choose": lambda condition, a, b: a if condition else b,
    "minimum": min,
    "maximum": max,
    "broadcast": lambda *sizes: max(sizes) if math.prod(sizes) else 0,
}
_atoms: weakref.WeakValueDictionary[tuple[str, tuple[Size, ...]], Atom] = weakref.WeakValueDictionary()


def _apply(function: str, arguments: tuple[Size, ...], low: int, high: int) -> Size:
    if low == high:
        return low
    atom = _atoms.setdefault((function, arguments), Atom("", low, high, function, arguments))
    return Expression({(atom,): 1})


def _terms(size: Size) -> _Terms:
    return size.terms if isinstance(size, Expression) else {(): size}


def _collect(terms: _Terms) -> Size:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Expression(terms) if any(terms) else terms.get((), 0)


def _leading(size: Size) -> tuple[_Monomial, int]:
    return max(_terms(size).items(), key=lambda term: (len(term[0]), [-atom.serial for atom in term[0]]))


def _as_atom(size: Size) -> Atom | None:
    return size.atom if isinstance(size, Expression) else None
