"""Errors to HTTP replies, each in the shape that its path's clients expect."""

from typing import Any

import msgspec

from inferloom.errors import DeadlineExceededError, InvalidArgumentError
from inferloom.http.routes import Reply
from inferloom.rpc.status import explain

# OpenAI's client tries again after 408, 409, 429 and 5xx, so no other failure may have one of those.
_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "FAILED_PRECONDITION": 412,
    "RESOURCE_EXHAUSTED": 413,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_TYPES = {401: "authentication_error", 403: "permission_error"}


class SlowBodyError(DeadlineExceededError):
    """A request's body has stopped coming."""


class WrongMethodError(InvalidArgumentError):
    def __init__(self, path: str, allowed: str) -> None:
        super().__init__(f"{path} takes {allowed}")
        self.allowed = allowed


class Failure(msgspec.Struct):
    error: str


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str


class TextFailure(msgspec.Struct):
    error: ErrorDetail


def failure_type(path: str) -> type[Any]:
    return TextFailure if path.startswith("/v1/") else Failure


def failure(path: str, error: Exception) -> Reply:
    code, message = explain(error)
    status = 408 if isinstance(error, SlowBodyError) else _STATUSES.get(code.name, 500)
    headers = _HEADERS.get(status, {})
    if isinstance(error, WrongMethodError):
        status, headers = 405, {"Allow": error.allowed}
    if failure_type(path) is Failure:
        return Reply(msgspec.json.encode(Failure(message)), status, headers)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return Reply(msgspec.json.encode(TextFailure(ErrorDetail(message, kind, None, code.name.lower()))), status, headers)
