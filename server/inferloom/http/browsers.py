"""Keeps web pages out.

Any page can make its visitor's browser send requests to loopback, where the server asks for no token. The browser then
names the page in `Origin`. A page can also point its own name at loopback, and that name is then in `Host`.
"""

import ipaddress
import re
from collections.abc import Iterable, Mapping

from inferloom.errors import InvalidArgumentError, PermissionDeniedError

_HOST = re.compile(r"(\[.*\]|[^:]*)(:[0-9]*)?", re.DOTALL)
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s]+")
_EXPOSED = "Inference-Header-Content-Length, Retry-After"
_ANY = "*"


class Browsers:
    def __init__(self, is_loopback: bool, origins: Iterable[str], hosts: Iterable[str]) -> None:
        self._is_loopback = is_loopback
        self._origins = {origin.lower().removesuffix("/") for origin in origins}
        self._hosts = {"localhost", "127.0.0.1", *map(_name, hosts)}
        for origin in self._origins - {_ANY}:
            if not _ORIGIN.fullmatch(origin):
                raise InvalidArgumentError(f"--allow-origin {origin}: give an origin, such as https://example.com")

    def admit(self, headers: Mapping[str, str]) -> dict[str, str]:
        """Raises, or gives the headers that let an allowed page read the reply."""
        host, origin = headers.get("Host", "localhost"), headers.get("Origin")
        if self._is_loopback and not self._is_own(_name(host)):
            raise PermissionDeniedError(
                f"this server listens on loopback, and was called as {host!r}; to allow that, use --allow-host"
            )
        if origin is None:
            # An image or a script is fetched with no Origin.
            if headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
                raise PermissionDeniedError("another site's page may not call this server; see --allow-origin")
            return {}
        # Beyond loopback, nothing tells a name of the server's own from one that a page has pointed at it.
        is_own = self._is_loopback and origin.partition("://")[2] == host
        if not (is_own or origin.lower() in self._origins or _ANY in self._origins) or not origin.isascii():
            raise PermissionDeniedError(
                f"a page at {origin!r} may not call this server; to allow that, use --allow-origin"
            )
        return {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": _EXPOSED, "Vary": "Origin"}

    def _is_own(self, name: str) -> bool:
        if name in self._hosts or _ANY in self._hosts:
            return True
        try:
            return ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False


def preflight(headers: Mapping[str, str]) -> dict[str, str]:
    """The answer to an admitted page that asks what it may send."""
    wanted = ", ".join(re.findall(r"[A-Za-z0-9_-]+", headers.get("Access-Control-Request-Headers", "")))
    return {"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Allow-Headers": wanted}


def _name(host: str) -> str:
    match = _HOST.fullmatch(host)
    return (match[1] if match else host).strip("[]").lower()
