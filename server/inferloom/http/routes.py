"""What a path is served by. The same table gives the OpenAPI description."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote_to_bytes

if TYPE_CHECKING:
    from inferloom.http.exchange import Exchange

JSON, BINARY, EVENTS = "application/json", "application/octet-stream", "text/event-stream"
PARAMETER = re.compile(r"\{(\w+)\}")


class Reply(NamedTuple):
    body: bytes
    status: int = 200
    headers: Mapping[str, str] = {}
    content_type: str = JSON


@dataclass(frozen=True)
class Route:
    """`request` and `reply` describe the bodies: a type that msgspec knows, or a protobuf descriptor."""

    method: str
    # With {parameters}. A model's name may have slashes in it.
    path: str
    summary: str
    handle: Callable[["Exchange"], Awaitable[Reply]]
    reply: Any = None
    request: Any = None
    needs_token: bool = True
    # Whether it may answer with events, each of which has the type of `reply`.
    may_stream: bool = False


class Router:
    """A path has one method. Of two routes that match, the first counts."""

    def __init__(self, routes: Sequence[Route]) -> None:
        self._patterns = [(re.compile(PARAMETER.sub(_group, route.path)), route) for route in routes]

    def find(self, raw_path: str) -> tuple[Route, dict[str, str]] | None:
        """The route and its parameters."""
        for pattern, route in self._patterns:
            if match := pattern.fullmatch(raw_path):
                return route, {name: _unquote(text) for name, text in match.groupdict().items()}
        return None


def _group(parameter: re.Match[str]) -> str:
    return f"(?P<{parameter[1]}>{'.+?' if parameter[1] == 'model' else '[^/]+'})"


def _unquote(text: str) -> str:
    return unquote_to_bytes(text.encode(errors="surrogateescape")).decode(errors="replace")
