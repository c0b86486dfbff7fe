"""JSON from a client or from a model's files. `what` names it in errors: "the body", "config.json"."""

import re
from typing import Any

import msgspec

from inferloom.errors import InvalidArgumentError
from inferloom_client.codec import Payload

# Programs that count in UTF-16 leave one when they cut a text in the middle of an emoji.
_HALF_A_CHARACTER = re.compile(r"\\u[dD][89abAB]..(?!\\u[dD][c-fC-F])")


def to_text(content: Payload, what: str) -> str:
    try:
        return str(content, "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"{what} is not UTF-8 text, at byte {error.start}; save it as UTF-8") from None


def decode_json(text: str, shape: Any, what: str) -> Any:
    """`shape` is a type, which the value is checked against."""
    try:
        return msgspec.json.decode(text, type=shape)
    except msgspec.ValidationError as error:
        raise InvalidArgumentError(f"{what} is not as expected: {error}") from None
    except msgspec.DecodeError as error:
        half = _HALF_A_CHARACTER.search(text)
        reason = f"{half[0]} is half of a surrogate pair" if half else error
        raise InvalidArgumentError(f"{what} is not valid JSON: {reason}" if text else f"{what} is empty") from None
    except RecursionError:
        raise InvalidArgumentError(f"{what} is nested too deeply") from None
