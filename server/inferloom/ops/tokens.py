"""Cuts text into tokens, as ONNX Runtime's Tokenizer does: by the longest matches of expressions in RE2's syntax.

RE2's Python binding takes microseconds for each match. So the plain expressions that most pipelines have, for which
Python's own engine finds the same matches in linear time, go to that.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape
from inferloom.ops.base import INTERNAL, Call, Tensor, define
from inferloom.ops.text import TEXT, expression, padded

TOKENISE = f"{INTERNAL}.Tokenise"

Cutter = Callable[[str], list[str]]

_ESCAPE = r"\\[!-/:-@\[-`{-~ wWdDnrt]"
_CHARACTER = rf"(?:[^\\\[\](){{}}|*+?^$]|{_ESCAPE}|\\[sS]|\[\^?+(?:(?!--)[^\\\[\]&|~]|{_ESCAPE})+\])"
_WORD_CHARACTER = r"(?:\\[wd]|\[(?:[a-z]-[a-z]|[A-Z]-[A-Z]|\d-\d|\w|\\[wd])++\])"
_REPEAT = r"(?:\+|\{[1-9]\d?,(?:[1-9]\d?)?\})?"
# Single characters, of which the last may repeat. Between word boundaries, they must be word characters.
_PLAIN_TOKEN = re.compile(rf"{_CHARACTER}+{_REPEAT}|\\b{_WORD_CHARACTER}+{_REPEAT}\\b", re.ASCII)
_PLAIN_WORD = re.compile(rf"{_WORD_CHARACTER}\+", re.ASCII)
_PLAIN_SEPARATOR = re.compile(rf"{_CHARACTER}\+?", re.ASCII)


def _in_python(pattern: str) -> re.Pattern[str]:
    """Python also counts a vertical tab as space."""
    spaces = {r"\s": r"[\t\n\f\r ]", r"\S": r"[^\t\n\f\r ]"}
    try:
        return re.compile(re.sub(r"\\.", lambda escape: spaces.get(escape[0], escape[0]), pattern), re.ASCII)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not an RE2 expression: {error}") from None


def _words(pattern: re.Pattern[str]) -> Cutter:
    """For runs of some ASCII word characters, which is skl2onnx's default. Any other byte becomes a space."""
    table = bytes(code if pattern.fullmatch(chr(code)) else ord(" ") for code in range(256))
    return lambda text: text.encode().translate(table).decode().split()


def _after_character(data: bytes, place: int) -> int:
    place += 1
    while place < len(data) and data[place] & 0xC0 == 0x80:
        place += 1
    return place


def _matches(pattern: Any, text: str, shortest: int) -> Iterator[str]:
    data, place = text.encode(), 0
    while place < len(data) and (match := pattern.search(data, place)):
        start, stop = match.span()
        if len(token := data[start:stop].decode()) >= shortest:
            yield token
        place = stop if len(token) >= shortest else _after_character(data, start)


def _between(pattern: Any, text: str) -> Iterator[str]:
    """An empty match takes the character after it for the separator."""
    data, place = text.encode(), 0
    while place < len(data) and (match := pattern.search(data, place)):
        start, stop = match.span()
        yield data[place:start].decode()
        place = stop if stop > start else _after_character(data, start)
    yield data[place:].decode()


def _by_separators(separators: list[str], shortest: int) -> Cutter:
    if all(map(_PLAIN_SEPARATOR.fullmatch, separators)):
        split = _in_python("|".join(separators)).split
        return lambda text: [token for token in split(text) if len(token) >= shortest]
    patterns = [expression(each, is_longest=True) for each in separators]

    def cut(text: str) -> list[str]:
        tokens = [text]
        for pattern in patterns:
            tokens = [part for token in tokens for part in _between(pattern, token) if len(part) >= shortest]
        return tokens

    return cut


def cutter(call: Call) -> Cutter:
    separators, pattern, shortest = call["separators"], call["tokenexp"], call["mincharnum"]
    call.require(int(shortest > 0), "its mincharnum is {}; expected at least 1", shortest)
    call.require(int(bool(separators or pattern)), "it has neither separators nor a tokenexp")
    if separators == [""] or (not separators and pattern == "."):
        call.require(int(shortest == 1), "its tokens are single characters, and its mincharnum is {}", shortest)
        return list
    if separators:
        return _by_separators(separators, shortest)
    if shortest == 1 and _PLAIN_WORD.fullmatch(pattern):
        return _words(_in_python(pattern))
    if shortest == 1 and _PLAIN_TOKEN.fullmatch(pattern):
        return _in_python(pattern).findall
    compiled = expression(pattern, is_longest=True)
    return lambda text: list(_matches(compiled, text, shortest))


def _tokens_shape(call: Call, x: Tensor) -> Shape:
    call.prepared(cutter)
    call.require(int(x.dtype == TEXT), "its input is not text")
    call.require(int(len(x.shape) in (1, 2)), "its input has shape {}; expected one or two axes", x.shape)
    return (*x.shape, sizes.symbol())


def _tokenise(call: Call, x: np.ndarray) -> np.ndarray:
    rows = list(map(call.prepared(cutter), x.ravel().tolist()))
    if call["mark"] and any(rows):
        rows = [["\x02", *row, "\x03"] for row in rows]
    return padded(call, rows, call["pad_value"], x.shape)


define(TOKENISE, _tokenise, _tokens_shape, facts=lambda call, x: [Fact(TEXT, x.shape and (*x.shape, sizes.symbol()))])
