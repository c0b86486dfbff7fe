"""TfIdfVectorizer, which counts the n-grams of a vocabulary in rows of tokens; and the same straight from text."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape
from inferloom.ops.base import INTERNAL, Call, Tensor, define
from inferloom.ops.tokens import cutter

# The arrays that counting makes on the way then stay in the cache.
_TOKENS_AT_ONCE, _BYTES_PER_TOKEN = 8192, 64
_LARGEST_INDEX = 2**19


class _Layout(NamedTuple):
    width: int
    # For each length of n-gram, from 1 on: where they start and stop in the pool.
    spans: list[tuple[int, int]]
    # For each n-gram of the pool. No weights are needed where they change nothing.
    columns: np.ndarray
    weights: np.ndarray | None


def _pool(call: Call) -> list[Any]:
    return call["pool_strings"] or call["pool_int64s"] or []


def _layout(call: Call) -> _Layout:
    columns, spans = call["ngram_indexes"], list(itertools.pairwise([*call["ngram_counts"], len(_pool(call))]))
    call.require(int(call["mode"] in ("TF", "IDF", "TFIDF")), "its mode is not TF, IDF or TFIDF")
    lengths, skips = (call["min_gram_length"], call["max_gram_length"]), call["max_skip_count"]
    call.require(int(0 < lengths[0] <= lengths[1] and skips >= 0), "it has lengths of {} and {} skips", lengths, skips)
    is_whole = all(0 <= start <= stop and (stop - start) % n == 0 for n, (start, stop) in enumerate(spans, 1))
    call.require(int(is_whole), "its ngram_counts do not cut its pool into whole n-grams")
    count = sum((stop - start) // n for n, (start, stop) in enumerate(spans, 1))
    call.require(int(0 < count <= len(columns) and min(columns) >= 0), "it needs {} ngram_indexes, from 0 up", count)
    weights = None if call["mode"] == "TF" else call["weights"]
    call.require(int(not weights or len(weights) >= count), "it needs {} weights", count)
    return _Layout(max(columns) + 1, spans, np.array(columns), np.array(weights, np.float32) if weights else None)


class _Trie(NamedTuple):
    # From 1 on. Any other token is 0.
    numbers: dict[Any, int]
    # For each length from 2 on, in order: each n-gram's prefix's place * (len(numbers) + 1) + its last token's number.
    keys: list[np.ndarray]
    # For each length from 1 on: which n-gram of the pool is at each place, or -1 if that is only a prefix.
    grams: list[np.ndarray]
    # Beside `keys`, where there are few enough that are possible, as with letters: the place of each, or 0.
    indexes: list[np.ndarray | None]


def _index(keys: np.ndarray, possible: int) -> np.ndarray | None:
    if possible > _LARGEST_INDEX:
        return None
    index = np.zeros(possible, np.int64)
    index[keys] = np.arange(len(keys))
    return index


def _trie(call: Call) -> _Trie:
    numbers = {token: number for number, token in enumerate(dict.fromkeys(_pool(call)), 1)}
    pool, indexes = np.array([numbers[token] for token in _pool(call)]), np.arange(len(call["ngram_indexes"]))
    # For each length that is counted: the tokens of its n-grams, and which of the pool those are.
    counted: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for n, (start, stop) in enumerate(call.prepared(_layout).spans, 1):
        own, indexes = np.split(indexes, [(stop - start) // n])
        if len(own) and call["min_gram_length"] <= n <= call["max_gram_length"]:
            counted[n] = pool[start:stop].reshape(-1, n), own
    trie, places = _Trie(numbers, [], [], []), {n: grams[:, 0] for n, (grams, _) in counted.items()}
    for length in range(1, max(counted, default=1) + 1):
        if length > 1:
            keys = {n: places[n] * (len(numbers) + 1) + counted[n][0][:, length - 1] for n in counted if n >= length}
            trie.keys.append(np.unique(np.concatenate(list(keys.values()))))
            trie.indexes.append(_index(trie.keys[-1], len(trie.grams[-1]) * (len(numbers) + 1)))
            places = {n: trie.keys[-1].searchsorted(each) for n, each in keys.items()}
        trie.grams.append(np.full(len(trie.keys[-1]) if trie.keys else len(numbers) + 1, -1))
        if length in counted:
            trie.grams[-1][places[length]] = counted[length][1]
    return trie


def _occurrences(call: Call, tokens: np.ndarray, rows: np.ndarray, longest: int) -> Iterator[tuple[Any, Any]]:
    """Among the numbers of all the rows' tokens: the row of each n-gram, and which of the pool it is, or -1."""
    trie = call.prepared(_trie)
    yield rows, trie.grams[0][tokens]
    for step in range(1, min(call["max_skip_count"] + 2, longest if trie.keys else 0)):
        ends = tokens.nonzero()[0]
        places = tokens[ends]
        for keys, index, grams in zip(trie.keys, trie.indexes, trie.grams[1:], strict=True):
            row, ends = rows[ends], ends + step
            wanted = places * (len(trie.numbers) + 1) + tokens.take(ends, mode="clip")
            places = keys.searchsorted(wanted) if index is None else index[wanted]
            is_found = (keys.take(places, mode="clip") == wanted) & (rows.take(ends, mode="clip") == row)
            ends, places = ends[is_found], places[is_found]
            yield row[is_found], grams[places]


def _count(call: Call, lines: Iterable[list[Any]], count: int) -> np.ndarray:
    counts, waiting, tokens = np.zeros((count, call.prepared(_layout).width), np.float32), [], 0
    for done, line in enumerate(lines, 1):
        waiting.append(line)
        if (tokens := tokens + len(line)) >= _TOKENS_AT_ONCE or done == count:
            call.reserve(tokens * _BYTES_PER_TOKEN)
            _add(call, waiting, counts[done - len(waiting) : done].ravel())
            waiting, tokens = [], 0
    return counts


def _add(call: Call, lines: list[list[Any]], counts: np.ndarray) -> None:
    (width, _, columns, weights), number_of = call.prepared(_layout), call.prepared(_trie).numbers.get
    # An n-gram that would run past the end meets one more token, which is unknown.
    lengths, numbers = [*map(len, lines), 1], map(number_of, itertools.chain(*lines, [None]), itertools.repeat(0))
    tokens, rows = np.fromiter(numbers, np.int64, sum(lengths)), np.arange(len(lengths)).repeat(lengths)
    for found, grams in _occurrences(call, tokens, rows, max(lengths)):
        found, grams = found[is_counted := grams >= 0], grams[is_counted]
        places, amounts = found * width + columns[grams], np.float32(1) if weights is None else weights[grams]
        if call["mode"] == "IDF":
            counts[places] = amounts
        else:
            np.add.at(counts, places, amounts)


def _counts_shape(call: Call, x: Tensor) -> Shape:
    call.require(int(len(x.shape) <= 2), "its input has shape {}; expected [tokens] or [rows, tokens]", x.shape)
    call.require(int(x.dtype.hasobject == bool(call["pool_strings"])), "it has no pool of its input's type")
    return (*x.shape[:-1], call.prepared(_layout).width)


def _count_tokens(call: Call, x: np.ndarray) -> np.ndarray:
    rows = np.atleast_2d(x)
    counts = _count(call, map(np.ndarray.tolist, rows), len(rows))
    return counts if x.ndim == 2 else counts[0]


define("TfIdfVectorizer", _count_tokens, _counts_shape)
# It has the attributes of a Tokenizer too, and each element of its input is a row.
define(
    f"{INTERNAL}.CountNgrams",
    lambda call, x: _count(call, map(call.prepared(cutter), x.ravel().tolist()), x.size),
    lambda call, x: (sizes.product(x.shape), call.prepared(_layout).width),
    facts=lambda call, x: [Fact(np.dtype(np.float32), (sizes.symbol(), sizes.symbol()))],
)
