"""JSON from a client or from a model's files. `what` names it in errors: "the body", "config.json"."""

from typing import Any

import msgspec

from inferloom.errors import InvalidArgumentError
from inferloom_client.codec import Payload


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
        raise InvalidArgumentError(f"{what} is not valid JSON: {error}" if text else f"{what} is empty") from None
    except RecursionError:
        raise InvalidArgumentError(f"{what} is nested too deeply") from None
