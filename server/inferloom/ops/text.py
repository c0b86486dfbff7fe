"""ONNX's operators on strings, which are object arrays of `str`. Where ONNX leaves room, they follow ONNX Runtime."""

import itertools
import re
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from inferloom.graph import sizes
from inferloom.graph.sizes import Shape
from inferloom.ops.base import Call, Tensor, define, qualified_name
from inferloom.ops.composing import Wire, Writer, composes
from inferloom.ops.pointwise import broadcast_shapes

TEXT = np.dtype(object)
# These take strings as they come, and never look inside one. The first few do not even change their order.
RESHAPERS = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
MOVERS = {*RESHAPERS, "Concat", "Expand", "Gather", "GatherElements", "Slice", "Tile", "Transpose", "Where"}


def expression(pattern: str, is_longest: bool = False) -> Any:
    """A regular expression in RE2's syntax, which takes linear time on any text."""
    import re2  # Few networks need it.

    options = re2.Options()
    options.longest_match, options.log_errors = is_longest, False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(f"{pattern!r} is not an RE2 expression: {error.args[0].decode(errors='replace')}") from None


def padded(call: Call, rows: Sequence[list[str]], filler: str, shape: Sequence[int]) -> np.ndarray:
    """One row for each position of `shape`, all as long as the longest."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    longest = int(lengths.max(initial=0))
    call.reserve(len(rows) * longest * TEXT.itemsize)
    result = np.empty((len(rows), longest), TEXT)
    result.fill(filler)
    result[np.arange(longest) < lengths[:, None]] = np.fromiter(itertools.chain.from_iterable(rows), TEXT)
    return result.reshape(*shape, longest)


def _lower(text: str) -> str:
    """Letter by letter, like C's towlower. Python would make two letters of the one, and look round the other."""
    return text.replace("İ", "i").replace("Σ", "\N{GREEK SMALL LETTER SIGMA}").lower()


def _upper(text: str) -> str:
    """Letter by letter, so ß stays as it is."""
    if len(result := text.upper()) == len(text):
        return result
    return "".join(next(each for each in (old.upper(), old.title(), old) if len(each) == 1) for old in text)


def _case_changer(locale: str, action: str) -> Callable[[str], str]:
    if action == "NONE":
        return str
    is_lower = action == "LOWER"
    if locale in ("C", "POSIX"):
        small, capital, rest = string.ascii_lowercase, string.ascii_uppercase, str
    elif locale[:3] in ("tr_", "tr-", "az_", "az-"):
        small, capital, rest = "i\N{LATIN SMALL LETTER DOTLESS I}", "İI", _lower if is_lower else _upper  # type: ignore[assignment]
    else:
        return _lower if is_lower else _upper
    table = str.maketrans(capital, small) if is_lower else str.maketrans(small, capital)
    return lambda text: rest(text.translate(table))


def _normaliser(call: Call) -> tuple[Callable[[str], str], Callable[[str], str], set[str]]:
    """How case is changed, how it is ignored, and the stop words as they are then."""
    locale = call.get("locale", "")
    fold = _case_changer(locale, "NONE" if call["is_case_sensitive"] else "LOWER")
    return _case_changer(locale, call["case_change_action"]), fold, set(map(fold, call["stopwords"] or []))


def _normalised_shape(call: Call, x: Tensor) -> Shape:
    call.require(int(call["case_change_action"] in ("LOWER", "UPPER", "NONE")), "its case_change_action is unknown")
    is_list = sizes.equal(x.shape[0], 1) if len(x.shape) == 2 else int(len(x.shape) == 1)
    call.require(is_list, "its input has shape {}; expected [strings] or [1, strings]", x.shape)
    return (*x.shape[:-1], sizes.symbol()) if call["stopwords"] else x.shape


def _normalise(call: Call, x: np.ndarray) -> np.ndarray:
    (change, fold, stop_words), texts = call.prepared(_normaliser), x.ravel().tolist()
    if stop_words:
        texts = [text for text in texts if fold(text) not in stop_words] or [""]
    return np.fromiter(map(change, texts), TEXT, len(texts)).reshape(*x.shape[:-1], len(texts))


@composes("Scan")
def _normalise_each(g: Writer, call: Call, x: Wire, *others: Wire) -> Wire | None:
    """To keep empty strings, skl2onnx normalises each row alone. With no stop words that makes no difference."""
    body = call["body"]
    if others or call.version < 10 or call.attributes.keys() != {"body", "num_scan_inputs"} or len(body) != 1:
        return None
    node = body[0]
    is_whole = (list(node.inputs), list(node.outputs)) == (list(body.inputs), list(body.outputs))
    if qualified_name(node) != "StringNormalizer" or "stopwords" in node.attributes or not is_whole:
        return None
    if call["num_scan_inputs"] != 1 or x.rank != 2:
        return None
    return g.StringNormalizer(x.reshaped(-1), **node.attributes).reshaped(g.Shape(x))


def _split(call: Call, x: np.ndarray) -> list[np.ndarray]:
    delimiter, most = call["delimiter"], call.get("maxsplit", -1)

    def parts(text: str) -> list[str]:
        if delimiter:
            return text.split(delimiter, most) if text else []
        if not (text := text.strip(" ")):
            return []
        return re.split(" +", text, maxsplit=max(most, 0)) if most else [text]

    rows = [parts(text) for text in x.ravel().tolist()]
    return [padded(call, rows, "", x.shape), np.fromiter(map(len, rows), np.int64, x.size).reshape(x.shape)]


def _join(call: Call, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    count = np.broadcast(a, b).size
    call.reserve(sum(sum(map(len, each.flat)) * count // max(each.size, 1) for each in (a, b)))
    return np.asarray(a + b, TEXT)


def _pattern(call: Call) -> Any:
    return expression(call.get("pattern", ""))


def _matches_shape(call: Call, x: Tensor) -> Shape:
    call.prepared(_pattern)
    return x.shape


def _matches(call: Call, x: np.ndarray) -> np.ndarray:
    match = call.prepared(_pattern).fullmatch
    return np.fromiter((match(text.encode()) is not None for text in x.flat), bool, x.size).reshape(x.shape)


define("StringNormalizer", _normalise, _normalised_shape)
define("StringSplit", _split, lambda call, x: [(*x.shape, sizes.symbol()), x.shape][: call.output_count])
define("StringConcat", _join, broadcast_shapes)
define("RegexFullMatch", _matches, _matches_shape)
